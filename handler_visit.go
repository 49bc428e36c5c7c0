package mcpoauth

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

const maxForm = 64 << 10

func (h *Handler) serveRoute(w http.ResponseWriter, r *http.Request, rt route) error {
	v := &visit{h: h, w: w, r: r, query: r.URL.RawQuery}
	if rt.secretQuery {
		// Caddy has already copied the URL for its access log and its error log. So
		// the access log is skipped, and no error is returned that would be logged.
		skipAccessLog(r)
		v.query = access.HideQuery(r, h.store.Keys())
	}
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Referrer-Policy", "strict-origin") // under no-referrer, older browsers could not show a form to be ours
	r.Body = http.MaxBytesReader(w, r.Body, maxForm)

	err := h.origins.CheckHost(r)
	if err == nil && rt.open != nil && access.AnswerCORS(w, r, "*") {
		return nil
	}
	if err == nil && rt.personal != nil {
		err = h.origins.CheckPage(r)
	}
	if err == nil {
		err = problem.CheckMethod(w, r, rt.methods...)
	}
	if err == nil && rt.takesForm && r.Method == http.MethodPost {
		err = readForm(r)
	}
	switch {
	case err != nil:
	case rt.open != nil:
		rt.open(w, r)
	default:
		if !rt.secretQuery {
			v.query = access.ShowQuery(r, "account")
		}
		v.sent = r.Header.Clone()
		var passed bool
		if passed, err = h.signIn.Authenticate(w, r); passed {
			err = v.serve(rt)
		} else if err == nil || !rt.secretQuery {
			return err
		} else if e, _ := errors.AsType[caddyhttp.HandlerError](err); e.StatusCode != 0 && e.StatusCode < 500 {
			err = problem.New(e.StatusCode, "Sign in to the gateway, then try again.")
		}
	}
	if err != nil {
		v.showError(err)
	}
	return nil
}

// readForm goes by the body and not by its label. A field that was passed over
// could turn "add an account" into replacing the default one.
func readForm(r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err == nil {
		r.PostForm, err = authserver.ReadParams(body)
	}
	if err != nil {
		return problem.New(http.StatusBadRequest, "The form is malformed, or over the limit of %d KiB.", maxForm>>10)
	}
	return nil
}

// visit is one request from a person's browser, or from a script in its place.
type visit struct {
	h     *Handler
	w     http.ResponseWriter
	r     *http.Request
	query string
	sent  http.Header // the headers before authenticate ran
	who   record.Identity

	// Once they are known.
	about   upstream.Target
	asked   *approval.Consent // the request of a client that waits for this visit
	browser access.Browser

	// These limit what a problem's page may offer.
	denying        bool // the request must not go on
	accountUnknown bool // so starting over might replace another account than the one that was meant
}

func (v *visit) showError(err error) {
	if at, answered := errors.AsType[approval.Progress](err); answered {
		_ = v.showAnswered(http.StatusConflict, at)
	} else {
		v.showProblem(v.h.log.Report(err, v.subject()))
	}
}

// showProblem answers a script with JSON, and a browser with a page. From there,
// a client that waits can always be sent an answer.
func (v *visit) showProblem(p *problem.Problem) {
	p.SetRetryAfter(v.w)
	if accepts(v.r, "application/json") {
		pages.WriteJSON(v.w, p.Status, map[string]string{"error": p.Message})
		return
	}
	page := pages.Problem{Status: p.Status, Message: p.Message, Home: v.h.catalog.RouteURL("")}
	wantsLogin := p.Remedy != problem.NoRemedy
	switch {
	case v.asked != nil && v.h.approvals != nil:
		request := v.describeRequest(*v.asked)
		if page.Waiting = &request; !v.denying && (wantsLogin || p.Status >= http.StatusInternalServerError) {
			page.StartOver = request.ResumeURL
		}
	case wantsLogin && v.about.Server != nil && !v.accountUnknown:
		page.StartOver = v.h.catalog.ConnectURL(v.about)
	}
	page.Render(v.w)
}

func (v *visit) serve(rt route) (err error) {
	if v.who, err = v.h.signIn.Identify(v.r); err != nil {
		return err
	}
	access.Replacer(v.r).Map(func(key string) (any, bool) { return placeholder(key, v.subject()) })
	v.browser = access.BrowserOf(v.w, v.r, v.h.catalog.PublicURL)
	return rt.personal(v)
}

func (v *visit) subject() telemetry.Subject { return v.about.Subject(v.who) }

// open returns the visitor's connection to t, and an error if they may not use it.
func (v *visit) open(t upstream.Target) (session.Connection, error) {
	v.about = t
	return v.h.sessions.Connection(v.who, t), v.h.rules[t.Server.Name].Admit(v.r, nil)
}

// openToManage is open for a visitor who wants to connect or disconnect.
func (v *visit) openToManage(t upstream.Target) (session.Connection, error) {
	c, err := v.open(t)
	return c, cmp.Or(err, t.Server.MayManage(v.who))
}

// redirect keeps the access log from printing a Location that holds a state or a code.
func (v *visit) redirect(location string) error {
	status := http.StatusSeeOther
	if !strings.HasPrefix(location, v.h.catalog.RouteURL("")) {
		skipAccessLog(v.r)
		if v.r.Method == http.MethodGet {
			status = http.StatusFound
		}
	}
	v.w.Header().Set("Location", location)
	v.w.WriteHeader(status)
	return nil
}

// confirm answers a GET of a URL that acts only on POST.
func (v *visit) confirm(route, verb, subject, effect string) error {
	if accepts(v.r, "application/json") {
		return problem.CheckMethod(v.w, v.r, post...)
	}
	pages.Confirm{Verb: verb, Subject: subject, Effect: effect, Action: v.h.catalog.RouteURL(route), Home: v.h.catalog.RouteURL("")}.Render(v.w)
	return nil
}

// done takes a browser back to the connections page, and tells a script 204.
func (v *visit) done(query string) error {
	if accepts(v.r, "text/html") || strings.HasPrefix(v.r.Header.Get("Content-Type"), "application/x-www-form-urlencoded") && v.r.Header.Get("Origin") != "" {
		return v.redirect(v.h.catalog.RouteURL("") + query)
	}
	v.w.WriteHeader(http.StatusNoContent)
	return nil
}

func skipAccessLog(r *http.Request) { caddyhttp.SetVar(r.Context(), caddyhttp.LogSkipVar, true) }

func accepts(r *http.Request, mediaType string) bool {
	return strings.Contains(strings.ToLower(strings.Join(r.Header.Values("Accept"), ",")), mediaType)
}

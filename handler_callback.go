package mcpoauth

import (
	"cmp"
	"crypto/subtle"
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// callback ends a login, and goes on to the client that waits for it. Who it is
// for comes from authentication alone. server is nil if it has left the config.
func (v *visit) callback(server *upstream.Server) error {
	query, err := parseCallback(v.query)
	t, known := v.h.catalog.Find(session.TargetOfState(query.Get("state")))
	if v.accountUnknown = !known || t.Server != server; v.accountUnknown {
		t = upstream.Target{Server: server}
	}
	v.about = t
	var c session.Connection
	var l *session.Login
	if err == nil {
		c, l, err = v.endLogin(query)
	}
	var ownTab bool
	v.asked, ownTab = v.findClient(l, query.Get("state"))
	switch {
	case errors.Is(err, session.ErrUnknownState) && ownTab && !v.accountUnknown:
		return v.loginOvertaken(c, query)
	case err != nil:
		return withProviderError(err, query)
	case v.asked != nil && v.h.approvals == nil: // a reload removed it while the person was at the provider
		return v.refuseClient(*v.asked, authserver.Errorf(authserver.Unavailable, "this gateway no longer lets clients sign in"))
	case query.Has("error"):
		return v.loginDenied(c, l, query)
	}
	return v.loginCompleted(c)
}

// loginCompleted goes on to the client. If that has had its answer meanwhile, it goes on to the next that waits.
func (v *visit) loginCompleted(c session.Connection) error {
	for tries := 0; tries < 2 && v.asked != nil; tries++ {
		err := v.sendCode(c, true)
		switch at, answered := errors.AsType[approval.Progress](err); {
		case !answered || at.Stage == person.Issued:
			return err
		case at.Stage != person.Denied && at.Stage != person.InUse:
			return v.refuseClient(*v.asked, errRequestOver)
		}
		v.asked = v.newestWaiter(v.h.approvals.Waiters(v.r.Context(), v.who))
	}
	return v.redirect(v.h.catalog.RouteURL(""))
}

// parseCallback returns what it can read even after an error.
func parseCallback(rawQuery string) (url.Values, error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return query, problem.LoginFailed("The callback's query is malformed.")
	}
	for name, values := range query {
		if len(values) > 1 {
			return query, problem.LoginFailed("The callback has a duplicate parameter, %.40q.", name)
		}
		if values[0] == "" { // RFC 6749 counts it as left out
			delete(query, name)
		}
	}
	if !query.Has("state") {
		return query, problem.LoginFailed("The callback has no state parameter.")
	}
	return query, nil
}

// endLogin redeems the callback's code, or notes its error.
func (v *visit) endLogin(query url.Values) (c session.Connection, l *session.Login, err error) {
	switch {
	case v.about.Server == nil:
		return c, nil, v.h.noSuchName()
	case v.accountUnknown:
		return c, nil, session.ErrUnknownState
	}
	if c, err = v.openToManage(v.about); err != nil {
		return c, nil, err
	}
	verify := verifyCallback(c, query, v.browser.ID())
	if query.Has("error") {
		l, err = c.AbandonLogin(v.r.Context(), cmp.Or(oauth.Printable(query.Get("error")), "unreadable"), verify)
	} else {
		l, err = c.CompleteLogin(v.r.Context(), query.Get("code"), verify)
	}
	return c, l, err
}

// verifyCallback accepts a pending login only if this callback is its own.
// browser is the digest of the cookie that came with it.
func verifyCallback(c session.Connection, query url.Values, browser string) session.Verify {
	return func(l *session.Login) error {
		if subtle.ConstantTimeCompare([]byte(l.State), []byte(query.Get("state"))) != 1 || l.Actor != c.Caller.Actor {
			return session.ErrUnknownState
		}
		issuer := cmp.Or(c.Server.OAuth.CallbackIssuer, l.Grant.Provider.CallbackIssuer())
		switch iss := query.Get("iss"); {
		case !time.Now().Before(l.Expires):
			return problem.LoginFailed("The login's state has expired: a login lasts ten minutes.")
		case !l.CanComplete(c.Server):
			return problem.LoginFailed("The server's issuer or client has changed since this login began.")
		case query.Has("iss") && !oauth.IssuerIs(issuer, iss):
			return wrongIssuer("The callback's iss is %s, but the login went to the issuer %s. If the provider always does this, the operator can set `callback_issuer`.", oauth.Redact(iss), oauth.Redact(issuer))
		case !query.Has("iss") && l.Grant.Provider.PromisesIss():
			return wrongIssuer("The callback is missing iss, which the issuer %s promised to send.", oauth.Redact(issuer))
		case !query.Has("error") && !query.Has("code"):
			return problem.LoginFailed("The callback has no code.")
		case l.Then != nil && l.Browser != browser:
			return problem.LoginFailed("Finish this login in the browser in which you approved the client.")
		}
		return nil
	}
}

// errIssuer marks a callback that may come from another provider than the login's.
var errIssuer = errors.New("the callback's issuer is in doubt")

func wrongIssuer(format string, args ...any) error {
	return errors.Join(problem.LoginFailed(format, args...), errIssuer)
}

var errorCode = regexp.MustCompile(`^[\w.:-]{1,64}$`)

// withProviderError adds the error code of a refused callback, which is often
// the real cause. Anyone can write such a link, so no free text is repeated, and
// nothing at all from the wrong issuer (RFC 9207).
func withProviderError(refusal error, query url.Values) error {
	code := strings.TrimSpace(query.Get("error"))
	if !errorCode.MatchString(code) || errors.Is(refusal, errIssuer) {
		return refusal
	}
	p := *problem.Explain(refusal)
	p.Message += " The provider's answer was the error " + code + "."
	return &p
}

// findClient returns the request that waits for this callback, or nil. That is the one for
// which the login began, or else another of this browser's. l is nil if the callback was refused.
// ownTab says that it is the former, still waits, and was approved in this browser.
func (v *visit) findClient(l *session.Login, state string) (_ *approval.Consent, ownTab bool) {
	if asked, waiting := waitingClient(l); waiting {
		return &asked, true
	}
	if v.h.approvals == nil || l != nil && !v.browser.ClientWaits() { // most logins, which are spared a read
		return nil, false
	}
	waiters := v.h.approvals.Waiters(v.r.Context(), v.who)
	for _, w := range waiters {
		if strings.HasSuffix(state, w.ID()) {
			return &w.Consent, v.mayServe(w)
		}
	}
	return v.newestWaiter(waiters), false
}

func (v *visit) newestWaiter(waiters []approval.Waiter) *approval.Consent {
	if i := slices.IndexFunc(waiters, v.mayServe); i >= 0 {
		return &waiters[i].Consent
	}
	return nil
}

// mayServe reports whether a request waits for a login such as this callback's.
func (v *visit) mayServe(w approval.Waiter) bool {
	t, _ := v.h.catalog.Find(w.Target)
	return w.Stage == person.Waiting && w.Browser == v.browser.ID() && (t == v.about || v.accountUnknown && t.Server == v.about.Server)
}

// waitingClient returns the request for which a login began, if any. l may be nil.
func waitingClient(l *session.Login) (asked approval.Consent, waiting bool) {
	if l == nil || l.Then == nil || jsonv1.Unmarshal(l.Then, &asked) != nil {
		return asked, false
	}
	// An earlier version stored no answer and no label, so its login is all that shows the approval.
	asked.Pressed = !strings.HasSuffix(l.State, asked.ID())
	return asked, true
}

// loginOvertaken serves the tab of a waiting client, whose login another has ended.
// The code is not redeemed. If that other login has connected the server, none is needed.
func (v *visit) loginOvertaken(c session.Connection, query url.Values) error {
	if query.Get("error") == "access_denied" {
		return v.deniedAtProvider("The provider denied the login.")
	}
	ses, err := c.ReadSettled(v.r.Context())
	if err != nil || ses.WantsLogin(c.Server) {
		return withProviderError(cmp.Or(err, error(session.ErrUnknownState)), query)
	}
	return v.loginCompleted(c)
}

// loginDenied handles a callback that brings an error instead of a code.
func (v *visit) loginDenied(c session.Connection, l *session.Login, query url.Values) error {
	code := oauth.Printable(query.Get("error"))
	if l.OfflineMayBeToBlame(code) {
		return v.goToProvider(c, session.LoginOptions{NoOffline: true, Beside: true})
	}
	said := oauth.Printable(code + " " + query.Get("error_description"))
	var hint string
	if code == "invalid_scope" {
		hint = "; the operator can choose others than " + oauth.Printable(strings.Join(l.Grant.Asked, " ")) + " with `scopes`"
	} else if l.Grant.Resource != "" && code != "access_denied" {
		hint = oauth.ResourceHint(said)
	}
	denial := problem.LoginFailed("The provider denied the login (%s)%s.", said, hint)
	if v.asked != nil && code == "access_denied" {
		return v.deniedAtProvider(denial.Message)
	}
	return denial
}

// deniedAtProvider takes a no at the provider for a no to the client that waits.
func (v *visit) deniedAtProvider(reason string) error {
	return v.deny(reason, "the sign-in at "+v.about.Name()+" was denied")
}

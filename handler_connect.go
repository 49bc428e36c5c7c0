package mcpoauth

import (
	"net/http"
	"net/url"
	"strings"

	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// connect starts or resumes a login on GET, and starts over on POST. With the
// parameter request, it goes on with a client's request instead.
func (v *visit) connect(t upstream.Target) error {
	query, err := url.ParseQuery(v.query)
	if err != nil { // to pass over an account's name would replace the default one
		return problem.New(http.StatusBadRequest, "This link's query is malformed.")
	}
	if query.Has("request") && v.h.approvals != nil {
		return v.resume(query.Get("request"))
	}
	if query.Has("account") {
		return v.addAccount(t.Server, strings.TrimSpace(query.Get("account")))
	}
	c, err := v.openToManage(t)
	if err != nil {
		return err
	}
	return v.goToProvider(c, session.LoginOptions{StartOver: v.r.Method == http.MethodPost})
}

// addAccount connects a further account, and never in the place of another.
func (v *visit) addAccount(server *upstream.Server, account string) error {
	t, ok := v.h.catalog.Find(server.Name + "@" + account)
	if !ok {
		return problem.New(http.StatusBadRequest, "An account name is 1 to 64 letters, digits, dots, hyphens or underscores, on a server that is not shared.")
	}
	c, err := v.openToManage(t)
	if err != nil {
		return err
	}
	ses, err := c.Read(v.r.Context())
	if err != nil {
		return err
	}
	if ses.Grant != nil {
		return problem.New(http.StatusBadRequest, "You already have the account %s, and it is unchanged. Choose another name, or reconnect it on your connections page.", t.Name())
	}
	return v.goToProvider(c, session.LoginOptions{StartOver: v.r.Method == http.MethodPost})
}

// goToProvider begins a login that is tied to this browser and to any request
// that waits for it, and sends the browser there.
func (v *visit) goToProvider(c session.Connection, options session.LoginOptions) (err error) {
	options.Browser = v.browser.ID()
	if v.asked != nil {
		options.Label = v.asked.ID()
		if options.Then, err = jsonv1.Marshal(v.asked); err != nil {
			return err
		}
	}
	authorizeURL, err := c.BeginLogin(v.r.Context(), options)
	if err != nil {
		return err
	}
	v.browser.Mark()
	return v.redirect(authorizeURL)
}

// clientDocument serves the client ID metadata document that a provider fetches during a login.
func clientDocument(s *upstream.Server) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "max-age=3600")
		pages.WriteJSON(w, http.StatusOK, oauth.ClientDocument(s.DocumentURL, s.CallbackURL))
	}
}

// disconnect applies the allow rule only to a shared account: whoever has lost
// access may still take their own token back.
func (v *visit) disconnect(t upstream.Target) error {
	c, err := v.openToManage(t)
	if err != nil && t.Server.Shared() {
		return err
	}
	if v.r.Method == http.MethodGet {
		effect := "The gateway then forgets your sign-in there, and your clients can no longer use it."
		if t.Server.Shared() {
			effect = "This is a shared account, so nobody can use it until it is connected again."
		}
		return v.confirm("disconnect/"+t.Name(), "Disconnect", t.Name(), effect)
	}
	outcome, err := c.Disconnect(v.r.Context(), v.who.Actor)
	if err != nil {
		return err
	}
	v.w.Header().Set("Mcp-Oauth-Revocation", string(outcome))
	if outcome == session.RevocationFailed {
		return v.done("?notice=" + noticeNotRevoked)
	}
	return v.done("")
}

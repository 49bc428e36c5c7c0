package mcpoauth

import (
	"crypto/rand"
	"net/http"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// connect starts or resumes a login on GET, and starts over on POST.
func (v *visit) connect(t upstream.Target) error {
	if account := strings.TrimSpace(v.r.PostFormValue("account")); account != "" {
		named, ok := v.h.catalog.Find(t.Server.Name + "@" + account)
		if !ok {
			return problem.New(http.StatusBadRequest, "An account name is 1 to 64 letters, digits, dots, hyphens or underscores, on a server that is not shared.")
		}
		t = named
	}
	c, err := v.openToManage(t)
	if err != nil {
		return err
	}
	return v.goToProvider(c, session.LoginOptions{StartOver: v.r.Method == http.MethodPost})
}

// goToProvider begins a login that is tied to this browser, and sends the browser there.
func (v *visit) goToProvider(c session.Connection, options session.LoginOptions) error {
	cookie := v.browserCookie()
	options.Browser = seal.Digest(cookie.Value)
	authorizeURL, err := c.BeginLogin(v.r.Context(), options)
	if err != nil {
		return err
	}
	http.SetCookie(v.w, cookie)
	return v.redirect(authorizeURL)
}

// browserCookie tells apart the browsers that begin logins. It proves no identity.
func (v *visit) browserCookie() *http.Cookie {
	cookie := &http.Cookie{Name: "mcp_oauth_browser", Value: rand.Text(), Path: "/", MaxAge: int(session.LoginLifetime.Seconds()), HttpOnly: true, SameSite: http.SameSiteLaxMode}
	if strings.HasPrefix(v.h.catalog.PublicURL, "https:") {
		cookie.Name, cookie.Secure = "__Host-"+cookie.Name, true
	}
	if sent, err := v.r.Cookie(cookie.Name); err == nil && len(sent.Value) == len(cookie.Value) {
		cookie.Value = sent.Value
	}
	return cookie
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

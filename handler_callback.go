package mcpoauth

import (
	"cmp"
	"crypto/subtle"
	"net/url"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// callback completes a login. Who it is for comes from authentication alone.
func (v *visit) callback(server *upstream.Server) error {
	v.about = upstream.Target{Server: server}
	query, err := parseCallback(v.query)
	if err != nil {
		return err
	}
	t, ok := v.h.catalog.Find(session.TargetOfState(query.Get("state")))
	if !ok || t.Server != server {
		return unknownState()
	}
	c, err := v.openToManage(t)
	if err != nil {
		return err
	}
	verify := verifyCallback(c, query, seal.Digest(v.browserCookie().Value))
	if query.Has("error") {
		return v.loginDenied(c, query, verify)
	}
	l, err := c.CompleteLogin(v.r.Context(), query.Get("code"), verify)
	if err != nil {
		return err
	}
	if asked, waiting := waitingClient(l); waiting {
		return v.approve(c, asked, true)
	}
	return v.redirect(v.h.catalog.RouteURL(""))
}

func parseCallback(rawQuery string) (url.Values, error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, problem.LoginFailed("The callback's query is malformed.")
	}
	for name, values := range query {
		if len(values) > 1 {
			return nil, problem.LoginFailed("The callback has a duplicate parameter, %.40q.", name)
		}
		if values[0] == "" { // RFC 6749 counts it as left out
			delete(query, name)
		}
	}
	if !query.Has("state") {
		return nil, problem.LoginFailed("The callback has no state parameter.")
	}
	return query, nil
}

func unknownState() error {
	return problem.LoginFailed("The callback's state is unknown: that login was already completed, was started over, or is someone else's.")
}

// verifyCallback accepts a pending login only if this callback is its own.
// browser is the digest of the cookie that came with it.
func verifyCallback(c session.Connection, query url.Values, browser string) session.Verify {
	return func(l *session.Login) error {
		if l == nil || subtle.ConstantTimeCompare([]byte(l.State), []byte(query.Get("state"))) != 1 || l.Actor != c.Caller.Actor {
			return unknownState()
		}
		issuer := cmp.Or(c.Server.OAuth.CallbackIssuer, l.Grant.Provider.CallbackIssuer())
		switch iss := query.Get("iss"); {
		case !time.Now().Before(l.Expires):
			return problem.LoginFailed("The login's state has expired: a login lasts ten minutes.")
		case !l.CanComplete(c.Server):
			return problem.LoginFailed("The server's issuer or client has changed since this login began.")
		case query.Has("iss") && !oauth.IssuerIs(issuer, iss):
			return problem.LoginFailed("The callback's iss is %s, but the login went to the issuer %s. If the provider always does this, the operator can set `callback_issuer`.", oauth.Redact(iss), oauth.Redact(issuer))
		case !query.Has("iss") && l.Grant.Provider.PromisesIss():
			return problem.LoginFailed("The callback is missing iss, which the issuer %s promised to send.", oauth.Redact(issuer))
		case !query.Has("error") && !query.Has("code"):
			return problem.LoginFailed("The callback has no code.")
		case l.Then != nil && l.Browser != browser:
			return problem.LoginFailed("Finish this login in the browser in which you approved the client.")
		}
		return nil
	}
}

// loginDenied handles a callback that brings an error instead of a code.
func (v *visit) loginDenied(c session.Connection, query url.Values, verify session.Verify) error {
	code := oauth.Printable(query.Get("error"))
	l, err := c.AbandonLogin(v.r.Context(), code, verify)
	if err != nil {
		return err
	}
	if l.OfflineMayBeToBlame(code) {
		return v.goToProvider(c, session.LoginOptions{NoOffline: true, Then: l.Then})
	}
	said := oauth.Printable(code + " " + query.Get("error_description"))
	var hint string
	if code == "invalid_scope" {
		hint = "; the operator can choose others than " + oauth.Printable(strings.Join(l.Grant.Asked, " ")) + " with `scopes`"
	} else if l.Grant.Resource != "" && code != "access_denied" {
		hint = oauth.ResourceHint(said)
	}
	denial := problem.LoginFailed("The provider denied the login (%s)%s.", said, hint)
	if asked, waiting := waitingClient(l); waiting && code == "access_denied" {
		_ = v.h.log.Report(denial, v.subject()) // the client is told instead of the person
		return v.refuseClient(asked, authserver.Errorf(code, "the sign-in at %s was denied", c.Name()))
	}
	return denial
}

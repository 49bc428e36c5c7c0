package mcpoauth

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// callback completes a login. Who it is for comes from authentication alone.
func (v *visit) callback(server *Server) error {
	v.about = target{server: server}
	query, t, err := v.readCallback(server)
	if err != nil {
		return err
	}
	c, err := v.open(t)
	if err == nil {
		err = server.mayManage(v.who)
	}
	if err != nil {
		return err
	}
	ctx, browser := v.r.Context(), seal.Digest(v.browserCookie().Value)
	if query.Has("error") {
		var l *login
		if _, err := v.store.change(ctx, c.id, c.consume(query, browser, &l)); err != nil {
			return err
		}
		return v.loginDenied(c, l, query)
	}
	var l *login
	if err := detach(ctx, func() error { return c.completeLogin(ctx, query, browser, &l) }); err != nil {
		return err
	}
	if l.Then != nil {
		return v.approve(c, l.Then, true)
	}
	return v.redirect(v.url(""))
}

func (v *visit) readCallback(server *Server) (url.Values, target, error) {
	query, err := url.ParseQuery(v.query)
	if err != nil {
		return nil, target{}, badCallback("The callback's query is malformed.")
	}
	for name, values := range query {
		if len(values) > 1 {
			return nil, target{}, badCallback("The callback has a duplicate parameter, %.40q.", name)
		}
		if values[0] == "" { // RFC 6749 counts it as left out
			delete(query, name)
		}
	}
	state := query.Get("state")
	t, ok := v.target(state[:max(strings.LastIndexByte(state, '.'), 0)])
	switch {
	case state == "":
		return nil, t, badCallback("The callback has no state parameter.")
	case !ok || t.server != server:
		return nil, t, unknownState()
	}
	return query, t, nil
}

func badCallback(format string, args ...any) *problem {
	p := needsLogin(format, args...)
	p.status, p.audited = http.StatusBadRequest, true
	return p
}

func unknownState() *problem {
	return badCallback("The callback's state is unknown: that login was already completed, was started over, or is someone else's.")
}

// consume is the edit that takes the pending login, if this callback is its own.
func (c *connection) consume(query url.Values, browser string, taken **login) edit {
	return c.editing(func(ses *session) error {
		l := ses.Pending
		if l == nil || subtle.ConstantTimeCompare([]byte(l.State), []byte(query.Get("state"))) != 1 || l.Actor != c.who.Actor {
			return unknownState()
		}
		issuer := cmp.Or(c.server.CallbackIssuer, l.Grant.Provider.CallbackIssuer())
		switch iss := query.Get("iss"); {
		case !time.Now().Before(l.Expires):
			return badCallback("The login's state has expired: a login lasts ten minutes.")
		case c.server.pendingLogin(ses) == nil:
			return badCallback("The server's issuer or client has changed since this login began.")
		case query.Has("iss") && !oauth.IssuerIs(issuer, iss):
			return badCallback("The callback's iss is %s, but the login went to the issuer %s. If the provider always does this, the operator can set `callback_issuer`.", oauth.Redact(iss), oauth.Redact(issuer))
		case !query.Has("iss") && l.Grant.Provider.PromisesIss():
			return badCallback("The callback is missing iss, which the issuer %s promised to send.", oauth.Redact(issuer))
		case !query.Has("error") && query.Get("code") == "":
			return badCallback("The callback has no code.")
		case l.Then != nil && l.Browser != browser:
			return badCallback("Finish this login in the browser in which you approved the client.")
		}
		ses.learnFrom(l, query.Get("error"))
		*taken, ses.Pending = l, nil
		return nil
	})
}

// learnFrom keeps the next login from failing in the way that l did.
func (ses *session) learnFrom(l *login, code string) {
	badScope := code == "invalid_scope" && !l.AddedOffline
	switch {
	case badScope && ses.Grant == nil:
		ses.Wanted, ses.Challenge = nil, nil
	case badScope:
		ses.InVain = oauth.Union(ses.InVain, oauth.Missing(ses.Wanted, ses.Grant.Asked, ses.Grant.Scopes()))
		ses.Wanted = oauth.Missing(ses.Wanted, ses.InVain)
	case code == "access_denied" && ses.Grant != nil: // the person would rather keep what they have
		ses.Wanted = oauth.Missing(ses.Wanted, oauth.Missing(ses.Wanted, ses.Grant.Asked, ses.Grant.Scopes()))
	}
}

// completeLogin consumes the login, and only then redeems its code.
func (c *connection) completeLogin(ctx context.Context, query url.Values, browser string, taken **login) error {
	o, r, err := c.store.own(ctx, c.id, c.consume(query, browser, taken))
	if err == nil {
		err = o.save()
	}
	if err != nil {
		return err
	}
	ctx = background()
	asked := (*taken).Grant
	g, _ := c.server.usable(asked)
	if g, err = c.server.guard.Exchange(ctx, g, query.Get("code"), (*taken).Verifier, c.server.callback); err != nil {
		_ = o.release() // the consumed state is saved already
		return c.exchangeFailed(ctx, asked, err)
	}
	earlier, id := r.Session.LoginID, rand.Text()
	err = o.commit(c.editing(func(ses *session) error {
		if ses.LoginID != earlier && ses.LoginID != id {
			return refusal(http.StatusConflict, "A later login has taken this one's place.")
		}
		if ses.LoginID != id { // else it is saved, and may have been refreshed since
			ses.Grant, ses.LoginID, ses.TokenID, ses.ConnectedBy = asked.with(g), id, id, c.who.Actor
			ses.Challenge, ses.InVain, ses.Failing, ses.Rejecting = nil, nil, backoff{}, backoff{}
		}
		return nil
	}))
	if errors.Is(err, errEnded) {
		c.revokeAtProvider(c.server.guard, g) // the disconnect could not know of it
	}
	if err != nil {
		return err
	}
	metrics.logins.WithLabelValues(c.server.Name, "ok").Inc()
	c.audit("connect", c.who, c.target, zap.Strings("scopes", g.Scopes()), zap.Bool("refresh_token", g.Token().RefreshToken != ""))
	if g.Token().RefreshToken == "" && g.Lifetime() > 0 {
		c.logger.Warn("the provider gave no refresh token, so this connection ends with its access token", subject(c.who, c.target)...)
	}
	if earlier != "" || r.at.gen > 0 { // a disconnect may have failed before it rang
		return c.store.ringAndWait(ctx, c.id.owner)
	}
	_, _ = c.load(ctx) // spares the first request a read
	return nil
}

func (c *connection) exchangeFailed(ctx context.Context, asked *grant, failure error) error {
	metrics.logins.WithLabelValues(c.server.Name, "failed").Inc()
	p := badCallback("The provider did not exchange the code: %v. A new login is needed.", failure)
	switch {
	case oauth.Is(failure, oauth.Outage):
		p.status = http.StatusBadGateway
	case oauth.Is(failure, oauth.DeadClient) && asked.ClientMark != "":
		p.message += " The operator should check `client_id`, `client_secret` and `token_auth_method`."
	case oauth.Is(failure, oauth.DeadClient):
		c.forgetRegistration(ctx, asked)
	}
	return p
}

// loginDenied handles a callback that brings an error instead of a code.
func (v *visit) loginDenied(c *connection, l *login, query url.Values) error {
	code := oauth.Printable(query.Get("error"))
	if code == "invalid_scope" && l.AddedOffline {
		return v.startLogin(c, loginOptions{noOffline: true, then: l.Then})
	}
	if code == "invalid_client" || code == "unauthorized_client" {
		c.forgetRegistration(v.r.Context(), l.Grant)
	}
	metrics.logins.WithLabelValues(c.server.Name, "denied").Inc()
	said := oauth.Printable(code + " " + query.Get("error_description"))
	var hint string
	if l.Grant.Resource != "" && code != "access_denied" {
		hint = oauth.ResourceHint(said)
	}
	if code == "invalid_scope" {
		hint = "; the operator can choose others than " + oauth.Printable(strings.Join(l.Grant.Asked, " ")) + " with `scopes`"
	}
	p := badCallback("The provider denied the login (%s)%s.", said, hint)
	if l.Then != nil && code == "access_denied" {
		_ = v.report(p, v.who, c.target) // the client is told instead
		return v.redirect(l.Then.Refusal(v.base, authserver.Errorf(code, "the sign-in at %s was denied", c.name())))
	}
	return p
}

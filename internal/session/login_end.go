package session

import (
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// CompleteLogin takes the pending login, redeems its code and stores the tokens.
// Once it has the login, it goes on whether or not its caller waits.
func (c Connection) CompleteLogin(ctx context.Context, code string, verify Verify) (*Login, error) {
	return detach(ctx, c.manager.Tasks, func() (l *Login, err error) {
		arrived := time.Now()
		owned, ses, stamp, err := c.ownStamped(ctx, take(verify, "", &l))
		if err != nil {
			return nil, err
		}
		rang := ses.Awaited // when the login began
		ses.Awaited = false
		if err = owned.Save(ses); err != nil { // first, so that no code is ever redeemed twice
			return nil, err
		}
		if err = c.redeem(context.Background(), owned, stamp, ses, l, code); err == nil && rang {
			err = record.Settle(context.Background(), arrived)
		}
		return l, err
	})
}

func (c Connection) redeem(ctx context.Context, owned record.Owned[Session], stamp record.Stamp, before Session, l *Login, code string) error {
	asked, _ := l.Grant.Usable(c.Server)
	g, err := c.Server.HTTP.Redeem(ctx, asked, code, l.Verifier, c.Server.CallbackURL)
	if err != nil {
		_ = owned.Release(before) // it is saved already
		return c.redeemFailed(ctx, l, err)
	}
	id, mustRing := rand.Text(), before.hadLogin(owned.Generation())
	next := l.Grant.followedBy(g, c.Server)
	_, err = c.commitTokens(owned, stamp, next, c.Caller.Actor, func(ses *Session) error {
		mustRing, ses.Awaited = mustRing || ses.Awaited, false // it may have been marked again while a save had failed
		switch ses.LoginID {
		case id: // a save that seemed to fail has landed, and may have been refreshed since
		case before.LoginID:
			ses.setGrant(next)
			ses.LoginID, ses.TokenID, ses.ConnectedBy = id, id, c.Caller.Actor
			ses.Challenge, ses.InVain, ses.Failing, ses.Rejecting, ses.Futile = nil, nil, Backoff{}, Backoff{}, Futile{}
		default:
			return problem.New(http.StatusConflict, "A later login has taken this one's place.")
		}
		return nil
	})
	if err != nil {
		return err
	}
	c.reportLogin(g)
	if mustRing {
		return record.Invalidate(ctx, c.manager.Store, c.ID.Holder)
	}
	return nil
}

func (c Connection) reportLogin(g oauth.Grant) {
	renewable := g.Token().RefreshToken != ""
	telemetry.Logins.WithLabelValues(c.Server.Name, "ok").Inc()
	c.manager.Log.Audit("connect", c.subject(), zap.Strings("scopes", g.Scopes()), zap.Bool("refresh_token", renewable))
	if !renewable && g.Lifetime() > 0 {
		c.manager.Log.Warn("the provider gave no refresh token, so this connection ends with its access token", c.subject().With()...)
	}
}

func (c Connection) redeemFailed(ctx context.Context, l *Login, failure error) error {
	telemetry.Logins.WithLabelValues(c.Server.Name, "failed").Inc()
	p := problem.LoginFailed("The provider did not exchange the code: %v. A new login is needed.", failure)
	switch {
	case oauth.Is(failure, oauth.Outage):
		p.Status = http.StatusBadGateway
	case oauth.Is(failure, oauth.DeadClient) && l.Grant.ClientDigest != "":
		p.Message += " The operator should check `client_id`, `client_secret` and `token_auth_method`."
	case oauth.Is(failure, oauth.DeadClient):
		c.forgetRegistration(ctx, l.Grant)
	}
	return p
}

// AbandonLogin takes the pending login, for which the provider sent an error instead of a code.
func (c Connection) AbandonLogin(ctx context.Context, errorCode string, verify Verify) (l *Login, err error) {
	if _, err := c.change(ctx, take(verify, errorCode, &l)); err != nil {
		return nil, err
	}
	if errorCode == "invalid_client" || errorCode == "unauthorized_client" {
		c.forgetRegistration(ctx, l.Grant)
	}
	if !l.OfflineMayBeToBlame(errorCode) {
		telemetry.Logins.WithLabelValues(c.Server.Name, "denied").Inc()
	}
	return l, nil
}

// OfflineMayBeToBlame reports whether the login is worth repeating with LoginOptions.NoOffline.
func (l *Login) OfflineMayBeToBlame(errorCode string) bool {
	return errorCode == "invalid_scope" && l.AddedOffline
}

// learnFrom keeps the next login from failing in the way that l did.
func (ses *Session) learnFrom(l *Login, errorCode string) {
	badScope := errorCode == "invalid_scope" && !l.AddedOffline
	switch {
	case badScope && ses.Grant == nil:
		ses.Wanted, ses.Challenge = nil, nil
	case badScope:
		ses.InVain = oauth.Union(ses.InVain, oauth.Missing(ses.Wanted, ses.Grant.Asked, ses.Grant.Scopes()))
		ses.Wanted = oauth.Missing(ses.Wanted, ses.InVain)
	case errorCode == "access_denied" && ses.Grant != nil: // the person would rather keep what they have
		ses.Wanted = oauth.Missing(ses.Wanted, oauth.Missing(ses.Wanted, ses.Grant.Asked, ses.Grant.Scopes()))
	}
}

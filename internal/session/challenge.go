package session

import (
	"context"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// This file has what follows when a server answers with a challenge. The
// challenge never reaches the caller. It is kept for the next login.

// Replace returns the credential to try after the server has rejected one: a
// token that another node has stored meanwhile, or else a refreshed one.
func (c Connection) Replace(ctx context.Context, rejected *Credential, challenge oauth.Challenge) (*Credential, error) {
	next, err := c.renew(ctx, rejected, true, time.Now())
	if err != nil && problem.Explain(err).Remedy == problem.NewLogin {
		c.noteRejection(ctx, rejected, challenge)
	}
	return next, err
}

// GiveUp returns the error for a server that has rejected a new token too.
func (c Connection) GiveUp(ctx context.Context, rejected *Credential, challenge oauth.Challenge) error {
	c.noteRejection(ctx, rejected, challenge)
	return c.rejectsNewTokens()
}

// noteRejection keeps the challenge. If the token was rejected although
// refreshing works, it also stops refreshes for a while.
func (c Connection) noteRejection(ctx context.Context, cred *Credential, challenge oauth.Challenge) {
	_, _ = c.change(ctx, func(ses *Session) error { // the caller is refused either way
		const pause = 5 * time.Second
		_, usable := ses.Grant.Usable(c.Server)
		switch {
		case ses.TokenID == "" || ses.LoginID != cred.loginID || ses.Rejecting.Active():
			return record.ErrNoChange
		case usable && !ses.Failing.Active():
			ses.Rejecting = ses.Rejecting.next(pause)
		case ses.Challenge != nil && time.Since(ses.Rejected) < pause:
			return record.ErrNoChange
		}
		ses.Rejected, ses.Challenge = time.Now(), &challenge
		return nil
	})
}

// StepUp returns the error for a call that needs more scope, and notes the scope for the next login.
func (c Connection) StepUp(ctx context.Context, needed []string) error {
	names := oauth.Printable(strings.Join(needed, " "))
	if !c.Server.GrantType.NeedsLogin() {
		return problem.Forbidden("%s needs the scope %s for this. The operator can add it to `scopes`.", c.Name(), names)
	}
	_, err := c.change(ctx, func(ses *Session) error {
		g, usable := ses.Grant.Usable(c.Server)
		notYetAsked := oauth.Missing(needed, g.Asked, ses.InVain)
		wanted := oauth.Union(ses.Wanted, oauth.Missing(oauth.Union(g.Asked, g.Scopes()), []string{oauth.OfflineAccess}), notYetAsked)
		overLimit := len(oauth.Missing(notYetAsked, wanted)) > 0 // Union stops at oauth.MaxScopes
		switch {
		case !usable:
			return c.notConnected(ses.LoginID)
		case len(notYetAsked) == 0 || overLimit:
			return problem.Forbidden("%s needs the scope %s for this. It has been asked for, in vain; your account there may lack the permission.", c.Name(), names)
		case len(wanted) == len(ses.Wanted):
			return record.ErrNoChange
		}
		ses.Wanted = wanted
		return nil
	})
	if err != nil {
		return err
	}
	p := problem.NeedsLogin("%s needs the further scope %s for this.", c.Name(), names)
	p.Remedy = problem.WiderLogin
	return p
}

package session

import (
	"context"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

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

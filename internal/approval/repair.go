package approval

import (
	"context"
	"slices"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// When a connection needs a new login, the gateway repairs it by challenging the
// client, which opens the browser. A fault that no login mends would open it
// without end, so the repairs in a row are counted and limited. Approvals
// within repairWindow of each other are in a row.
const (
	repairWindow = 10 * time.Minute
	maxRepairs   = 3
)

// BeginRepair reports whether a challenge is worth trying. If so, the approval's
// refreshes fail from now on, so that the client does open the browser.
func (s *Service) BeginRepair(ctx context.Context, token *Token, c session.Connection) (worthwhile bool) {
	ses, err := c.Read(ctx)
	if err != nil {
		return false
	}
	limit := maxRepairs
	if _, usable := ses.Grant.Usable(c.Server); usable && ses.Suspected(c.Server) { // the provider's tokens are good, so a login is unlikely to help
		limit = 1
	}
	_, err = person.Part.Change(ctx, s.Store, s.personID(token.holder), func(p *person.Person) error {
		a := p.Approval(token.Approval)
		worthwhile = a == nil || a.Repairs < limit || time.Since(a.Approved) > repairWindow
		if a == nil || !worthwhile || challengedUnder(a, &ses) {
			return record.ErrNoChange
		}
		a.StaleLogin = &ses.LoginID
		return nil
	})
	return worthwhile && err == nil
}

// challengedUnder reports whether the client was challenged and no login has happened since.
func challengedUnder(a *person.Approval, ses *session.Session) bool {
	return a.StaleLogin != nil && *a.StaleLogin == ses.LoginID
}

// repairsBefore counts the challenges in a row that led to a new approval. It
// knows a client by name, since some register anew each time.
func repairsBefore(next *person.Approval, earlier []person.Approval) int {
	for _, a := range slices.Backward(earlier) {
		if a.Expired() || a.Target != next.Target || a.Client.Name != next.Client.Name {
			continue
		}
		if a.StaleLogin != nil && time.Since(a.Approved) < repairWindow {
			return a.Repairs + 1
		}
		break
	}
	return 0
}

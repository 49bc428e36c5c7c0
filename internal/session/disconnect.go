package session

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// tidyTimeout bounds each step after a disconnect that the disconnect does not depend on.
const tidyTimeout = 5 * time.Second

// Disconnect returns once no node will use the session's tokens again. by is for the audit log.
func (c Connection) Disconnect(ctx context.Context, by string) (Revocation, error) {
	ended, err := c.manager.End(ctx, c.ID, c.subject(), by)
	if err != nil {
		return "", err
	}
	c.UnlistAccount()
	return ended.Revocation, record.Settle(ctx, ended.At)
}

// Ended is the result of Manager.End.
type Ended struct {
	At         time.Time
	Last       record.Record
	Revocation Revocation // empty if there was no subject to disconnect
}

// End deletes a record, revokes the grants that it held and writes the audit
// line. It also works for a server that has left the config. If about is zero,
// the line is about the stored session, and a record without one gets no line.
func (m *Manager) End(ctx context.Context, id record.ID, about telemetry.Subject, by string) (Ended, error) {
	last, err := m.Store.End(ctx, id)
	if err != nil {
		return Ended{}, err
	}
	ended := Ended{At: time.Now(), Last: last}
	ses, whole := Part.Salvage(last)
	about = cmp.Or(about, telemetry.Subject{Identity: ses.Identity, Server: ses.Server, Account: ses.Account})
	if about.Server == "" && whole {
		return ended, nil
	}
	ended.Revocation = m.revokeAll(&ses)
	if understood := whole && !last.Newer() && !last.Unopened; !understood && ended.Revocation != Revoked { // it may hold a token that was not found
		ended.Revocation = RevocationFailed
	}
	m.Log.Audit("disconnect", about, zap.String("by", by), zap.String("revocation", string(ended.Revocation)))
	return ended, nil
}

package session

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// Revocation is what became of a grant at its provider.
type Revocation string

// The outcomes, as the audit log and the Mcp-Oauth-Revocation header give them.
const (
	Revoked          Revocation = "revoked"
	RevocationFailed Revocation = "failed"
	NotOffered       Revocation = "not_offered"
	NothingToRevoke  Revocation = "none"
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

// End deletes a record, revokes the grant that it held and writes the audit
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
	ended.Revocation = m.revoke(&ses)
	if understood := whole && !last.Newer(); !understood && ended.Revocation != Revoked { // it may hold a token that was not found
		ended.Revocation = RevocationFailed
	}
	m.Log.Audit("disconnect", about, zap.String("by", by), zap.String("revocation", string(ended.Revocation)))
	return ended, nil
}

// revoke does its best, even if the server or its client has left the config.
func (m *Manager) revoke(ses *Session) Revocation {
	if ses.Grant == nil {
		return NothingToRevoke
	}
	if s := m.Catalog.Server(ses.Server); s != nil {
		if g, usable := ses.Grant.Usable(s); usable {
			return m.revokeAt(s.HTTP, g)
		}
	}
	u, err := url.Parse(ses.URL)
	if err != nil || ses.Grant.ClientDigest != "" && ses.Grant.Provider.Revokes() { // a configured client is never stored
		return RevocationFailed
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	defer transport.CloseIdleConnections()
	client, err := oauth.NewHTTPClient(transport, []string{u.Hostname()})
	if err != nil {
		return RevocationFailed
	}
	return m.revokeAt(client, ses.Grant.Grant)
}

func (m *Manager) revokeAt(client *oauth.HTTPClient, g oauth.Grant) Revocation {
	if !g.Provider.Revokes() {
		return NotOffered
	}
	ctx, cancel := context.WithTimeout(context.Background(), tidyTimeout)
	defer cancel()
	if err := client.Revoke(ctx, g); err != nil {
		m.Log.Warn("revocation failed", zap.String("issuer", oauth.Redact(g.Provider.Issuer)), zap.String("error", err.Error()))
		return RevocationFailed
	}
	return Revoked
}

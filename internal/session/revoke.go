package session

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Revocation is what became of a session's grants at their providers.
type Revocation string

// The outcomes, as the audit log and the Mcp-Oauth-Revocation header give them.
const (
	Revoked          Revocation = "revoked"
	RevocationFailed Revocation = "failed"
	NotOffered       Revocation = "not_offered"
	NothingToRevoke  Revocation = "none"
)

// worse sums up several outcomes, so that Revoked means that no token lives on.
func worse(outcomes ...Revocation) Revocation {
	for _, outcome := range []Revocation{RevocationFailed, NotOffered, Revoked} {
		if slices.Contains(outcomes, outcome) {
			return outcome
		}
	}
	return NothingToRevoke
}

// revokeAll revokes every grant of a session that has ended.
func (m *Manager) revokeAll(ses *Session) Revocation {
	grants := slices.DeleteFunc(grantsOf(ses.Replaced), (*Grant).lapsed)
	if ses.Grant != nil {
		grants = append(grants, ses.Grant)
	}
	return worse(append(m.revokeEach(ses, grants), ses.Unrevoked)...)
}

// revokeEach revokes grants of the session side by side, so that many take no longer than one.
func (m *Manager) revokeEach(ses *Session, grants []*Grant) []Revocation {
	outcomes := make([]Revocation, len(grants))
	_ = task.Each(len(grants), func(i int) error {
		outcomes[i] = m.revoke(ses, grants[i])
		return nil
	})
	return outcomes
}

// revoke does its best, even if the server or the grant's issuer has left the config.
func (m *Manager) revoke(ses *Session, g *Grant) Revocation {
	if s := m.Catalog.Server(ses.Server); s != nil && g.revocableAt(s) {
		return m.revokeFor(s, g)
	}
	if !g.Provider.Revokes() {
		return NotOffered
	}
	u, err := url.Parse(ses.URL)
	if err != nil || g.ClientDigest != "" { // a configured client is never stored
		return RevocationFailed
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	defer transport.CloseIdleConnections()
	client, err := oauth.NewHTTPClient(transport, []string{u.Hostname()})
	if err != nil {
		return RevocationFailed
	}
	return m.revokeAt(client, g.withOwnClient())
}

// revocableAt reports whether the server still has the grant's issuer and client.
// Unlike using a token, revoking it does not depend on any other setting.
func (g *Grant) revocableAt(s *upstream.Server) bool {
	client := cmp.Or(g.ClientIDDigest, g.ClientDigest)
	return g.issuerFits(s) && slices.Contains([]string{"", s.OAuth.ClientDigest, seal.Digest(s.OAuth.Client.ID)}, client)
}

// revokeFor revokes a grant with the server's settings. If the provider's metadata was
// missing when it gave the grant, that may have been a passing failure, so it looks again.
func (m *Manager) revokeFor(s *upstream.Server, stored *Grant) Revocation {
	g := stored.withClient(s)
	if g.Provider.Configured() && !g.Provider.Revokes() {
		ctx, cancel := context.WithTimeout(context.Background(), tidyTimeout)
		defer cancel()
		d, err := s.Discover(ctx, nil, g.Received)
		if err != nil {
			m.Log.Warn("revocation failed", zap.String("issuer", oauth.Redact(g.Provider.Issuer)), zap.String("error", err.Error()))
			return RevocationFailed
		}
		if oauth.SameURL(d.Provider.Issuer, g.Provider.Issuer) {
			g.Provider = d.Provider
		}
	}
	return m.revokeAt(s.HTTP, g)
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

package mcpoauth

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// revocation is what became of a grant at its provider.
type revocation string

const (
	revoked          revocation = "revoked"
	revocationFailed revocation = "failed"
	notOffered       revocation = "not_offered"
	nothingToRevoke  revocation = "none"
)

const revokeTimeout = 5 * time.Second

// disconnect does not apply the allow rule: whoever has lost access may still take their token back.
func (v *visit) disconnect(t target) error {
	c, denied := v.open(t)
	if denied != nil && !t.server.personal() {
		return denied
	}
	if err := t.server.mayManage(v.who); err != nil {
		return err
	}
	outcome, err := c.disconnect(v.r.Context(), v.who.Actor)
	if err != nil {
		return err
	}
	v.w.Header().Set("Mcp-Oauth-Revocation", string(outcome))
	if outcome == revocationFailed {
		return v.done("?notice=" + noticeNotRevoked)
	}
	return v.done("")
}

// done takes a browser back to the connections page, and tells a script 204.
func (v *visit) done(query string) error {
	if accepts(v.r, "text/html") || strings.HasPrefix(v.r.Header.Get("Content-Type"), "application/x-www-form-urlencoded") && v.r.Header.Get("Origin") != "" {
		return v.redirect(v.url("") + query)
	}
	v.w.WriteHeader(http.StatusNoContent)
	return nil
}

// disconnect returns once no node will use the session's tokens again.
func (c *connection) disconnect(ctx context.Context, by string) (revocation, error) {
	last, err := c.store.end(ctx, c.id)
	if err != nil {
		return "", err
	}
	var outcome revocation
	var meanwhile sync.WaitGroup
	meanwhile.Go(func() { outcome = c.revokeSession(&last.Session) })
	meanwhile.Go(c.unlistAccount)
	err = settle(ctx)
	meanwhile.Wait()
	c.auditDisconnect(c.who, c.target, by, outcome)
	return outcome, err
}

func (h *Handler) auditDisconnect(who identity, t target, by string, outcome revocation) {
	h.audit("disconnect", who, t, zap.String("by", by), zap.String("revocation", string(outcome)))
}

// revokeSession does its best, even if the server or its client has left the config.
func (h *Handler) revokeSession(ses *session) revocation {
	if ses.Grant == nil {
		return nothingToRevoke
	}
	if s := h.servers[ses.Server]; s != nil {
		if g, ok := s.usable(ses.Grant); ok {
			return h.revokeAtProvider(s.guard, g)
		}
	}
	u, err := url.Parse(ses.URL)
	if err != nil || ses.Grant.ClientMark != "" && ses.Grant.Provider.Revokes() { // a configured client is never stored
		return revocationFailed
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	defer transport.CloseIdleConnections()
	guard, err := oauth.NewHTTPClient(transport, []string{u.Hostname()})
	if err != nil {
		return revocationFailed
	}
	return h.revokeAtProvider(guard, ses.Grant.Grant)
}

func (h *Handler) revokeAtProvider(guard *oauth.HTTPClient, g oauth.Grant) revocation {
	if !g.Provider.Revokes() {
		return notOffered
	}
	ctx, cancel := context.WithTimeout(background(), revokeTimeout)
	defer cancel()
	if err := guard.Revoke(ctx, g); err != nil {
		h.logger.Warn("revocation failed", zap.String("issuer", oauth.Redact(g.Provider.Issuer)), zap.String("error", err.Error()))
		return revocationFailed
	}
	return revoked
}

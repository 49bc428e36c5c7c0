package admin

import (
	"net/http"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// resetClient makes the next login register afresh. Existing grants keep their client.
func (a *call) resetClient() error {
	server := strings.ToLower(a.params.Get("server"))
	if server == "" {
		return problem.New(http.StatusBadRequest, "server is required")
	}
	t := newTally()
	a.eachOf(record.Nobody, t, func(_ vault, e entry) {
		if e.registration.Server == server {
			if _, err := e.by.Store.End(a.r.Context(), e.id); t.ok(e.failure(err)) {
				t.add("reset")
			}
		}
	})
	return a.finishAudited("client reset", telemetry.Subject{Server: server}, t.orNotFound())
}

// resetSigningKey voids every session ID and message URL that the gateway has bound to a caller.
func (a *call) resetSigningKey() error {
	ctx, t := a.r.Context(), newTally()
	for _, g := range a.gateways {
		if _, err := g.Store.End(ctx, binding.KeyID(g.Catalog.PublicURL)); t.ok(err) {
			t.add("reset")
			t.noteEnd()
		}
	}
	return a.finishAudited("signing key reset", telemetry.Subject{}, t)
}

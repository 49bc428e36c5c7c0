package admin

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// resetClient makes the next login register afresh. Existing grants keep their client.
func (a *call) resetClient() error {
	server := strings.ToLower(a.params.Get("server"))
	if server == "" {
		return problem.New(http.StatusBadRequest, "server is required")
	}
	ctx, t := a.r.Context(), newTally()
	registrations := sync.OnceValues(func() ([]record.ID, error) { return a.registrationsOf(ctx, server) })
	a.eachOf(record.Nobody, t, func(v vault, e entry) {
		if e.unreadable != nil && !v.isSigningKey(e.id) { // it cannot say whose it is
			ids, err := registrations()
			if !slices.Contains(ids, e.id) {
				if t.ok(err) {
					t.add("unreadable_kept")
				}
				return
			}
		} else if e.registration.Server != server {
			return
		}
		if _, err := e.by.Store.End(ctx, e.id); t.ok(e.failure(err)) {
			t.add("reset")
		}
	})
	if t.counts["reset"] == 0 && t.failure == nil {
		t.add("not_found")
	}
	return a.finishAudited("client reset", telemetry.Subject{Server: server}, t)
}

// registrationsOf returns the IDs that a configured server's registration can have.
// They depend on its provider, so this asks the server for that.
func (a *call) registrationsOf(ctx context.Context, server string) (ids []record.ID, err error) {
	for _, g := range a.gateways {
		s := g.Catalog.Server(server)
		if s == nil {
			continue
		}
		if d, failure := s.Discover(ctx, nil, time.Time{}); failure == nil {
			ids = append(ids, session.RegistrationID(d.Provider.Issuer, s.CallbackURL).StandIns()...)
		} else if !oauth.Is(failure, oauth.NoLogin) {
			err = fmt.Errorf("a record is unreadable, and it takes the server's provider to tell whether it is the registration: %w; "+
				"`prune --unreadable` deletes all such records", failure)
		}
	}
	return ids, err
}

func (v vault) isSigningKey(id record.ID) bool {
	return slices.ContainsFunc(v, func(g *Gateway) bool { return slices.Contains(binding.KeyID(g.Catalog.PublicURL).StandIns(), id) })
}

// resetSigningKey voids every session ID and message URL that the gateway has bound to a caller.
// The key's stand-ins go too, or a leaked one could come back into use.
func (a *call) resetSigningKey() error {
	ctx, t := a.r.Context(), newTally()
	for _, g := range a.gateways {
		var failure error
		for _, id := range binding.KeyID(g.Catalog.PublicURL).StandIns() {
			if _, failure = g.Store.End(ctx, id); failure != nil {
				break
			}
			t.noteEnd()
		}
		if t.ok(failure) {
			t.add("reset")
		}
	}
	return a.finishAudited("signing key reset", telemetry.Subject{}, t)
}

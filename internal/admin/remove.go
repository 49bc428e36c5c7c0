package admin

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

const byOperator = "the admin API"

// disconnect ends one connection, as its holder could, and what is left under
// its name from earlier configs.
func (a *call) disconnect() error {
	who, err := a.who()
	if err != nil {
		return err
	}
	server, account := strings.ToLower(a.params.Get("server")), strings.ToLower(a.params.Get("account"))
	if account == "" {
		server, account, _ = strings.Cut(server, "@")
	}
	if server == "" {
		return problem.New(http.StatusBadRequest, "server is required")
	}
	ctx, t := a.r.Context(), newTally()
	unmet := problem.New(http.StatusNotFound, "no server %q is configured or stored with such an account", server)
	for _, g := range a.gateways {
		target, ok := g.Catalog.Find(strings.TrimSuffix(server+"@"+account, "@"))
		if ok && target.Server.Shared() == (who.Actor == "") {
			unmet = nil
			g.disconnect(ctx, g.Sessions.Connection(who, target), t)
		} else if ok && unmet != nil {
			unmet = problem.New(http.StatusBadRequest, "give an actor for a personal server, and none for a shared or machine account")
		}
	}
	a.eachOf(who.HolderID(), t, func(v vault, e entry) {
		if _, configured := v.connection(e); !configured && e.session.Server == server && e.session.Account == account {
			e.end(ctx, t)
		}
	})
	if unmet != nil && len(t.counts) == 0 {
		return unmet
	}
	return a.finish(t.orNotFound())
}

func (g *Gateway) disconnect(ctx context.Context, c session.Connection, t *tally) {
	e, err := g.open(ctx, c.ID)
	if neverStored := !e.Stored && e.Generation == 0; !t.ok(err) || neverStored {
		return
	}
	// Even if it has been ended: that disconnect may have failed halfway.
	if outcome, err := c.Disconnect(ctx, byOperator); t.ok(err) && (e.Stored || outcome != session.NothingToRevoke) {
		t.addDisconnect(outcome)
	}
}

// remove ends all that a person has, whether or not any config or key still knows it.
func (a *call) remove() error {
	who, err := a.who()
	if err == nil && who.Actor == "" {
		err = problem.New(http.StatusBadRequest, "actor is required")
	}
	if err != nil {
		return err
	}
	ctx, t := a.r.Context(), newTally()
	a.eachOf(who.HolderID(), t, func(_ vault, e entry) { e.end(ctx, t) })
	for _, g := range a.gateways {
		if slices.ContainsFunc(g.Catalog.Servers, (*upstream.Server).Shared) {
			t.ok(g.endStreamsOf(ctx, who))
		}
	}
	// Others depend on the shared accounts that this person has connected, so the operator decides.
	a.eachOf(record.Identity{Tenant: who.Tenant}.HolderID(), t, func(_ vault, e entry) {
		if e.session.ConnectedBy == who.Actor && e.session.Grant != nil {
			t.add("shared_kept")
		}
	})
	t.ok(record.Settle(ctx, time.Now()))
	return a.finishAudited("removal", telemetry.Subject{Identity: who}, t.orNotFound())
}

// endStreamsOf closes a person's streams on shared accounts. Those watch for the
// end of the person's own record. The person may have none, and only a stored
// record can be ended, so an empty one is stored first.
func (g *Gateway) endStreamsOf(ctx context.Context, who record.Identity) error {
	id := person.ID(who.HolderID(), g.Catalog.PublicURL)
	err := record.Change(ctx, g.Store, id, func(*record.Record) error { return nil })
	if err == nil {
		_, err = g.Store.End(ctx, id)
	}
	return err
}

// end deletes a record and revokes what it held. Nodes notice within record.Freshness.
func (e entry) end(ctx context.Context, t *tally) {
	ended, err := e.by.Sessions.End(ctx, e.id, telemetry.Subject{}, byOperator)
	if !t.ok(e.failure(err)) {
		return
	}
	if e.unreadable != nil {
		t.add("unreadable_deleted")
	}
	p, _ := person.Part.Salvage(ended.Last)
	t.addMany("clients_revoked", len(p.Approvals))
	if ended.Revocation != "" {
		t.addDisconnect(ended.Revocation)
	}
}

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
		}
	}
	t.ok(record.Settle(ctx, time.Now()))
	return a.finishAudited("signing key reset", telemetry.Subject{}, t)
}

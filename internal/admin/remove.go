package admin

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

const (
	byOperator        = "the admin API"
	unreadableDeleted = "unreadable_deleted"
)

// remove ends all that a person has, whether or not any config or key still knows
// it. What the running config could use goes first, and needs no listing.
func (a *call) remove() error {
	who, err := a.who()
	if err == nil && who.Actor == "" {
		err = problem.New(http.StatusBadRequest, "actor is required")
	}
	if err != nil {
		return err
	}
	patience, err := a.searchPatience()
	if err != nil {
		return err
	}
	ctx, t := a.r.Context(), newTally()
	r := &removal{who: who, tally: t}
	inParallel(a.vaults, func(v vault) {
		for _, g := range v {
			r.endAt(ctx, v, g)
			r.countShared(ctx, v, g)
		}
	})
	endRest := func(v vault, e entry) {
		if r.firstVisit(v, e.id) {
			e.end(ctx, t)
		}
	}
	if len(r.unreadable) == 0 {
		a.searchForMore(who.HolderID(), patience, t, endRest)
	} else if a.mustSearch(who.HolderID(), patience, t, endRest); t.failure == nil {
		inParallel(r.unreadable, func(own entry) { own.end(ctx, t) })
	}
	return a.finishAudited("removal", telemetry.Subject{Identity: who}, t.orNotFound())
}

// removal is one run of remove.
type removal struct {
	who     record.Identity
	tally   *tally
	visited sync.Map

	// unreadable has the person's own records that cannot say which further accounts
	// they have. Those go last, so that the next run too knows to list if this one fails.
	mu         sync.Mutex
	unreadable []entry
}

// firstVisit keeps a record from being counted twice.
func (r *removal) firstVisit(v vault, id record.ID) bool {
	_, again := r.visited.LoadOrStore(v[0].StorageID+id.String(), true)
	return !again
}

// endAt ends the person's sessions at a gateway's servers, and then their own
// record. That one names their further accounts, so after a failure it stays for
// the next run.
func (r *removal) endAt(ctx context.Context, v vault, g *Gateway) {
	own, err := v.open(ctx, person.ID(r.who.HolderID(), g.Catalog.PublicURL))
	r.tally.ok(err)
	p, _ := person.Part.Salvage(own.Record)
	targets := g.Catalog.FindAll(p.Accounts)
	for _, s := range g.Catalog.Servers {
		if !s.Shared() {
			targets = append(targets, upstream.Target{Server: s})
		}
	}
	ended := r.endSessions(ctx, v, g, targets)
	if own.unreadable != nil && r.firstVisit(v, own.id) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.unreadable = append(r.unreadable, own)
		return
	}
	if !ended || err != nil || !r.firstVisit(v, own.id) {
		return
	}
	last, ok := own.end(ctx, r.tally)
	r.endSessions(ctx, v, g, g.Catalog.FindAll(last.Accounts)) // an account may have been added meanwhile
	if ok && slices.ContainsFunc(g.Catalog.Servers, (*upstream.Server).Shared) {
		r.tally.ok(g.endStreamsOf(ctx, r.who))
		r.tally.noteEnd()
	}
}

// endSessions reports whether those of the further accounts have all ended.
func (r *removal) endSessions(ctx context.Context, v vault, g *Gateway, targets []upstream.Target) bool {
	var accountLeft atomic.Bool
	inParallel(targets, func(target upstream.Target) {
		id := g.Sessions.Connection(r.who, target).ID
		if !r.firstVisit(v, id) {
			return
		}
		e, err := v.open(ctx, id)
		ok := r.tally.ok(err)
		if ok && e.everStored() {
			_, ok = e.end(ctx, r.tally)
		}
		if !ok && target.Account != "" {
			accountLeft.Store(true)
		}
	})
	return !accountLeft.Load()
}

// countShared counts the shared accounts that the person has connected. Others
// depend on those, so the operator decides. The person's logins that others have
// replaced there are revoked.
func (r *removal) countShared(ctx context.Context, v vault, g *Gateway) {
	inParallel(g.Catalog.Servers, func(s *upstream.Server) {
		c := g.Sessions.Connection(r.who, upstream.Target{Server: s})
		if !s.Shared() || !r.firstVisit(v, c.ID) {
			return
		}
		e, err := v.open(ctx, c.ID)
		if !r.tally.ok(err) {
			return
		}
		if e.session.ConnectedBy == r.who.Actor && e.session.Grant != nil {
			r.tally.add("shared_kept")
		}
		outcome, err := c.RevokeReplacedBy(ctx, &e.session, r.who.Actor)
		r.tally.addRevocation(outcome)
		r.tally.ok(err)
	})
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

// end deletes a record and revokes what it held.
// If it was a person's own record, end returns what that said.
func (e entry) end(ctx context.Context, t *tally) (last person.Person, ok bool) {
	ended, err := e.by.Sessions.End(ctx, e.id, telemetry.Subject{}, byOperator)
	if !t.ok(e.failure(err)) {
		return last, false
	}
	t.noteEnd()
	if e.unreadable != nil {
		t.add(unreadableDeleted)
	}
	last, _ = person.Part.Salvage(ended.Last)
	approval.DropCounts(ctx, e.by.Store, e.id, last.Approvals)
	t.addMany("clients_revoked", len(last.Approvals))
	if ended.Revocation != "" {
		t.addDisconnect(ended.Revocation)
	}
	return last, true
}

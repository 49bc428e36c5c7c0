package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

var errReloaded = problem.New(http.StatusConflict, "the config was reloaded meanwhile")

// reloadKeys has this node read its key files again. A config reload does that
// too, but makes Caddy close connections on which a request may be arriving.
// It reads all before it uses any, so that a failure changes nothing.
func (a *call) reloadKeys() (err error) {
	t, keys := newTally(), make([]*seal.Ring, len(a.gateways))
	for i, g := range a.gateways {
		if keys[i], err = g.ReadKeys(); err != nil {
			return problem.New(http.StatusBadRequest, "%s: %v; the keys in use are unchanged", g.Catalog.PublicURL, err)
		}
	}
	for i, g := range a.gateways {
		g.OwnKeys.Replace(keys[i])
		t.add("gateways")
	}
	return a.finishAudited("key reload", telemetry.Subject{}, t)
}

func (a *call) firstKeys() (ids []seal.KeyID) {
	for _, g := range a.gateways {
		ids = append(ids, g.Store.Keys().First())
	}
	return ids
}

// reseal rewrites every record that is not under the first key.
func (a *call) reseal() error {
	t, under := newTally(), a.firstKeys()
	a.sweep(t, func(ctx context.Context, _ vault, index Index, e entry) {
		rewrite := func(r *record.Record) error {
			if !r.Stored || r.SealedBy == e.by.Store.Keys().First() {
				return record.ErrNoChange
			}
			return nil
		}
		switch {
		case e.unreadable != nil && !e.Newer():
			t.ok(e.failure(fmt.Errorf("%w; add its key, or delete it with `prune --unreadable`", e.unreadable)))
			return
		case rewrite(&e.Record) == nil:
			e.change(ctx, rewrite, t, "resealed")
		case e.Stored:
			t.add("current")
		}
		if e.Generation > 0 || e.Term > 0 { // earlier ones may have left copies under the old key
			e.tidy(ctx, index, t)
		}
	})
	if !slices.Equal(under, a.firstKeys()) {
		t.ok(errReloaded)
	}
	return a.finishAudited("reseal", telemetry.Subject{}, t)
}

// prune removes what nothing will read again, and on request the connections
// of servers that have left the config and the records that no key opens.
func (a *call) prune() (err error) {
	doomed := map[string]bool{}
	for _, status := range []string{Unconfigured, Unreadable} {
		if doomed[status], err = a.isOn(status); err != nil {
			return err
		}
	}
	t := newTally()
	indexes := a.sweep(t, func(ctx context.Context, v vault, index Index, e entry) {
		c, configured := v.connection(e)
		var stranded string
		if e.unreadable != nil {
			stranded = Unreadable
		} else if e.session.Server != "" && !configured {
			stranded = Unconfigured
		}
		switch {
		case e.Newer(): // this version cannot judge it
			t.add("later_version_kept")
			return
		case doomed[stranded] && e.by.Store.Retired(): // the new config may know it
			t.ok(errReloaded)
		case doomed[stranded]:
			e.end(ctx, t)
		case stranded != "":
			t.add(stranded + "_kept")
			return
		case dropAbandoned(&e.Record) == nil:
			if e.change(ctx, dropAbandoned, t, "pruned"); configured {
				c.UnlistAccount()
			}
		}
		e.tidy(ctx, index, t)
	})
	for _, index := range indexes {
		removed, err := index.DropMarkers(a.r.Context())
		t.addMany("leftovers", removed)
		t.ok(err)
	}
	return a.finishAudited("prune", telemetry.Subject{}, t)
}

// dropAbandoned edits the record instead of ending it. An end waits for no
// owner, so it could delete a login that had just begun.
func dropAbandoned(r *record.Record) error {
	result := record.ErrNoChange
	if p, err := person.Part.In(*r); err == nil && p.DropExpired() {
		person.Part.Put(r, p)
		result = nil
	}
	if ses, err := session.Part.In(*r); err == nil && ses.DropAbandoned(r) {
		session.Part.Put(r, ses)
		result = nil
	}
	return result
}

// change edits the entry's record, unless it is disconnected meanwhile.
func (e entry) change(ctx context.Context, edit record.Edit, t *tally, outcome string) {
	if err := record.Change(ctx, e.by.Store, e.id, edit); !errors.Is(err, record.ErrEnded) && t.ok(e.failure(err)) {
		t.add(outcome)
	}
}

func (e entry) tidy(ctx context.Context, index Index, t *tally) {
	names, err := index.KeyNames(ctx, e.id)
	if !t.ok(e.failure(err)) {
		return
	}
	removed, err := e.by.Store.Tidy(ctx, e.id, names, approval.CountsIn)
	t.addMany("leftovers", removed)
	t.ok(e.failure(err))
}

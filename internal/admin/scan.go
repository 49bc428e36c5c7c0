package admin

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

const (
	scanWorkers      = 16
	progressInterval = time.Second
)

// vault is the gateways that share one storage.
type vault []*Gateway

// vaultsOf returns them in the same order on every node, so that any can continue a listing.
func vaultsOf(gateways []*Gateway) (vaults []vault) {
	slices.SortFunc(gateways, func(a, b *Gateway) int {
		return cmp.Or(cmp.Compare(a.StorageID, b.StorageID), cmp.Compare(a.Catalog.PublicURL, b.Catalog.PublicURL))
	})
	for i, g := range gateways {
		if i == 0 || g.StorageID != gateways[i-1].StorageID {
			vaults = append(vaults, nil)
		}
		vaults[len(vaults)-1] = append(vaults[len(vaults)-1], g)
	}
	return vaults
}

// entry is a record, opened by the gateway that answers for it.
type entry struct {
	record.Record
	id         record.ID
	by         *Gateway
	unreadable error

	session      session.Session
	person       person.Person
	registration session.Registration
}

// opened reports whether a key opened the record, even if its parts cannot be read.
func (e entry) opened() bool { return e.Gateway != "" }

// everStored reports whether there is anything to end. A record that has been
// ended counts, since that may have failed halfway.
func (e entry) everStored() bool { return e.Stored || e.Generation > 0 }

// open returns an error only if storage fails.
func (g *Gateway) open(ctx context.Context, id record.ID) (e entry, err error) {
	e = entry{id: id, by: g}
	if e.Record, err = g.Store.Read(ctx, id); err == nil {
		var errs [3]error
		e.session, errs[0] = session.Part.In(e.Record)
		e.person, errs[1] = person.Part.In(e.Record)
		e.registration, errs[2] = session.RegistrationPart.In(e.Record)
		err = cmp.Or(errs[:]...)
	}
	if record.Unreadable(err) {
		e.unreadable, err = err, nil
	}
	return e, err
}

// open prefers the gateway that wrote the record, then any whose keys open it.
func (v vault) open(ctx context.Context, id record.ID) (best entry, err error) {
	for _, g := range v {
		e, err := g.open(ctx, id)
		switch {
		case err != nil, !e.Stored, e.Gateway == g.Catalog.PublicURL:
			return e, err
		case best.by == nil || e.opened() && !best.opened():
			best = e
		}
	}
	return best, nil
}

// recordLister is a Store, which lists afresh, or an Index.
type recordLister interface {
	Records(ctx context.Context, holder record.HolderID) ([]record.ID, error)
}

// entries returns all the records of some holders, in order.
func (v vault) entries(ctx context.Context, from recordLister, holders ...record.HolderID) ([]entry, error) {
	found := make([][]entry, len(holders))
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(scanWorkers)
	for i, holder := range holders {
		reads.Go(func() error {
			ids, err := from.Records(ctx, holder)
			found[i] = make([]entry, len(ids))
			for j := 0; j < len(ids) && err == nil; j++ {
				found[i][j], err = v.open(ctx, ids[j])
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return nil, err
	}
	return slices.Concat(found...), nil
}

// connection returns the way to an entry's session, if the config still has it.
func (v vault) connection(e entry) (session.Connection, bool) {
	ses := &e.session
	for _, g := range v {
		if s := g.Catalog.Server(ses.Server); s != nil {
			if c := g.Sessions.Connection(ses.Identity, upstream.Target{Server: s, Account: ses.Account}); c.ID == e.id && s.Shared() == (ses.Actor == "") {
				return c, true
			}
		}
	}
	return session.Connection{}, false
}

// sweep visits every record, a shard at a time, and tells its progress. It
// leaves out those of a gateway that this config does not have, unless the
// operator names it: that one may be running elsewhere, with other keys and servers.
// It returns the indexes that it went by.
func (a *call) sweep(t *tally, visit func(context.Context, vault, Index, entry)) (indexes []Index) {
	ctx, told := a.r.Context(), time.Now()
	named := oauth.Canonical(strings.TrimRight(strings.TrimSpace(a.params.Get("gateway")), "/"))
	for i, v := range a.vaults {
		index, err := v[0].Store.Index(ctx)
		if !t.ok(err) {
			continue
		}
		indexes = append(indexes, index)
		shards := index.Shards()
		for done, shard := range shards {
			if time.Since(told) > progressInterval {
				a.tell(http.StatusOK, Progress{Percent: (100*i + 100*done/len(shards)) / len(a.vaults), Counts: t.counts})
				told = time.Now()
			}
			holders, err := index.Holders(ctx, shard)
			var entries []entry
			if err == nil {
				entries, err = v.entries(ctx, index, holders...)
			}
			if !t.ok(err) {
				break
			}
			inParallel(entries, func(e entry) {
				if e.opened() && e.Gateway != e.by.Catalog.PublicURL && e.Gateway != named {
					t.add("other_gateway_kept")
				} else {
					visit(ctx, v, index, e)
				}
			})
		}
	}
	return indexes
}

func inParallel[T any](items []T, visit func(T)) {
	var visits errgroup.Group
	visits.SetLimit(scanWorkers)
	for _, item := range items {
		visits.Go(func() error {
			visit(item)
			return nil
		})
	}
	_ = visits.Wait()
}

// failure adds to an error, if there is one, which record it is about.
func (e entry) failure(err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", e.by.Store.Path(e.id), err)
	}
	return nil
}

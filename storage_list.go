package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/listing"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file reads the stored format out of listings. Only the operator's tools
// list: a listing is slow, and may trip over a concurrent write.

// listingBackend is the store as package listing uses it.
type listingBackend struct{ store *store }

// List counts as a running call even after its caller has left, so that a reload
// does not close the storage under it.
func (b listingBackend) List(ctx context.Context, dir string, recursive bool) ([]string, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return task.Run(ctx, func() (keys []string, err error) {
		err = b.store.call(func(storage certmagic.Storage) error {
			keys, err = storage.List(context.WithoutCancel(ctx), dir, recursive)
			return err
		})
		return keys, err
	})
}

func (b listingBackend) Put(ctx context.Context, key string) error {
	return b.store.put(ctx, key, []byte("marker"))
}

func (b listingBackend) Remove(ctx context.Context, key string) error {
	return b.store.remove(ctx, key)
}

// listingError marks an error as the storage's, unless it is marked already.
func listingError(err error) error {
	if errors.Is(err, record.ErrStorage) {
		return err
	}
	return storageError(err)
}

func isRecordDir(dir string) bool {
	_, isHash := record.ParseHash(path.Base(dir))
	return isHash && strings.Count(dir, "/") == strings.Count(storageRoot+"/shard/holder/name", "/")
}

// index is the admin.Index of the keys below one folder.
type index struct {
	store  *store
	tree   listing.Tree
	shards []byte
}

func (s *store) openIndex(ctx context.Context, scope string) (*index, error) {
	bell := shardBellKey(record.Nobody.Shard())
	if _, err := s.loadOrRing(ctx, bell); err != nil { // so that the anchor has a key
		return nil, err
	}
	lister := listing.Lister{Backend: listingBackend{s}, Root: storageRoot, Anchor: path.Dir(bell), IsRecord: isRecordDir}
	tree, err := lister.Open(ctx, scope)
	return &index{store: s, tree: tree}, listingError(err)
}

func (s *store) Index(ctx context.Context) (admin.Index, error) {
	x, err := s.openIndex(ctx, storageRoot)
	if err != nil {
		return nil, err
	}
	names, err := x.children(ctx, storageRoot)
	for shard := range record.Shards {
		if _, found := slices.BinarySearch(names, path.Base(shardDir(byte(shard)))); found {
			x.shards = append(x.shards, byte(shard))
		}
	}
	return x, err
}

func (s *store) Records(ctx context.Context, holder record.HolderID) ([]record.ID, error) {
	x, err := s.openIndex(ctx, holderDir(holder))
	if err != nil {
		return nil, err
	}
	return x.Records(ctx, holder)
}

func (x *index) children(ctx context.Context, dir string) ([]string, error) {
	names, err := x.tree.Children(ctx, dir)
	return names, listingError(err)
}

func (x *index) Shards() []byte { return x.shards }

func (x *index) Holders(ctx context.Context, shard byte) (holders []record.HolderID, err error) {
	names, err := x.children(ctx, shardDir(shard))
	for _, name := range names {
		if hash, ok := record.ParseHash(name); ok {
			holders = append(holders, hash)
		}
	}
	return holders, err
}

func (x *index) Records(ctx context.Context, holder record.HolderID) (ids []record.ID, err error) {
	names, err := x.children(ctx, holderDir(holder))
	for _, name := range names {
		if hash, ok := record.ParseHash(name); ok {
			ids = append(ids, record.ID{Holder: holder, Name: hash})
		}
	}
	return ids, err
}

func (x *index) KeyNames(ctx context.Context, id record.ID) ([]string, error) {
	return x.children(ctx, recordDir(id))
}

func (x *index) DropMarkers(ctx context.Context) (removed int, err error) {
	stale := x.tree.StaleMarkers()
	if err := x.store.remove(ctx, stale...); err != nil {
		return 0, err
	}
	return len(stale), nil
}

// Tidy deletes the claims, leases and records of positions that a record has
// left, and the counts that it no longer uses. Tombstones stay: they are the fence.
func (s *store) Tidy(ctx context.Context, id record.ID, names []string, countsIn func(record.Record) []string) (removed int, err error) {
	if len(names) == 1 && names[0] == "g0.t0.record" {
		return 0, nil
	}
	now, err := s.read(ctx, position{id: id})
	if err != nil {
		return 0, err
	}
	inUse := map[string]bool{}
	for _, count := range countsIn(now.Record) {
		inUse[countKey(id, count)] = true
	}
	for _, name := range names {
		at, key := position{id: id}, recordDir(id)+"/"+name
		_, _ = fmt.Sscanf(name, "g%d.t%d.r%d", &at.gen, &at.term, &at.rev) // as far as it goes; the keys are compared below
		var drop func() error
		switch {
		case key == at.recordKey() && at.gen < now.at.gen:
			drop = func() error { return s.discard(ctx, at) }
		case key == at.recordKey() && at.gen == now.at.gen && at.term < now.at.term && !now.Inherited,
			(key == at.claimKey() || key == at.leaseKey()) && at.before(now.at),
			strings.HasSuffix(name, countSuffix) && !inUse[key] && !now.Newer():
			drop = func() error { return s.remove(ctx, key) }
		default:
			continue
		}
		value, err := s.load(ctx, key) // the names may be as old as the run
		if err == nil && value == nil {
			continue
		}
		if err == nil {
			err = drop()
		}
		if err != nil {
			return removed, err
		}
		removed++
	}
	return removed, nil
}

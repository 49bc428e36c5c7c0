package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

const listAttempts = 6

// children returns the sorted names directly under a key. Only the operator's
// tools list: a listing is slow, and may trip over a concurrent write.
//
// Some backends report a failed listing as an empty one. So an empty listing is
// believed only if the folder is missing from its parent's listing too. The root
// has no parent; its listing is believed if it shows the bells, which always exist.
func (s *store) children(ctx context.Context, dir string) ([]string, error) {
	bells := path.Base(path.Dir(shardBellKey(0)))
	if dir == storageRoot {
		if _, err := s.loadOrRing(ctx, shardBellKey(record.Nobody.Shard())); err != nil {
			return nil, err
		}
	}
	for attempt := 1; ; attempt++ {
		names, err := s.list(ctx, dir)
		switch {
		case dir == storageRoot:
			if err == nil && !slices.Contains(names, bells) {
				err = errors.New("a key that exists is left out")
			}
		case len(names) == 0 && (err == nil || errors.Is(err, fs.ErrNotExist)):
			siblings, failure := s.children(ctx, path.Dir(dir))
			if failure != nil || !slices.Contains(siblings, path.Base(dir)) {
				return nil, failure
			}
			// Only a record's own folder is ever left empty.
			if err == nil && (attempt == 1 || !isRecordDir(dir)) {
				err = errors.New("it exists but is listed as empty")
			}
		}
		if err == nil {
			return names, nil
		}
		if attempt == listAttempts || !task.Sleep(ctx, 5*time.Millisecond<<attempt) {
			return nil, storageError(fmt.Errorf("listing %s: %w", dir, err))
		}
	}
}

func isRecordDir(dir string) bool {
	return strings.Count(dir, "/") == strings.Count(recordDir(record.ID{}), "/")
}

func (s *store) list(ctx context.Context, dir string) ([]string, error) {
	keys, err := s.current().storage.List(ctx, dir, false)
	var names []string
	for _, key := range keys {
		if rest, ok := strings.CutPrefix(key, dir+"/"); ok && rest != "" {
			name, _, _ := strings.Cut(rest, "/") // some backends list the whole tree
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

func (s *store) Shards(ctx context.Context) (shards []byte, err error) {
	names, err := s.children(ctx, storageRoot)
	for shard := range record.Shards {
		if _, found := slices.BinarySearch(names, path.Base(shardDir(byte(shard)))); found {
			shards = append(shards, byte(shard))
		}
	}
	return shards, err
}

func (s *store) Holders(ctx context.Context, shard byte) ([]record.HolderID, error) {
	names, err := s.children(ctx, shardDir(shard))
	return holdersIn(names), err
}

func (s *store) PeekHolders(ctx context.Context, shard byte) []record.HolderID {
	names, err := s.list(ctx, shardDir(shard))
	if err != nil {
		return nil
	}
	return holdersIn(names)
}

func holdersIn(names []string) (holders []record.HolderID) {
	for _, name := range names {
		if hash, ok := record.ParseHash(name); ok {
			holders = append(holders, hash)
		}
	}
	return holders
}

func (s *store) Records(ctx context.Context, holder record.HolderID) (ids []record.ID, err error) {
	names, err := s.children(ctx, holderDir(holder))
	for _, name := range names {
		if hash, ok := record.ParseHash(name); ok {
			ids = append(ids, record.ID{Holder: holder, Name: hash})
		}
	}
	return ids, err
}

// Tidy deletes the claims, leases and records of positions that a record has
// left. Tombstones stay: they are the fence.
func (s *store) Tidy(ctx context.Context, id record.ID) (removed int, err error) {
	names, err := s.children(ctx, recordDir(id))
	if err != nil || len(names) == 1 && names[0] == "g0.t0.record" {
		return removed, err
	}
	now, err := s.read(ctx, position{id: id})
	for _, name := range names {
		if err != nil {
			break
		}
		at, key := position{id: id}, recordDir(id)+"/"+name
		_, _ = fmt.Sscanf(name, "g%d.t%d.r%d", &at.gen, &at.term, &at.rev) // as far as it goes; the keys are compared below
		switch {
		case key == at.recordKey() && at.gen < now.at.gen:
			err = s.discard(ctx, at)
		case key == at.recordKey() && at.gen == now.at.gen && at.term < now.at.term && !now.inherited,
			(key == at.claimKey() || key == at.leaseKey()) && at.before(now.at):
			err = s.remove(ctx, key)
		default:
			continue
		}
		if err == nil {
			removed++
		}
	}
	return removed, err
}

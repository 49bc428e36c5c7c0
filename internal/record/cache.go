package record

import (
	"context"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// Freshness is how long a node may go on using what it has cached, after
// another node has ended or invalidated it.
const Freshness = time.Second

// PollInterval is how often a node looks for such changes.
const PollInterval = Freshness / 4

// Settle waits until a change made at the given time is in force on every node.
func Settle(ctx context.Context, changed time.Time) error {
	task.Sleep(ctx, time.Until(changed.Add(Freshness)))
	return ctx.Err()
}

// Invalidate returns once no node takes an earlier stamp of the holder for fresh.
func Invalidate(ctx context.Context, s Store, holder HolderID) error {
	if err := s.Ring(holder); err != nil {
		return err
	}
	return Settle(ctx, time.Now())
}

// Stamp goes with something cached, and says as of when it was true. It is taken
// before the read, so that a change during the read makes it stale. The zero
// stamp is never fresh.
type Stamp struct {
	Value string // changes when any holder in the shard is ended or invalidated
	Taken time.Time
}

// StampLifetime is the age at which a stamp is stale even if its value stands.
// It covers a node that died between a change and its ring.
const StampLifetime = 10 * time.Minute

// Expired reports that the stamp will not be fresh again.
func (s Stamp) Expired() bool { return time.Since(s.Taken) > StampLifetime }

// MaxCached is the size of a node's caches. Past it, the oldest entries are read again.
const MaxCached = 250_000

// Cache is a bounded map whose entries expire.
type Cache[K comparable, V interface{ Expired() bool }] struct{ entries *lru.Cache[K, V] }

// NewCache returns a cache of at most size entries.
func NewCache[K comparable, V interface{ Expired() bool }](size int) Cache[K, V] {
	entries, _ := lru.New[K, V](size) // fails only for a size of zero
	return Cache[K, V]{entries}
}

// Get returns the zero value for a key that is not cached.
func (c Cache[K, V]) Get(key K) V {
	value, _ := c.entries.Peek(key) // which keeps the entries in order of age
	return value
}

// Put adds an entry. It also drops the two oldest if they have expired, so that
// the cache shrinks after a crowd without a goroutine of its own.
func (c Cache[K, V]) Put(key K, value V) {
	c.entries.Add(key, value)
	for range 2 {
		if key, oldest, ok := c.entries.GetOldest(); ok && oldest.Expired() {
			c.entries.Remove(key)
		}
	}
}

// Remove drops an entry.
func (c Cache[K, V]) Remove(key K) { c.entries.Remove(key) }

// Len returns the number of entries.
func (c Cache[K, V]) Len() int { return c.entries.Len() }

package mcpoauth

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// The bell tells every node that cached tokens may have become wrong, at a cost
// that grows with neither requests nor people.
//
// It is one key that nodes poll, and 256 more, one for each shard of people,
// which they read only after the first has changed. To ring is to write new
// random values to the shard and then to the bell. A record.Stamp holds a
// shard's value, and is fresh for as long as the shard still has it.

// stampLifetime covers a node that died between a write and its ring.
const stampLifetime = 10 * time.Minute

type bell struct {
	latest  atomic.Pointer[reading]
	polling atomic.Bool
	reads   task.Shared[string]
	shards  [256]atomic.Pointer[shardReading]
}

type reading struct {
	value string
	begun time.Time
}

type shardReading struct {
	value string
	after string // the bell's value before this was read
}

// Stamp does not read the bell. An old reading can only make the stamp stale sooner.
func (s *store) Stamp(ctx context.Context, holder record.HolderID) (record.Stamp, error) {
	var bellValue string
	if latest := s.shared.bell.latest.Load(); latest != nil {
		bellValue = latest.value
	}
	value, err := s.shardAfter(ctx, holder.Shard(), bellValue)
	jitter := stampLifetime * time.Duration(holder[1]) / 1024 // so that a crowd's stamps do not expire together
	return record.Stamp{Value: value, Expires: time.Now().Add(stampLifetime - jitter)}, err
}

// Fresh waits for a reading of the bell only if the latest is too old. Before it
// comes to that, it starts the next reading in the background.
func (s *store) Fresh(ctx context.Context, holder record.HolderID, stamp record.Stamp, now time.Time) (bool, error) {
	latest := s.shared.bell.latest.Load()
	for latest == nil || now.Sub(latest.begun) >= record.Freshness {
		if err := s.poll(ctx); err != nil {
			return false, err
		}
		latest = s.shared.bell.latest.Load()
	}
	if now.Sub(latest.begun) >= record.PollInterval && s.shared.bell.polling.CompareAndSwap(false, true) {
		go func() {
			_ = s.poll(context.Background()) // a failure shows once the reading is too old
			time.Sleep(record.PollInterval / 4)
			s.shared.bell.polling.Store(false)
		}()
	}
	value, err := s.shardAfter(ctx, holder.Shard(), latest.value)
	return err == nil && value == stamp.Value && now.Before(stamp.Expires), err
}

// poll reads the bell, or joins a reading that is under way.
func (s *store) poll(ctx context.Context) error {
	_, err := s.shared.bell.reads.Run(ctx, bellKey, func() (string, error) {
		_, err := s.readBell(context.Background())
		return "", err
	})
	return err
}

// readBell keeps its reading unless a later one is there. It reports whether the bell existed.
func (s *store) readBell(ctx context.Context) (existed bool, err error) {
	begun := time.Now()
	value, existed, err := s.loadOrRing(ctx, bellKey)
	for err == nil {
		old := s.shared.bell.latest.Load()
		if old != nil && old.begun.After(begun) || s.shared.bell.latest.CompareAndSwap(old, &reading{value, begun}) {
			break
		}
	}
	return existed, err
}

// shardAfter returns a shard's value, read after the bell had the given one.
func (s *store) shardAfter(ctx context.Context, shard byte, bellValue string) (string, error) {
	if known := s.shared.bell.shards[shard].Load(); known != nil && known.after == bellValue {
		return known.value, nil
	}
	key := shardBellKey(shard)
	return s.shared.bell.reads.Run(ctx, key+bellValue, func() (string, error) {
		value, _, err := s.loadOrRing(context.Background(), key)
		if err == nil {
			s.shared.bell.shards[shard].Store(&shardReading{value, bellValue})
		}
		return value, err
	})
}

// loadOrRing creates a bell on first use. A new value is never wrong, even if
// the absence was false.
func (s *store) loadOrRing(ctx context.Context, key string) (value string, existed bool, err error) {
	stored, err := s.load(ctx, key)
	if err != nil || len(stored) > 0 {
		return string(stored), true, err
	}
	value = rand.Text()
	return value, false, s.put(ctx, key, []byte(value))
}

// errBellWasAbsent means that the absences just seen have to be read again.
var errBellWasAbsent = errors.New("a key that should exist was reported absent")

// confirmAbsences shows that the backend can tell absent from failed just now,
// by reading a key that is known to exist.
func (s *store) confirmAbsences(ctx context.Context) error {
	existed, err := s.readBell(ctx)
	if err == nil && !existed {
		return storageError(errBellWasAbsent)
	}
	return err
}

// ring makes every node check what it has cached for the holder's shard. That
// is in force everywhere once record.Freshness has passed.
func (s *store) ring(ctx context.Context, holder record.HolderID) error {
	if err := s.put(ctx, shardBellKey(holder.Shard()), []byte(rand.Text())); err != nil {
		return err
	}
	return s.put(ctx, bellKey, []byte(rand.Text()))
}

func (s *store) Invalidate(ctx context.Context, holder record.HolderID) error {
	if err := s.ring(context.WithoutCancel(ctx), holder); err != nil {
		return err
	}
	return record.Settle(ctx, time.Now())
}

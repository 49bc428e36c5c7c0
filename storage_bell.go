package mcpoauth

import (
	"context"
	"crypto/rand"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// The bell tells every node that what it has cached may have become wrong, at a
// cost that grows with neither requests nor people.
//
// It is one key that nodes poll, and 256 more, one for each shard of people,
// which they read only after the first has changed. To ring is to write new
// random values to the shard and then to the bell. A record.Stamp holds a
// shard's value, or else the bell's, and is fresh for as long as that stands.

type bell struct {
	latest  atomic.Pointer[bellReading]
	polling atomic.Bool
	reads   task.Shared[string]
	rings   task.Batch[any]

	shards     [record.Shards]atomic.Pointer[shardReading]
	shardReads task.Queues[struct{}] // maxShardReads at a time
}

// maxShardReads leaves room for the next poll, when a ring has every shard read again.
const maxShardReads = 32

type bellReading struct {
	value string
	begun time.Time
}

type shardReading struct {
	value string
	after string // the bell's value before this was read
}

// Stamp keeps the bell's own value only if the shard's is not to be had, as when
// storage is read-only and the shard has never been used.
func (s *store) Stamp(ctx context.Context, holder record.HolderID) (record.Stamp, error) {
	stamp, err := s.bellStamp(ctx)
	if err != nil {
		return stamp, err
	}
	if value, err := s.shardAfter(ctx, holder.Shard(), stamp.Value); err == nil {
		stamp.Value = value
	}
	return stamp, nil
}

// RoughStamp keeps the bell's own value where the shard's is not at hand.
func (s *store) RoughStamp(ctx context.Context, holder record.HolderID) (record.Stamp, error) {
	stamp, err := s.bellStamp(ctx)
	if value, known := s.shared.bell.shardAfter(holder.Shard(), stamp.Value); known {
		stamp.Value = value
	}
	return stamp, err
}

// bellStamp makes do with any reading of the bell. An old one can only make a stamp stale sooner.
func (s *store) bellStamp(ctx context.Context) (record.Stamp, error) {
	taken := time.Now()
	if s.shared.bell.latest.Load() == nil {
		if err := s.poll(ctx); err != nil {
			return record.Stamp{}, err
		}
	}
	return record.Stamp{Value: s.shared.bell.latest.Load().value, Taken: taken}, nil
}

func (s *store) Fresh(ctx context.Context, holder record.HolderID, stamp record.Stamp, now time.Time) (bool, error) {
	age := now.Sub(stamp.Taken)
	jitter := record.StampLifetime * time.Duration(holder[1]) / 1024 // so that a crowd's stamps do not expire together
	if age >= record.StampLifetime-jitter {
		return false, nil
	}
	if latest := s.shared.bell.latest.Load(); age < record.Freshness && !latest.serves(now) {
		if age > 0 {
			s.pollSoon()
		}
		return true, nil // what was read so lately is as good as a reading of the bell
	}
	latest, err := s.hear(ctx, now)
	if err != nil || latest.value == stamp.Value {
		return err == nil, err
	}
	value, err := s.shardAfter(ctx, holder.Shard(), latest.value)
	return err == nil && value == stamp.Value, err
}

// serves reports whether a request that arrived at now may rely on the reading, which may be nil.
func (r *bellReading) serves(now time.Time) bool {
	return r != nil && now.Sub(r.begun) < record.Freshness
}

// hear waits for a reading of the bell only if the latest is too old. Before it
// comes to that, it starts the next reading in the background.
func (s *store) hear(ctx context.Context, now time.Time) (*bellReading, error) {
	latest := s.shared.bell.latest.Load()
	for ; !latest.serves(now); latest = s.shared.bell.latest.Load() {
		if err := s.poll(ctx); err != nil {
			return nil, err
		}
	}
	if now.Sub(latest.begun) >= record.PollInterval {
		s.pollSoon()
	}
	return latest, nil
}

func (s *store) pollSoon() {
	if s.shared.bell.polling.CompareAndSwap(false, true) {
		go func() {
			_ = s.poll(context.Background()) // a failure shows once the reading is too old
			time.Sleep(record.PollInterval / 4)
			s.shared.bell.polling.Store(false)
		}()
	}
}

// poll reads the bell, or joins a reading that is under way.
func (s *store) poll(ctx context.Context) error {
	_, err := s.shared.bell.reads.Run(ctx, bellKey, func() (string, error) {
		begun := time.Now()
		value, err := s.loadOrRing(context.Background(), bellKey)
		if err == nil {
			s.shared.bell.latest.Store(&bellReading{value, begun})
		}
		return value, err
	})
	return err
}

func (b *bell) shardAfter(shard byte, bellValue string) (value string, known bool) {
	if reading := b.shards[shard].Load(); reading != nil && reading.after == bellValue {
		return reading.value, true
	}
	return "", false
}

// shardAfter returns a shard's value, read after the bell had the given one.
func (s *store) shardAfter(ctx context.Context, shard byte, bellValue string) (string, error) {
	b := &s.shared.bell
	if value, known := b.shardAfter(shard, bellValue); known {
		return value, nil
	}
	key := shardBellKey(shard)
	return b.reads.Run(ctx, key+bellValue, func() (string, error) {
		ctx, cancel := context.WithTimeoutCause(context.Background(), storageTimeout, errBehind)
		defer cancel()
		leave, err := b.shardReads.Enter(ctx, struct{}{})
		if err != nil {
			return "", err
		}
		defer leave()
		value, err := s.loadOrRing(context.Background(), key)
		if err == nil {
			b.shards[shard].Store(&shardReading{value, bellValue})
		}
		return value, err
	})
}

// loadOrRing creates a bell on first use. A new value is never wrong, even if
// the absence was false.
func (s *store) loadOrRing(ctx context.Context, key string) (string, error) {
	stored, err := s.load(ctx, key)
	if err != nil || len(stored) > 0 {
		return string(stored), err
	}
	return s.strike(key, putPauses)
}

// strike gives a bell a new value. Each attempt has its own, as a failed write
// that lands late must not bring back a value that stamps hold.
func (s *store) strike(key string, pauses []time.Duration) (value string, err error) {
	ctx := context.Background()
	err = retryAfter(ctx, pauses, func() error {
		value = rand.Text()
		return s.putOnce(ctx, key, []byte(value))
	})
	return value, err
}

// Ring makes one write to a key for all of this node's rings that wait for it.
func (s *store) Ring(holder record.HolderID) error {
	for _, key := range []string{shardBellKey(holder.Shard()), bellKey} {
		_, err := s.shared.bell.rings.Run(context.Background(), key, func(begin func()) (any, error) {
			begin()
			return s.strike(key, ringPauses)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

package mcpoauth

import (
	"errors"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestSteadyTrafficReadsOnlyTheBell(t *testing.T) {
	onCacheBench(t, 50, func(b *cacheBench) {
		const seconds = 10
		calls := b.storage.during(func() {
			for range seconds * 100 {
				time.Sleep(10 * time.Millisecond)
				b.everyoneCalls()
			}
		})
		if polls := calls[bellKey]; len(calls) != 1 || polls < seconds || polls > 4*seconds {
			b.Errorf("want 1 to 4 reads of the bell a second and nothing else, got %v", calls)
		}
		assert.Equal(b, "keys read without traffic", len(b.storage.during(func() { time.Sleep(time.Minute) })), 0)
	})
}

func TestRingRechecksOnlyItsShard(t *testing.T) {
	onCacheBench(t, 600, func(b *cacheBench) {
		rung := b.people[0].ID.Holder
		assert.NoError(b, newStore(b.storage).Invalidate(b.Context(), rung))
		calls, neighbours := b.storage.during(b.everyoneCalls), 0
		for _, c := range b.people {
			want := 0
			if c.ID.Holder[0] == rung[0] {
				want, neighbours = 1, neighbours+1
			}
			assert.Equal(b, "reads of the record of "+c.Caller.Actor, calls[position{id: c.ID}.recordKey()], want)
			assert.Equal(b, "reads of the shard of "+c.Caller.Actor, calls[shardBellKey(c.ID.Holder[0])], 1)
		}
		assert.Equal(b, "the shard has several people", neighbours > 1, true)
		assert.Equal(b, "keys read by the next requests", len(b.storage.during(b.everyoneCalls)), 0)
	})
}

func TestCacheIsNoFallbackForStorage(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		b.storage.set(&b.storage.down, true)
		time.Sleep(record.Freshness)
		_, err := b.people[0].Credential(b.Context())
		assert.Equal(b, "the error is the storage's", errors.Is(err, record.ErrStorage), true)
		b.storage.set(&b.storage.down, false)
		b.everyoneCalls()
	})
}

func TestCacheNoticesAnEndThatNeverRang(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		c := b.people[0]
		assert.NoError(b, b.store.put(b.Context(), position{id: c.ID}.genEndKey(), tombstone))
		time.Sleep(stampLifetime)
		assert.Equal(b, "the token", authorization(b, c), "")
		assert.Equal(b, "cache entries", b.sessions.Memory.Cached(), 0)
	})
}

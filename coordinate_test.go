package mcpoauth

import (
	"context"
	"errors"
	"math/bits"
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func touch(*record.Record) error { return nil }

func TestOwnerHoldsUpOnlyItsOwnGeneration(t *testing.T) {
	onCacheBench(t, 2, func(b *cacheBench) {
		stuck, begun := b.people[0].ID, time.Now()
		o, r, err := b.store.Own(b.Context(), stuck, touch)
		assert.NoError(b, err)
		assert.NoError(b, record.Change(b.Context(), b.store, b.people[1].ID, touch))
		assert.Equal(b, "another session's wait", time.Since(begun), 0)

		err = record.Change(b.Context(), b.store, stuck, touch)
		assert.Equal(b, "its own session is busy", errors.Is(err, record.ErrBusy), true)
		assert.Equal(b, "its own session's wait", time.Since(begun), record.MaxWait)

		assert.Must(b.store.End(b.Context(), stuck))
		assert.NoError(b, record.Change(b.Context(), b.store, stuck, touch))
		assert.Equal(b, "the wait has not grown", time.Since(begun), record.MaxWait)
		assert.Equal(b, "the old owner is rejected", errors.Is(o.Release(r), record.ErrEnded), true)
		assert.Equal(b, "queues left", b.store.shared.queues.Len(), 0)
	})
}

func TestUnsavedResultDoesNotWaitForTheLock(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		id, begun := b.people[0].ID, time.Now()
		o, _, err := b.store.Own(b.Context(), id, touch)
		assert.NoError(b, err)
		b.storage.set(&b.storage.down, true)
		b.storage.set(&b.storage.jammed, true)
		time.AfterFunc(time.Second, func() { b.storage.set(&b.storage.down, false) })
		assert.NoError(b, o.Commit(session.Part.Edit(func(ses *session.Session) error { ses.TokenID = "rotated"; return nil })))
		assert.Equal(b, "it is ahead of any takeover", time.Since(begun) < takeoverDelay, true)
		assert.Equal(b, "the saved token", assert.Must(b.people[0].Read(b.Context())).TokenID, "rotated")
	})
}

func TestFirstAbsentFindsTheEndOfAnyRun(t *testing.T) {
	onCacheBench(t, 0, func(b *cacheBench) {
		random := rand.New(rand.NewPCG(1, 2))
		key := func(n uint64) string { return strconv.FormatUint(n, 10) }
		for length := range uint64(1500) {
			from, loads := random.Uint64N(length+1), 0
			for _, n := range b.storage.during(func() {
				assert.Equal(b, "the first absent", assert.Must(b.store.firstAbsent(b.Context(), from, key)), length)
			}) {
				loads += n
			}
			if limit := 2*bits.Len64(length-from) + 1; loads > limit {
				b.Fatalf("from %d to %d took %d loads, more than %d", from, length, loads, limit)
			}
			b.storage.values[key(length)] = tombstone()
		}
	})
}

func TestATakeoverWaitsOutACallThatTheOwnerMayBeStuckIn(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(time.Minute) // for file storage's lock renewal
		s := newStore(&certmagic.FileStorage{Path: dir})
		at := position{id: record.ID{Holder: record.Nobody}}
		assert.NoError(t, s.put(t.Context(), at.leaseKey(), []byte(time.Now().Format(time.RFC3339Nano))))
		begun := time.Now()
		assert.NoError(t, record.Change(t.Context(), s, at.id, touch))
		assert.Equal(t, "the wait", time.Since(begun).Round(time.Second), takeoverDelay+storageTimeout)
	})
}

// hungStorage never answers a listing.
type hungStorage struct {
	certmagic.Storage
	over chan struct{}
}

func (s hungStorage) List(context.Context, string, bool) ([]string, error) {
	<-s.over
	return nil, nil
}

func TestAHungListingFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		storage := hungStorage{newCountingStorage(), make(chan struct{})}
		defer close(storage.over)
		_, err := newStore(storage).Index(t.Context())
		assert.Equal(t, "the error is the storage's", errors.Is(err, record.ErrStorage), true)
	})
}

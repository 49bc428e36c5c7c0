package mcpoauth

import (
	"context"
	"errors"
	"io/fs"
	"math/bits"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// countingStorage is a storage in memory whose lock does nothing.
type countingStorage struct {
	certmagic.Storage
	mu     sync.Mutex
	values map[string][]byte
	calls  map[string]int // by key
	down   bool
	jammed bool // no lock is granted
}

func (s *countingStorage) call(key string, do func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls[key]++; s.down {
		return errors.New("down")
	}
	return do()
}

func (s *countingStorage) Load(_ context.Context, key string) (value []byte, err error) {
	err = s.call(key, func() error {
		if value = s.values[key]; value == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	return value, err
}

func (s *countingStorage) Store(_ context.Context, key string, value []byte) error {
	return s.call(key, func() error { s.values[key] = value; return nil })
}

func (s *countingStorage) Delete(_ context.Context, key string) error {
	return s.call(key, func() error { delete(s.values, key); return nil })
}

func (s *countingStorage) Lock(_ context.Context, name string) error {
	return s.call(name, func() error {
		if s.jammed {
			return errors.New("held")
		}
		return nil
	})
}

func (*countingStorage) Unlock(context.Context, string) error { return nil }

func (s *countingStorage) set(fault *bool, on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	*fault = on
}

// during returns the calls that f causes.
func (s *countingStorage) during(f func()) map[string]int {
	synctest.Wait()
	clear(s.calls)
	f()
	synctest.Wait()
	return s.calls
}

// cacheBench is a gateway with people who are connected and cached.
type cacheBench struct {
	*testing.T
	storage *countingStorage
	store   *store
	people  []connection
}

func onCacheBench(t *testing.T, people int, test func(*cacheBench)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := &cacheBench{T: t, storage: &countingStorage{values: map[string][]byte{}, calls: map[string]int{}}}
		b.store = newNode(simBase).attach(b.storage, simKeys)
		h, server := &Handler{store: b.store}, &Server{Name: "demo", secretMark: "none"}
		for i := range people {
			c := h.connection(identity{Actor: strconv.Itoa(i)}, target{server: server})
			must(b.store.change(t.Context(), c.id, c.editing(func(ses *session) error {
				ses.Grant = &grant{Grant: oauth.Grant{Reply: oauth.Document{"access_token": []byte(strconv.Itoa(i))}}}
				return nil
			})))
			b.people = append(b.people, c)
		}
		b.everyoneCalls()
		b.everyoneCalls()
		test(b)
		time.Sleep(time.Minute) // for the last poll
	})
}

func (b *cacheBench) everyoneCalls() {
	for _, c := range b.people {
		equal(b, "the token", must(c.token(b.Context())).header[0], "Bearer "+c.who.Actor)
	}
}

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
		equal(b, "keys read without traffic", len(b.storage.during(func() { time.Sleep(time.Minute) })), 0)
	})
}

func TestRingRechecksOnlyItsShard(t *testing.T) {
	onCacheBench(t, 600, func(b *cacheBench) {
		rung := b.people[0].id.owner
		noError(b, newNode(simBase).attach(b.storage, simKeys).ringAndWait(b.Context(), rung))
		calls, neighbours := b.storage.during(b.everyoneCalls), 0
		for _, c := range b.people {
			want := 0
			if c.id.owner[0] == rung[0] {
				want, neighbours = 1, neighbours+1
			}
			equal(b, "reads of the record of "+c.who.Actor, calls[position{id: c.id}.recordKey()], want)
			equal(b, "reads of the shard of "+c.who.Actor, calls[shardBellKey(c.id.owner[0])], 1)
		}
		equal(b, "the shard has several people", neighbours > 1, true)
		equal(b, "keys read by the next requests", len(b.storage.during(b.everyoneCalls)), 0)
	})
}

func TestCacheIsNoFallbackForStorage(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		b.storage.set(&b.storage.down, true)
		time.Sleep(freshness)
		_, err := b.people[0].token(b.Context())
		equal(b, "the error is the storage's", errors.Is(err, errStorage), true)
		b.storage.set(&b.storage.down, false)
		b.everyoneCalls()
	})
}

func TestCacheNoticesAnEndThatNeverRang(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		c := b.people[0]
		noError(b, b.store.put(b.Context(), position{id: c.id}.genEndKey(), tombstone))
		time.Sleep(recheckAfter)
		equal(b, "headers", len(must(c.token(b.Context())).header), 0)
		equal(b, "cache entries", b.store.credentials.Len(), 0)
	})
}

func TestCacheIsBoundedAndDropsWhatHasLapsed(t *testing.T) {
	onCacheBench(t, 40, func(b *cacheBench) {
		b.store.credentials = must(lru.New[recordID, *credential](30))
		b.everyoneCalls()
		equal(b, "entries at the bound", b.store.credentials.Len(), 30)

		time.Sleep(recheckAfter + time.Second)
		for range 15 { // each entry that is made clears two
			must(b.people[0].load(b.Context()))
		}
		equal(b, "entries once one person is left", b.store.credentials.Len(), 1)
	})
}

func TestOwnerHoldsUpOnlyItsOwnGeneration(t *testing.T) {
	onCacheBench(t, 2, func(b *cacheBench) {
		touch, stuck, begun := func(*record) error { return nil }, b.people[0].id, time.Now()
		o, _, err := b.store.own(b.Context(), stuck, touch)
		noError(b, err)
		must(b.store.change(b.Context(), b.people[1].id, touch))
		equal(b, "another session's wait", time.Since(begun), 0)

		_, err = b.store.change(b.Context(), stuck, touch)
		equal(b, "its own session is busy", errors.Is(err, errBusy), true)
		equal(b, "its own session's wait", time.Since(begun), maxWait)

		must(b.store.end(b.Context(), stuck))
		must(b.store.change(b.Context(), stuck, touch))
		equal(b, "the wait has not grown", time.Since(begun), maxWait)
		equal(b, "the old owner is rejected", errors.Is(o.release(), errEnded), true)
		equal(b, "queues left", len(b.store.queues.lines), 0)
	})
}

func TestUnsavedResultDoesNotWaitForTheLock(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		id, begun := b.people[0].id, time.Now()
		o, _, err := b.store.own(b.Context(), id, func(*record) error { return nil })
		noError(b, err)
		b.storage.set(&b.storage.down, true)
		b.storage.set(&b.storage.jammed, true)
		time.AfterFunc(time.Second, func() { b.storage.set(&b.storage.down, false) })
		noError(b, o.commit(func(r *record) error { r.Session.TokenID = "rotated"; return nil }))
		equal(b, "it is ahead of any takeover", time.Since(begun) < takeoverDelay, true)
		equal(b, "the saved token", must(b.store.read(b.Context(), id)).Session.TokenID, "rotated")
	})
}

func TestFirstAbsentFindsTheEndOfAnyRun(t *testing.T) {
	onCacheBench(t, 0, func(b *cacheBench) {
		random := rand.New(rand.NewPCG(1, 2))
		key := func(n uint64) string { return strconv.FormatUint(n, 10) }
		for length := range uint64(1500) {
			from, loads := random.Uint64N(length+1), 0
			for _, n := range b.storage.during(func() {
				equal(b, "the first absent", must(b.store.firstAbsent(b.Context(), from, key)), length)
			}) {
				loads += n
			}
			if limit := 2*bits.Len64(length-from) + 1; loads > limit {
				b.Fatalf("from %d to %d took %d loads, more than %d", from, length, loads, limit)
			}
			b.storage.values[key(length)] = tombstone
		}
	})
}

func TestATakeoverWaitsOutACallThatTheOwnerMayBeStuckIn(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(time.Minute) // for file storage's lock renewal
		s := newNode("gateway").attach(&certmagic.FileStorage{Path: dir}, must(seal.Parse([]string{seal.NewKey()})))
		at := position{id: recordID{owner: gatewayOwner}}
		noError(t, s.put(t.Context(), at.leaseKey(), []byte(time.Now().Format(time.RFC3339Nano))))
		begun := time.Now()
		must(s.change(t.Context(), at.id, func(*record) error { return nil }))
		equal(t, "the wait", time.Since(begun).Round(time.Second), takeoverDelay+storageTimeout)
	})
}

package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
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

// The waiter's calls are slow to fail, or its reads work, so it outlasts the outage.
// It must still leave the owner the time to come back and save its token.
func TestAWaiterThatOutlastsAnOutageTakesNothingOver(t *testing.T) {
	for i := range 40 {
		outage, readsWork := time.Duration(21+i/2)*time.Second, i%2 == 0
		t.Run(fmt.Sprint(outage, ",", readsWork), func(t *testing.T) {
			onRemote(t, func(r *remote) {
				owner, waiter := r.start(0), r.start(0)
				owner.client.readsWork, waiter.client.readsWork = readsWork, readsWork
				owner.connect("first", "demo", owner)
				time.Sleep(time.Hour)
				r.set(func() { r.providerTakes = 5 * time.Second })
				time.AfterFunc(time.Second, func() {
					r.set(func() { owner.client.failsAfter, waiter.client.failsAfter = time.Minute, 9*time.Second })
					time.Sleep(outage)
					r.set(func() { owner.client.failsAfter, waiter.client.failsAfter = 0, 0 })
				})
				all(make([]string, 2), func(i int, _ string) {
					time.Sleep(time.Duration(i) * time.Second / 2)
					[]remoteNode{owner, waiter}[i].insist("first")
				})
			})
		})
	}
}

func TestASaveThatHasLandedTakesOverFromNobody(t *testing.T) {
	onRemote(t, func(r *remote) {
		n, other := r.inUse(0), r.start(0)
		id := record.ID{Holder: record.Nobody}
		o, _, err := n.h.store.Own(r.Context(), id, touch)
		assert.NoError(r, err)
		r.set(func() {
			r.fault = func(op, _ string) error { // the node is cut off as soon as it has written
				n.client.cutOff = n.client.cutOff || op == opStore
				return nil
			}
		})
		time.AfterFunc(time.Second, func() {
			r.set(func() { r.fault = nil })
			next, _, _ := other.h.store.Own(r.Context(), id, touch)
			next.(*owner).lease.abandon() // as if it were cut off too, with a token
			time.Sleep(leaseTime + time.Second)
			r.set(func() { n.client.cutOff = false })
		})
		assert.NoError(r, o.Commit(touch))
		assert.Equal(r, "takeovers", assert.Must(n.h.store.Read(r.Context(), id)).Term, 0)
	})
}

func TestACrowdOfDeadLeasesIsTakenOver(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.start(0)
		people := n.connectMany("p", crowdOf(400))
		for _, person := range people {
			n.leaveLease(person, time.Now())
		}
		time.Sleep(time.Hour)
		r.set(func() { r.delay = roundTrip })
		r.atMost("the last", timed(func() { all(people, func(_ int, person string) { n.insist(person) }) }), 3*time.Minute)
	})
}

// leaveLease does what a node would that died while it owned the person's session.
func (n remoteNode) leaveLease(person string, until time.Time) {
	at := assert.Must(n.h.store.read(n.r.Context(), position{id: n.connection(person).ID})).at
	n.r.set(func() { n.r.values[at.leaseKey()] = leaseUntil(until) })
}

func TestALeaseFromTheFutureLastsOneLease(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		time.Sleep(time.Hour)
		n.leaveLease("first", time.Now().Add(2*time.Hour))
		assert.Equal(r, "the wait", n.insist("first").Round(time.Second), leaseTime+takeoverDelay)
		assert.Equal(r, "warnings", r.log.FilterMessageSnippet("clocks").Len(), 1)
	})
}

// limitWrites has storage take one write a second to a key, as GCS does.
// A call that this lets through meets the given fault.
func (r *remote) limitWrites(fault func(op, key string) error) {
	written := map[string]time.Time{}
	r.set(func() {
		r.delay, r.fault = roundTrip/2, func(op, key string) error {
			if op == opStore && time.Since(written[key]) < time.Second {
				return errSimFault
			} else if op == opStore {
				written[key] = time.Now()
			}
			return fault(op, key)
		}
	})
}

// waitOnMany has the person call on so many new nodes, each from a moment of its own within ten seconds.
func (r *remote) waitOnMany(person string, nodes int, seed uint64) {
	all(make([]string, nodes), func(i int, _ string) {
		time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, uint64(i))).Int64N(int64(10 * time.Second))))
		r.start(0).insist(person)
	})
}

func TestQuietNodesTakeOverWhereWritesAreLimited(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			onRemote(t, func(r *remote) {
				n := r.inUse(0)
				time.Sleep(time.Hour)
				n.leaveLease("first", time.Now().Add(leaseTime))
				r.limitWrites(func(string, string) error { return nil })
				r.atMost("the last", timed(func() { r.waitOnMany("first", 10, seed) }), leaseTime+10*time.Second)
			})
		})
	}
}

// The owner's save fails, and so does its takeover from itself, which leaves a lease.
// When that ends, it must get in ahead of the waiter, even if it cannot write a witness.
func TestAnUnsavedTokenWaitsForNoOtherWrite(t *testing.T) {
	onRemote(t, func(r *remote) {
		n, waiter := r.inUse(0), r.start(0)
		time.Sleep(time.Hour)
		var saveFailed, wasCutOff bool
		r.limitWrites(func(op, key string) error {
			switch {
			case op != opStore:
			case strings.Contains(key, "/witnesses/"):
				return errSimFault
			case strings.HasSuffix(key, ".record") && !saveFailed:
				saveFailed = true
				return errSimFault
			case strings.HasSuffix(key, "t0.ended") && !wasCutOff:
				wasCutOff, n.client.cutOff = true, true
				time.AfterFunc(2*time.Second, func() { r.set(func() { n.client.cutOff = false }) })
			}
			return nil
		})
		go func() { // the waiter has writes of its own to go by
			for i := 0; task.Sleep(r.callers, time.Second); i++ {
				_ = waiter.h.store.SetCount(r.callers, record.ID{}, fmt.Sprint(i), 1)
			}
		}()
		go n.call("first", "demo")
		time.Sleep(3 * time.Second)
		waiter.insist("first")
		r.set(func() { assert.Equal(r, "the owner was cut off", wasCutOff, true) })
	})
}

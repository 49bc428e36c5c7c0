package mcpoauth

import (
	"context"
	"crypto/rand"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

const (
	leaseTime     = 30 * time.Second
	renewInterval = 10 * time.Second
)

// contender is one caller's attempt to get the lease on a record.
type contender struct {
	store     *store
	begun     time.Time
	abandoned *position // where this caller's own lease was left behind

	lock         *storageLock
	waited       bool      // for a lease, as the metric has counted
	expired      position  // whose lease it has found expired
	expiredSince time.Time // when it first did
	littered     position  // where it may have left a claim and a lease
}

// try makes one move toward owning the record at at, and returns nil until it has a lease.
func (c *contender) try(ctx context.Context, at position) (*lease, error) {
	held, over, err := c.inspect(ctx, at)
	if err != nil {
		return nil, err
	}
	if held && !over {
		if !c.waited {
			c.waited = true
			telemetry.LeaseWaits.Inc()
		}
		c.unlock()
		return nil, nil
	}
	target := at
	if over {
		target = at.inTerm(at.term + 1)
	}
	if c.lock == nil || c.lock.at != target {
		c.unlock()
		c.lock = c.store.requestLock(target)
	}
	if !c.lock.acquired(ctx, 20*time.Millisecond) && !c.mayPassLock(over) {
		return nil, nil
	}

	if ctx.Err() != nil { // the caller has been told to try again, and must not find this lease in the way
		return nil, context.Cause(ctx)
	}
	ctx = context.WithoutCancel(ctx)
	won, err := c.split(ctx, target)
	if err == nil && over {
		// The next term is claimed before this one ends, so that no waiter gets
		// in ahead of an unsaved result.
		if err = c.store.put(ctx, at.termEndKey(), tombstone); err == nil {
			telemetry.Takeovers.Inc()
			c.store.clearLease(at)
		}
	}
	if err != nil || won == nil {
		c.littered = target
		c.unlock()
		return nil, err
	}
	won.lock, c.lock = c.lock, nil
	won.startRenewing()
	return won, nil
}

// mayPassLock reports whether to go on without Caddy's lock, which the splitter makes safe.
func (c *contender) mayPassLock(takeover bool) bool {
	switch {
	case !takeover: // a lock that is held for so long with no lease behind it is a dead node's
		return time.Since(c.lock.asked) >= leaseTime
	case c.abandoned != nil: // an unsaved result must get in before others spend the old token
		return true
	}
	// The caller has waited for the takeover already, so that time counts too.
	return time.Since(c.expiredSince) >= leaseTime
}

// inspect reports whether at is leased, and whether it is time to take it over.
func (c *contender) inspect(ctx context.Context, at position) (held, over bool, err error) {
	if c.abandoned != nil && at == *c.abandoned {
		return true, true, nil
	}
	value, err := c.store.load(ctx, at.leaseKey())
	if err != nil || value == nil {
		return false, false, err
	}
	until, _ := time.Parse(time.RFC3339Nano, string(value)) // a damaged lease has expired
	if time.Now().Before(until) {
		c.expired = position{}
		return true, false, nil
	}
	if c.expired != at {
		c.expired, c.expiredSince = at, time.Now()
	}
	// After an outage, the owner may hold a new token and be stuck in a call for
	// up to storageTimeout. It gets the time to come back and save that token: a
	// takeover waits until storage has worked for longer. A contender gives up at
	// its first failed call, so storage has worked ever since it began.
	storageSettled := time.Since(c.begun) >= storageTimeout+takeoverDelay
	return true, c.abandoned != nil || storageSettled && time.Since(c.expiredSince) >= takeoverDelay, nil
}

// split is Lamport's splitter: of all who run it for one position, at most one
// wins, whatever the lock does. A loser deletes nothing, since the claim or the
// lease that it would delete may be the winner's.
func (c *contender) split(ctx context.Context, at position) (*lease, error) {
	s, me := c.store, rand.Text()
	if err := s.put(ctx, at.claimKey(), []byte(me)); err != nil {
		return nil, err
	}
	if taken, err := s.load(ctx, at.leaseKey()); taken != nil || err != nil {
		return nil, err
	}
	if err := s.confirmAbsences(ctx); err != nil {
		return nil, err
	}
	l := &lease{store: s, at: at}
	if err := l.extend(); err != nil {
		return nil, err
	}
	if claim, err := s.load(ctx, at.claimKey()); string(claim) != me || err != nil {
		return nil, err
	}
	return l, nil
}

// sweep removes a lost attempt's traces, once the record has moved past them.
func (c *contender) sweep(now position) {
	if at := c.littered; at.id == now.id && at.before(now) {
		c.store.clearLease(at)
		c.littered = position{}
	}
}

// clearLease deletes the lease and claim of a position that the record has left.
func (s *store) clearLease(at position) {
	_ = s.remove(context.Background(), at.leaseKey(), at.claimKey()) // if this fails, prune removes them
}

// wait pauses between tries, or until the lock is acquired.
func (c *contender) wait(ctx context.Context, pause time.Duration) bool {
	if c.lock != nil {
		c.lock.acquired(ctx, pause)
		return ctx.Err() == nil
	}
	return task.Sleep(ctx, pause)
}

func (c *contender) unlock() {
	if c.lock != nil {
		c.lock.release()
		c.lock = nil
	}
}

// lease is the ownership of one position, for as long as it is renewed.
type lease struct {
	store *store
	at    position
	lock  *storageLock
	until atomic.Int64 // Unix nanoseconds: the wall clock also counts a suspend

	stopRenewing func()
}

func (l *lease) valid() bool { return time.Now().UnixNano() < l.until.Load() }

// extend writes a later end. If the lease ran out during that write, it stays
// invalid, since another node may have begun to take over.
func (l *lease) extend() error {
	until := time.Now().Add(leaseTime)
	err := l.store.put(context.Background(), l.at.leaseKey(), []byte(until.UTC().Format(time.RFC3339Nano)))
	if err == nil && (l.until.Load() == 0 || l.valid()) {
		l.until.Store(until.UnixNano())
	}
	return err
}

func (l *lease) startRenewing() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	l.stopRenewing = func() {
		cancel()
		<-done
	}
	go func() {
		defer close(done)
		for pause := renewInterval; task.Sleep(ctx, pause) && l.valid(); {
			if pause = renewInterval; l.extend() != nil {
				pause = time.Second
			}
		}
	}()
}

// finish ends the lease on a position that the record has left.
func (l *lease) finish() {
	l.stopRenewing()
	l.store.clearLease(l.at)
	l.lock.release()
}

// abandon leaves the lease to expire, so that the next owner is in a new term.
func (l *lease) abandon() {
	l.stopRenewing()
	l.lock.release()
}

// storageLock is a request for Caddy's Lock. It waits in the background: some
// backends retry only once a second, and the record may move on before that.
type storageLock struct {
	at     position
	asked  time.Time
	held   chan struct{}
	done   chan struct{}
	unlock chan struct{}
	cancel context.CancelFunc
}

func (s *store) requestLock(at position) *storageLock {
	// Some backends renew a lock only while the context of Lock lives.
	ctx, cancel := context.WithCancel(context.Background())
	l := &storageLock{at, time.Now(), make(chan struct{}), make(chan struct{}), make(chan struct{}), cancel}
	go func() {
		defer close(l.done)
		defer cancel()
		storage := s.current().storage
		for storage.Lock(ctx, at.lockName()) != nil { // some fail from mere contention
			if !task.Sleep(ctx, 100*time.Millisecond) {
				return
			}
			storage = s.current().storage
		}
		close(l.held)
		<-l.unlock
		_ = storage.Unlock(context.Background(), at.lockName()) // the name is never asked for again
	}()
	return l
}

// acquired waits up to patience for the lock.
func (l *storageLock) acquired(ctx context.Context, patience time.Duration) bool {
	select {
	case <-l.held:
		return true
	case <-time.After(patience):
	case <-ctx.Done():
	}
	return false
}

// release unlocks, or withdraws the request.
func (l *storageLock) release() {
	close(l.unlock)
	select {
	case <-l.held:
		<-l.done
	default:
		l.cancel()
	}
}

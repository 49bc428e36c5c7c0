package mcpoauth

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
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

	lock      *storageLock
	tried     bool
	waited    bool      // for a lease, as the metric has counted
	seen      []byte    // the lease that it last found
	seenEnds  time.Time // when that ends
	expired   time.Time // when it first found that lease expired
	rival     position  // where it has found somebody's claim
	rivalSeen time.Time
	littered  position // where it may have left a claim and a lease
}

// try makes one move toward owning v, and returns nil until it has a lease. It
// also reports whether v is then known to be current still.
func (c *contender) try(ctx context.Context, v version) (won *lease, current bool, err error) {
	at := v.at
	held, over, err := c.inspect(ctx, at)
	if err != nil {
		return nil, false, err
	}
	if held && !over {
		if !c.waited {
			c.waited = true
			telemetry.LeaseWaits.Inc()
		}
		c.unlock()
		return nil, false, nil
	}
	target := at
	if over {
		target = at.inTerm(at.term + 1)
	}
	if rescue := over && c.abandoned != nil; !c.mayGoOn(ctx, target) && !rescue { // an unsaved result must get in before others spend the old token
		return nil, false, nil
	}
	if ctx.Err() != nil { // the caller has been told to try again, and must not find this lease in the way
		return nil, false, context.Cause(ctx)
	}

	if over {
		won, err = c.takeOver(at, target)
	} else {
		won, current, err = c.store.splitAndRecheck(v)
	}
	if err != nil || won == nil {
		c.littered = target
		c.unlock()
		return nil, false, err
	}
	won.lock, c.lock = c.lock, nil
	won.startRenewing()
	return won, current, nil
}

// mayGoOn reports whether it is this contender's turn to run the splitter. That is
// safe at any time, but if two run it at once, both may lose and leave a lease behind.
func (c *contender) mayGoOn(ctx context.Context, target position) bool {
	if c.lock == nil || c.lock.at != target {
		c.unlock()
		c.lock = c.store.requestLock(target, false)
	} else if c.lock.hopeless() && !c.lock.spare { // all who are stuck on it queue for the spare
		c.unlock()
		c.lock = c.store.requestLock(target, true)
	}
	roundTrip := time.Duration(c.store.shared.traffic.latency.Load())
	patience := min(100*time.Millisecond+4*roundTrip, time.Second) // some backends need several for a lock
	switch {
	case c.lock.spare && c.lock.hopeless():
	case !c.lock.acquired(ctx, patience):
		return false
	case !c.lock.spare && c.lock.took >= roundTrip/4: // a lock that was granted sooner has not asked storage
		return true
	}
	// No lock keeps all others out, so make way for one who has just claimed.
	claim, _ := c.store.load(ctx, target.claimKey()) // if storage is down, the splitter will say so
	if claim != nil && c.rival != target {
		c.rival, c.rivalSeen = target, time.Now()
	}
	return claim == nil || time.Since(c.rivalSeen) > patience
}

// inspect reports whether at is leased, and whether it is time to take it over.
func (c *contender) inspect(ctx context.Context, at position) (held, over bool, err error) {
	if c.abandoned != nil && at == *c.abandoned {
		return true, true, nil
	}
	if !c.tried && c.abandoned == nil { // there is seldom a lease, and the splitter would meet it
		c.tried = true
		return false, false, nil
	}
	value, err := c.store.load(ctx, at.leaseKey())
	if err != nil || value == nil {
		return false, false, err
	}
	if !bytes.Equal(value, c.seen) {
		c.seen, c.seenEnds, c.expired = value, c.endOf(value), time.Time{}
	}
	if time.Now().Before(c.seenEnds) {
		return true, false, nil
	}
	if c.expired.IsZero() {
		c.expired = time.Now()
	}
	// After an outage, the owner may hold a new token and be stuck in a call for
	// up to storageTimeout. It gets the time to come back and save that token: a
	// takeover waits until storage has worked for longer. A contender gives up when
	// a call keeps failing, so storage has worked ever since it began.
	storageSettled := time.Since(c.begun) >= storageTimeout+takeoverDelay
	return true, c.abandoned != nil || storageSettled && time.Since(c.expired) >= takeoverDelay, nil
}

// endOf returns when a lease that has just been read ends. None lasts longer
// than leaseTime from now, whatever its date. A damaged one has ended.
func (c *contender) endOf(value []byte) time.Time {
	end, latest := dateOf(value), time.Now().Add(leaseTime)
	if ahead := end.Sub(latest); ahead > record.MaxSkew && c.seen == nil {
		c.store.log.Warn("a lease ends too far in the future: the clocks of the nodes disagree", zap.Duration("skew", ahead.Round(time.Second)))
	}
	if end.After(latest) {
		return latest
	}
	return end
}

// takeOver claims the next term before it ends this one, so that no waiter gets
// in ahead of an unsaved result.
func (c *contender) takeOver(at, next position) (*lease, error) {
	nothing := func() error { return nil }
	won, _, err := c.store.split(next, nothing, nothing)
	if err != nil {
		return nil, err
	}
	// A loser ends the term too, in case nobody has won.
	if err := c.store.put(context.Background(), at.termEndKey(), tombstone()); err != nil {
		return nil, err
	}
	telemetry.Takeovers.Inc()
	c.store.clearLease(at)
	return won, nil
}

// splitAndRecheck sees whether v is still current while it gets the lease. Once
// the splitter has found no lease, any earlier owner has written what it will.
// The order of these reads does not matter, since they only look for a change.
func (s *store) splitAndRecheck(v version) (won *lease, current bool, err error) {
	var changed atomic.Bool
	ctx := context.Background()
	sameRecord := func() error {
		found, err := s.inherit(ctx, v.sealed.at)
		changed.CompareAndSwap(false, err != nil || !found.same(v.sealed))
		return nil
	}
	sameTerm := func() error {
		now, err := s.locate(ctx, v.sealed.at)
		changed.CompareAndSwap(false, err != nil || now != v.sealed.at)
		return nil
	}
	won, witnessed, err := s.split(v.at, func() error { return task.Together(sameRecord, sameTerm) }, func() error {
		if v.sealed.own() {
			return nil
		}
		return sameRecord() // as in confirm, an absence has to be seen twice
	})
	return won, witnessed && !changed.Load(), err
}

// split is Lamport's splitter: of all who run it for one position, at most one
// wins, whatever the lock does. A loser deletes nothing, since the claim or the
// lease that it would delete may be the winner's.
//
// It runs a function beside each of its last two steps. witnessed reports that
// the claim was read straight after the first of them.
func (s *store) split(at position, withLease, withClaim func() error) (won *lease, witnessed bool, err error) {
	ctx := context.Background()
	var me, claim []byte
	err = retry(ctx, func() error {
		me = []byte(rand.Text()) // anew, as a failed claim may land after somebody else's
		return s.putOnce(ctx, at.claimKey(), me)
	})
	if err != nil {
		return nil, false, err
	}
	if taken, err := s.load(ctx, at.leaseKey()); taken != nil || err != nil {
		return nil, false, err
	}
	l := &lease{store: s, at: at}
	if err := task.Together(l.begin, withLease); err != nil || l.until.Load() == 0 {
		return nil, false, err
	}
	attempts := 0
	err = task.Together(withClaim, func() error {
		return retry(ctx, func() (err error) {
			attempts++
			if claim, err = s.loadOnce(ctx, at.claimKey()); err == nil && claim == nil {
				return errHidden
			}
			return err
		})
	})
	if errors.Is(err, errHidden) { // then it is gone because the record has moved on
		return nil, false, nil
	}
	if err != nil || !bytes.Equal(claim, me) {
		return nil, false, err
	}
	return l, attempts == 1, nil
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
	if c.lock != nil && !c.lock.isHeld() {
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

var errLeased = errors.New("somebody else has the lease")

// begin writes the lease, which was absent a moment ago. If the write fails, that
// absence may have been a failure too, so it looks again before the next attempt.
// It leaves until at zero if it then finds somebody else's lease.
func (l *lease) begin() error {
	ctx, until := context.Background(), time.Now().Add(leaseTime)
	mine, failed := leaseUntil(until), false
	err := retry(ctx, func() error {
		if failed {
			if found, err := l.store.loadOnce(ctx, l.at.leaseKey()); err != nil {
				return err
			} else if found != nil && !bytes.Equal(found, mine) {
				return errLeased
			}
		}
		failed = true
		return l.store.putOnce(ctx, l.at.leaseKey(), mine)
	})
	if err == nil {
		l.until.Store(until.UnixNano())
	} else if errors.Is(err, errLeased) {
		return nil
	}
	return err
}

// extend writes a later end. If the lease ran out during that write, it stays
// invalid, since another node may have begun to take over.
func (l *lease) extend() error {
	until := time.Now().Add(leaseTime)
	err := l.store.putOnce(context.Background(), l.at.leaseKey(), leaseUntil(until))
	if err == nil && l.valid() {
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

// finish ends the lease on a position that the record has left, in the
// background. Nothing depends on that, so wait gives it only a moment.
func (l *lease) finish() (wait func()) {
	done, calls := make(chan struct{}), &l.store.current().calls
	calls.Begin()
	go func() {
		defer close(done)
		defer calls.End()
		l.abandon()
		l.store.clearLease(l.at)
		l.lock.awaitUnlock()
	}()
	return func() {
		select {
		case <-done:
		case <-time.After(250 * time.Millisecond):
		}
	}
}

// abandon leaves the lease to expire, so that the next owner is in a new term.
func (l *lease) abandon() {
	l.stopRenewing()
	l.lock.release()
}

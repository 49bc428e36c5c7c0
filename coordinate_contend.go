package mcpoauth

import (
	"bytes"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// contender is one caller's attempt to get the lease on a record.
type contender struct {
	store      *store
	abandoned  *position // where this caller's own lease was left behind
	holdsToken bool      // that it could not save, so it waits for nobody whose lease has run out

	lock      *storageLock
	tried     bool
	turnBegan time.Time // when it was let in for its latest try
	littered  position  // where it may have left a claim and a lease

	rival     position // where it has found somebody's claim
	rivalSeen time.Time

	// While it waits for a lease:
	waited   bool      // as the metric has counted
	seen     []byte    // the lease that it last found
	seenEnds time.Time // when that ends
	expired  time.Time // when it first found that lease expired
	working  time.Time // since when its own tries have gone well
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
		won, current, err = c.store.split(at, &v.sealed)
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
	several := min(4*roundTrip, time.Second) // some backends need that for a lock, and all for the splitter
	if noLock := c.lock.spare && c.lock.hopeless(); !noLock && !c.lock.acquired(ctx, several+25*time.Millisecond) {
		return false
	}
	return c.lock.excludes(roundTrip) || !c.hasRival(ctx, target, several+100*time.Millisecond)
}

// hasRival reports that somebody has claimed the target, and may still be in the splitter.
func (c *contender) hasRival(ctx context.Context, target position, patience time.Duration) bool {
	claim, _ := c.store.load(ctx, target.claimKey()) // if storage is down, the splitter will say so
	if claim != nil && c.rival != target {
		c.rival, c.rivalSeen = target, time.Now()
	}
	return claim != nil && time.Since(c.rivalSeen) <= patience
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
	if c.working.IsZero() || time.Since(c.turnBegan) > maxGap {
		c.working = time.Now()
	}
	if !bytes.Equal(value, c.seen) {
		c.seen, c.seenEnds, c.expired = value, c.endOf(value), time.Time{}
	}
	if c.holdsToken {
		return true, !time.Now().Before(c.seenEnds), nil
	}
	if time.Until(c.seenEnds) > storageTimeout { // a living owner's never gets this short
		return true, false, nil
	}
	// After an outage, the owner may hold a new token and be stuck in a call for
	// up to storageTimeout. It gets the time to come back and save that token: a
	// takeover waits until storage has answered reads and taken writes for longer.
	writable, err := c.store.writableFor(ctx)
	if err != nil || time.Now().Before(c.seenEnds) {
		return true, false, err
	}
	if c.expired.IsZero() {
		c.expired = time.Now()
	}
	storageSettled := min(writable, time.Since(c.working)) >= storageTimeout+takeoverDelay
	return true, storageSettled && time.Since(c.expired) >= takeoverDelay, nil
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
	won, _, err := c.store.split(next, nil)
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

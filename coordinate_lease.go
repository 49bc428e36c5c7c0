package mcpoauth

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

const (
	leaseTime     = 30 * time.Second
	renewInterval = 10 * time.Second
)

// split is Lamport's splitter: of all who run it for one position, at most one
// wins, whatever the lock does. A loser deletes nothing, since the claim or the
// lease that it would delete may be the winner's.
//
// Given the record as it was read, it also reports whether that is still current.
// Any earlier owner has written what it will once the lease is seen to be absent,
// so those reads go beside the last two steps and take no time of their own.
func (s *store) split(at position, read *sealedRecord) (won *lease, current bool, err error) {
	ctx := context.Background()
	var me []byte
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
	var sameRecord, sameTerm bool
	err = task.Together(
		l.begin,
		func() error { sameRecord = read != nil && s.sameRecord(*read); return nil },
		func() error { sameTerm = read != nil && s.sameTerm(*read); return nil },
	)
	if err != nil || l.until.Load() == 0 {
		return nil, false, err
	}

	var claim []byte
	var atOnce bool
	err = task.Together(
		func() (err error) { claim, atOnce, err = s.readClaim(at); return err },
		func() error { sameRecord = sameRecord && (read.own() || s.sameRecord(*read)); return nil }, // an absence is seen twice
	)
	if err != nil || !bytes.Equal(claim, me) {
		return nil, false, err
	}
	return l, sameRecord && sameTerm && atOnce, nil // a claim that was read at once is their witness
}

func (s *store) sameRecord(read sealedRecord) bool {
	found, err := s.inherit(context.Background(), read.at)
	return err == nil && found.same(read)
}

func (s *store) sameTerm(read sealedRecord) bool {
	now, err := s.locate(context.Background(), read.at)
	return err == nil && now == read.at
}

// readClaim loads a claim that has just been stored. If it stays absent, the record has moved on.
func (s *store) readClaim(at position) (claim []byte, atOnce bool, err error) {
	ctx, attempts := context.Background(), 0
	err = retry(ctx, func() (err error) {
		attempts++
		claim, err = s.loadPresent(ctx, at.claimKey())
		return err
	})
	if errors.Is(err, errHidden) {
		err = nil
	}
	return claim, attempts == 1, err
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

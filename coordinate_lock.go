package mcpoauth

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

const (
	// A lock that is held for this long with no lease behind it is a dead node's.
	lockPatience = 3 * time.Second

	// Some backends fail a Lock from mere contention, but not for this long.
	lockFailurePatience = time.Second
)

// storageLock is a request for Caddy's Lock. It waits in the background: some
// backends retry only every few seconds, and the record may move on before that.
type storageLock struct {
	at    position
	spare bool // it is for a second name, as the first is not to be had
	asked time.Time

	held     chan struct{}
	took     time.Duration // set before held is closed
	refused  atomic.Bool   // Lock has kept failing
	unwanted context.CancelFunc
	done     chan struct{}
}

func (s *store) requestLock(at position, spare bool) *storageLock {
	wanted, unwanted := context.WithCancel(context.Background())
	l := &storageLock{at: at, spare: spare, asked: time.Now(), held: make(chan struct{}), unwanted: unwanted, done: make(chan struct{})}
	name := at.lockName()
	if spare {
		name += "_spare"
	}
	go func() {
		defer close(l.done)

		// A request that is no longer wanted runs to its end, and then unlocks. If
		// it were cancelled, some backends would spin for ever or claim to hold the
		// lock. Others renew a lock for as long as this context lives.
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		for {
			storage := s.current().storage
			err := storage.Lock(ctx, name)
			if err == nil {
				l.took = time.Since(l.asked)
				close(l.held)
				<-wanted.Done()
				s.unlock(storage, name)
				return
			}
			if time.Since(l.asked) >= lockFailurePatience && wanted.Err() == nil {
				s.log.Warn("storage keeps refusing a lock", zap.Error(err))
				l.refused.Store(true)
				return
			}
			if !task.Sleep(wanted, 200*time.Millisecond) {
				return
			}
		}
	}()
	return l
}

// lockKeys is what a node knows of the keys behind its backend's locks.
type lockKeys struct {
	unlocks atomic.Uint64
	stay    atomic.Bool // after an unlock
}

// unlock also deletes the key that some backends keep under a lock's name, since
// no name is used again. It looks for one only now and then, to spare the others.
func (s *store) unlock(storage certmagic.Storage, name string) {
	ctx, keys, calls := context.Background(), &s.shared.lockKeys, &s.current().calls
	calls.Begin()
	defer calls.End()
	if storage.Unlock(ctx, name) != nil {
		return
	}
	if !keys.stay.Load() && keys.unlocks.Add(1)%256 == 1 {
		keys.stay.Store(storage.Exists(ctx, name))
	}
	if keys.stay.Load() {
		_ = storage.Delete(ctx, name) // a key that stays does no harm
	}
}

// hopeless reports that it is no use waiting for the lock any longer.
func (l *storageLock) hopeless() bool {
	return !l.isHeld() && (l.refused.Load() || time.Since(l.asked) >= lockPatience)
}

// excludes reports that the lock probably keeps all others out. One that was
// granted much sooner than storage answers a read has not asked storage.
func (l *storageLock) excludes(roundTrip time.Duration) bool {
	return !l.spare && l.isHeld() && l.took >= roundTrip/4
}

func (l *storageLock) isHeld() bool {
	select {
	case <-l.held:
		return true
	default:
		return false
	}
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

// release unlocks, or withdraws the request. It does not wait.
func (l *storageLock) release() { l.unwanted() }

// awaitUnlock follows release.
func (l *storageLock) awaitUnlock() {
	if l.isHeld() {
		<-l.done
	}
}

package plugins

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// lockHabits is how a plugin locks.
type lockHabits struct {
	absent bool // Lock and Unlock do nothing
	racy   bool // it looks and then writes, so two may both get the lock

	key      string // the format of the ordinary key under which a lock shows, if it does
	keepsKey bool   // Unlock leaves that key

	life    time.Duration // after which another may take the lock
	renewed bool          // its holder keeps it alive

	poll           time.Duration
	patience       time.Duration // after which a waiter gives up, if it ever does
	failsAtOnce    bool          // nobody waits
	pretends       bool          // a waiter that gives up or is cancelled reports success
	waitsOutErrors bool          // an error counts as a held lock
	spins          bool          // after any error, a cancel too, it tries again with no pause
}

const (
	lockValue = "a lock"

	// The double only counts a spin and then dozes. The original's never ends.
	spinPause = 50 * time.Millisecond
	spinLimit = time.Minute
)

var errLocked = errors.New("another holds the lock")

func (s *storage) lockFile(name string) string {
	return s.dir.control(filepath.Join("locks", url.PathEscape(name)))
}

// lockKey is only of use if the plugin has such keys.
func (s *storage) lockKey(name string) string {
	return fmt.Sprintf(cmp.Or(s.habits.lock.key, "%s"), name)
}

func (s *storage) Lock(ctx context.Context, name string) error {
	h := s.habits.lock
	if _, own := s.held.Load(name); h.absent || own && h.pretends {
		return nil
	}
	for begun := time.Now(); ; {
		err := s.reach(ctx, WritesFail, s.lockKey(name))
		if ctx.Err() != nil && h.pretends {
			return nil
		} else if err != nil && h.spins {
			err = s.spin(ctx)
		}
		if err == nil {
			err = s.take(name)
		}
		if waits := errors.Is(err, errLocked) && !h.failsAtOnce || err != nil && h.waitsOutErrors; !waits {
			return err
		}
		switch {
		case h.patience > 0 && time.Since(begun) > h.patience:
		case h.spins: // it sleeps through a cancel
			time.Sleep(h.poll)
			continue
		case task.Sleep(ctx, h.poll):
			continue
		}
		if h.pretends {
			return nil
		}
		return cmp.Or(ctx.Err(), err)
	}
}

// spin returns nil once the backend answers again, which it never does to a cancelled call.
func (s *storage) spin(ctx context.Context) (err error) {
	s.dir.add(Spins, 1)
	for range spinLimit / spinPause {
		time.Sleep(spinPause)
		if err = s.reach(ctx, WritesFail, ""); err == nil {
			break
		}
	}
	return err
}

func (s *storage) take(name string) error {
	h, file := s.habits.lock, s.lockFile(name)
	if at := written(file); time.Since(at) < h.life {
		return errLocked
	} else if !at.IsZero() {
		_ = os.Remove(file) // it has expired
	}
	flags := os.O_CREATE | os.O_EXCL
	if h.racy {
		flags = os.O_CREATE
	}
	must(os.MkdirAll(filepath.Dir(file), 0o700))
	created, err := os.OpenFile(file, flags, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return errLocked
	} else if err != nil {
		return err
	}
	holding, release := context.WithCancel(context.Background())
	s.held.Store(name, release)
	go func() {
		for h.renewed && task.Sleep(holding, h.life/3) && touch(file) == nil {
		}
	}()
	if h.key != "" {
		err = s.dir.write(s.dir.file(s.lockKey(name)), []byte(lockValue))
	}
	return cmp.Or(err, created.Close())
}

// Unlock frees anyone's lock, unless the plugin renews its locks and so knows which are its own.
func (s *storage) Unlock(ctx context.Context, name string) error {
	h := s.habits.lock
	release, own := s.held.LoadAndDelete(name)
	switch {
	case own:
		release.(context.CancelFunc)()
	case h.pretends:
		return errors.New("the lock is not held")
	case h.absent, h.renewed:
		return nil
	}
	if err := s.reach(ctx, WritesFail, s.lockKey(name)); err != nil {
		return err
	}
	if h.key != "" && !h.keepsKey {
		_ = os.Remove(s.dir.file(s.lockKey(name)))
	}
	return os.RemoveAll(s.lockFile(name))
}

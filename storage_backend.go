package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file has the reads and writes of single keys, their retries, and the limits on Caddy's storage.

const (
	storageTimeout = 10 * time.Second
	listTimeout    = time.Minute
)

// These are the waits between attempts. They get over a failure that does not
// last, and still let an outage show promptly. The longer ones also outlast a
// backend that takes one write a second to a key, which all nodes' rings share.
var (
	retryPauses = ringPauses[:3]
	putPauses   = ringPauses[:4]
	ringPauses  = []time.Duration{0, 50 * time.Millisecond, 250 * time.Millisecond, 800 * time.Millisecond, 1100 * time.Millisecond, 1300 * time.Millisecond}
)

func retry(ctx context.Context, attempt func() error) error {
	return retryAfter(ctx, retryPauses, attempt)
}

// retryAfter tries again if storage fails, but not if it has hung.
func retryAfter(ctx context.Context, pauses []time.Duration, attempt func() error) error {
	err := attempt()
	for _, pause := range pauses {
		if !errors.Is(err, record.ErrStorage) || errors.Is(err, errHung) || errors.Is(err, errGaveUp) || !task.Sleep(ctx, pause) {
			return err
		}
		err = attempt()
	}
	if errors.Is(err, record.ErrStorage) {
		return fmt.Errorf("%w (%w)", err, errGaveUp)
	}
	return err
}

var (
	errHung   = fmt.Errorf("a call took too long: %w", context.DeadlineExceeded)
	errGaveUp = errors.New("tried several times") // so that retries within retries do not multiply
)

// load returns nil for an absent key. Some backends report a failed read in
// that way too, so an absence needs a witness before it is acted on.
func (s *store) load(ctx context.Context, key string) (value []byte, err error) {
	err = retry(ctx, func() error {
		value, err = s.loadOnce(ctx, key)
		return err
	})
	return value, err
}

func (s *store) loadOnce(ctx context.Context, key string) (value []byte, err error) {
	begun := time.Now()
	err = s.call(func(storage certmagic.Storage) error {
		stored, err := storage.Load(ctx, key)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		value = append([]byte{}, stored...)
		return err
	})
	took := time.Since(begun)
	s.shared.traffic.gate.Observe(took)
	s.shared.traffic.latency.Store(int64(took))
	return value, err
}

var errHidden = storageError(errors.New("a key that exists was reported absent"))

// loadPresent is loadOnce for a key that should exist.
func (s *store) loadPresent(ctx context.Context, key string) ([]byte, error) {
	value, err := s.loadOnce(ctx, key)
	if err == nil && value == nil {
		return nil, errHidden
	}
	return value, err
}

// put is for a value that does no harm if a failed attempt lands much later.
func (s *store) put(ctx context.Context, key string, value []byte) error {
	return retryAfter(ctx, putPauses, func() error { return s.putOnce(ctx, key, value) })
}

func (s *store) putOnce(ctx context.Context, key string, value []byte) error {
	err := s.call(func(storage certmagic.Storage) error { return storage.Store(ctx, key, value) })
	if err == nil {
		s.shared.traffic.writes.note()
	}
	return err
}

// remove is for keys that nothing will use again.
func (s *store) remove(ctx context.Context, keys ...string) error {
	return task.Each(len(keys), func(i int) error {
		return retry(ctx, func() error {
			return s.call(func(storage certmagic.Storage) error {
				if err := storage.Delete(ctx, keys[i]); !errors.Is(err, fs.ErrNotExist) {
					return err
				}
				return nil
			})
		})
	})
}

// call runs do on the current config's storage, which stays open until do returns.
func (s *store) call(do func(certmagic.Storage) error) error {
	current := s.current()
	for current.calls.Begin(); current != s.current(); current.calls.Begin() { // it was retired just now
		current.calls.End()
		current = s.current()
	}
	defer current.calls.End()
	return storageError(do(current.storage))
}

func storageError(err error) error {
	if err != nil {
		return fmt.Errorf("%w: %w", record.ErrStorage, err)
	}
	return nil
}

// limitedStorage stops waiting for a call when its time is up or its context
// ends. Backends may do neither: file storage on a hung mount does not.
//
// It covers every method that the gateway uses. Lock has no time limit, as it
// runs in the background and holds nobody up.
type limitedStorage struct {
	certmagic.Storage
	running chan struct{} // a call that hangs holds a thread, so their number is bounded
	locking chan struct{} // and so is that of the locks being waited for
	listing chan struct{} // apart, so that listings which hang leave room for requests
}

func withTimeLimits(storage certmagic.Storage) certmagic.Storage {
	return limitedStorage{storage, make(chan struct{}, 1024), make(chan struct{}, 256), make(chan struct{}, 256)}
}

func limited[T any](ctx context.Context, s limitedStorage, limit time.Duration, call func(context.Context) (T, error)) (none T, err error) {
	if ctx.Err() != nil {
		return none, context.Cause(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errHung)
	defer cancel()
	select {
	case s.running <- struct{}{}:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	return task.Run(ctx, func() (T, error) {
		defer func() { <-s.running }()
		value, err := call(ctx)
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return value, err
	})
}

func (s limitedStorage) change(ctx context.Context, call func(context.Context) error) error {
	_, err := limited(ctx, s, storageTimeout, func(ctx context.Context) (any, error) { return nil, call(ctx) })
	return err
}

func (s limitedStorage) Load(ctx context.Context, key string) ([]byte, error) {
	return limited(ctx, s, storageTimeout, func(ctx context.Context) ([]byte, error) { return s.Storage.Load(ctx, key) })
}

// List never cancels the backend's call: the DynamoDB plugin would end the process.
func (s limitedStorage) List(ctx context.Context, dir string, recursive bool) ([]string, error) {
	s.running = s.listing
	return limited(ctx, s, listTimeout, func(ctx context.Context) ([]string, error) {
		return s.Storage.List(context.WithoutCancel(ctx), dir, recursive)
	})
}

func (s limitedStorage) Store(ctx context.Context, key string, value []byte) error {
	return s.change(ctx, func(ctx context.Context) error { return s.Storage.Store(ctx, key, value) })
}

func (s limitedStorage) Delete(ctx context.Context, key string) error {
	return s.change(ctx, func(ctx context.Context) error { return s.Storage.Delete(ctx, key) })
}

func (s limitedStorage) Exists(ctx context.Context, key string) bool {
	exists, _ := limited(ctx, s, storageTimeout, func(ctx context.Context) (bool, error) { return s.Storage.Exists(ctx, key), nil })
	return exists
}

func (s limitedStorage) Lock(ctx context.Context, name string) error {
	select {
	case s.locking <- struct{}{}:
		defer func() { <-s.locking }()
		return s.Storage.Lock(ctx, name)
	default:
		return errors.New("too many earlier calls of Lock have not returned")
	}
}

func (s limitedStorage) Unlock(ctx context.Context, name string) error {
	return s.change(ctx, func(ctx context.Context) error { return s.Storage.Unlock(ctx, name) })
}

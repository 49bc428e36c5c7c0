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

// This file has the reads and writes of single keys, and the time limits on Caddy's storage.

const (
	storageTimeout = 10 * time.Second
	listTimeout    = time.Minute
)

// load returns nil for an absent key. Some backends report a failed read in
// that way too, so confirmAbsences must follow before an absence is acted on.
func (s *store) load(ctx context.Context, key string) (value []byte, err error) {
	err = s.call(func(storage certmagic.Storage) error {
		stored, err := storage.Load(ctx, key)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		value = append([]byte{}, stored...)
		return err
	})
	return value, err
}

func (s *store) put(ctx context.Context, key string, value []byte) error {
	return s.call(func(storage certmagic.Storage) error { return storage.Store(ctx, key, value) })
}

func (s *store) remove(ctx context.Context, keys ...string) error {
	return s.call(func(storage certmagic.Storage) error {
		for _, key := range keys {
			if err := storage.Delete(ctx, key); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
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
// It covers every method that the gateway uses but Lock, which runs in the
// background and holds nobody up.
type limitedStorage struct {
	certmagic.Storage
	running chan struct{} // a call that hangs holds a thread, so their number is bounded
}

func withTimeLimits(storage certmagic.Storage) certmagic.Storage {
	return limitedStorage{storage, make(chan struct{}, 1024)}
}

func limited[T any](ctx context.Context, s limitedStorage, limit time.Duration, call func(context.Context) (T, error)) (none T, err error) {
	if ctx.Err() != nil {
		return none, context.Cause(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	select {
	case s.running <- struct{}{}:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	return task.Run(ctx, func() (T, error) {
		defer func() { <-s.running }()
		return call(ctx)
	})
}

func (s limitedStorage) change(ctx context.Context, call func(context.Context) error) error {
	_, err := limited(ctx, s, storageTimeout, func(ctx context.Context) (any, error) { return nil, call(ctx) })
	return err
}

func (s limitedStorage) Load(ctx context.Context, key string) ([]byte, error) {
	return limited(ctx, s, storageTimeout, func(ctx context.Context) ([]byte, error) { return s.Storage.Load(ctx, key) })
}

// listings bounds the calls of List on their own, so that those which hang leave room for requests.
var listings = make(chan struct{}, 256)

// List never cancels the backend's call: the DynamoDB plugin would end the process.
func (s limitedStorage) List(ctx context.Context, dir string, recursive bool) ([]string, error) {
	s.running = listings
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

func (s limitedStorage) Unlock(ctx context.Context, name string) error {
	return s.change(ctx, func(ctx context.Context) error { return s.Storage.Unlock(ctx, name) })
}

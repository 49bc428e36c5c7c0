// Package task runs work that must not stop halfway merely because its caller
// has stopped waiting.
package task

import (
	"context"
	"time"

	"golang.org/x/sync/singleflight"
)

// Run lets work run to its end, and waits for it only while ctx lives.
func Run[T any](ctx context.Context, work func() (T, error)) (T, error) {
	var value, none T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = work()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// Shared is Run for callers who want the same thing: while the work for a key
// is running, later callers wait for its result instead of starting their own.
type Shared[T any] struct{ running singleflight.Group }

// Run starts or joins the work for key, and waits for it while ctx lives.
func (s *Shared[T]) Run(ctx context.Context, key string, work func() (T, error)) (T, error) {
	var value T
	select {
	case result := <-s.running.DoChan(key, func() (any, error) { return work() }):
		value, _ = result.Val.(T)
		return value, result.Err
	case <-ctx.Done():
		return value, context.Cause(ctx)
	}
}

// Sleep reports whether ctx is still alive after d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

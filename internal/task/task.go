// Package task runs work side by side: once for many callers, in turns, or to
// its end although its caller has stopped waiting.
package task

import (
	"cmp"
	"context"
	"sync"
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
// It starts nothing for a caller who has already left.
func (s *Shared[T]) Run(ctx context.Context, key string, work func() (T, error)) (T, error) {
	var value T
	if ctx.Err() != nil {
		return value, context.Cause(ctx)
	}
	select {
	case result := <-s.running.DoChan(key, func() (any, error) { return work() }):
		value, _ = result.Val.(T)
		return value, result.Err
	case <-ctx.Done():
		return value, context.Cause(ctx)
	}
}

// Each runs work for 0 to n-1 at the same time. It waits for all, and returns the first one's error.
func Each(n int, work func(i int) error) error {
	var running sync.WaitGroup
	errs := make([]error, n)
	for i := 1; i < n; i++ {
		running.Go(func() { errs[i] = work(i) })
	}
	if n > 0 {
		errs[0] = work(0)
	}
	running.Wait()
	return cmp.Or(errs...)
}

// Together is Each for different pieces of work.
func Together(work ...func() error) error {
	return Each(len(work), func(i int) error { return work[i]() })
}

// Sleep reports whether ctx is still alive after d.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const poolSize = 20

var (
	errRequestLost = errors.New("the benchmark dropped this storage call")
	errReplyLost   = errors.New("the benchmark dropped this storage call's reply")
)

// remote is the way to storage. While it is nil, calls go straight through.
var remote atomic.Pointer[network]

// pool hands out the process's connections, first come, first served.
var pool = semaphore.NewWeighted(poolSize)

// network makes a storage slow and flaky.
type network struct {
	delay    time.Duration
	failures float64 // the share of calls

	mu   sync.Mutex
	dice *rand.Rand
}

// setNetwork reads a delay in nanoseconds, a share of failed calls and a seed.
func setNetwork(setting string) error {
	n := new(network)
	var seed uint64
	if _, err := fmt.Sscanf(setting, "%d,%g,%d", &n.delay, &n.failures, &seed); err != nil {
		return err
	}
	n.dice = rand.New(rand.NewPCG(seed, 0))
	remote.Store(n)
	return nil
}

// cross takes the time of one call, and decides whether it fails.
func (n *network) cross(ctx context.Context) error {
	if n == nil {
		return nil
	}
	if err := pool.Acquire(ctx, 1); err != nil {
		return err
	}
	defer pool.Release(1)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(n.delay):
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	switch roll := n.dice.Float64(); {
	case roll < n.failures/2:
		return errRequestLost
	case roll < n.failures:
		return errReplyLost
	}
	return nil
}

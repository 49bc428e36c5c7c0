package task

import (
	"context"
	"sync"
)

// Queues lets one caller at a time in for each key. Its zero value is ready,
// and a key takes memory only while it has callers.
type Queues[K comparable] struct {
	Width int // if set, how many it lets in instead of one

	mu     sync.Mutex
	queues map[K]*queue
}

type queue struct {
	turn    chan struct{}
	callers int
}

// Enter waits for the caller's turn, which lasts until it calls leave.
func (q *Queues[K]) Enter(ctx context.Context, key K) (leave func(), err error) {
	line := q.count(key, +1)
	select {
	case line.turn <- struct{}{}:
		return q.leaving(key, line), nil
	case <-ctx.Done():
		q.count(key, -1)
		return nil, context.Cause(ctx)
	}
}

// TryEnter is Enter without a wait. It returns nil if it is not the caller's turn.
func (q *Queues[K]) TryEnter(key K) (leave func()) {
	line := q.count(key, +1)
	select {
	case line.turn <- struct{}{}:
		return q.leaving(key, line)
	default:
		q.count(key, -1)
		return nil
	}
}

func (q *Queues[K]) leaving(key K, line *queue) func() {
	return func() {
		<-line.turn
		q.count(key, -1)
	}
}

// Len returns how many keys have callers.
func (q *Queues[K]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.queues)
}

func (q *Queues[K]) count(key K, delta int) *queue {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.queues == nil {
		q.queues = map[K]*queue{}
	}
	line := q.queues[key]
	if line == nil {
		line = &queue{turn: make(chan struct{}, max(q.Width, 1))}
		q.queues[key] = line
	}
	if line.callers += delta; line.callers == 0 {
		delete(q.queues, key)
	}
	return line
}

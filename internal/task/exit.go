package task

import (
	"sync/atomic"
	"time"
)

// Counter counts work under way. Unlike with a sync.WaitGroup, work may begin
// while somebody waits, and the wait has an end.
type Counter struct{ running atomic.Int64 }

// Begin counts a piece of work until End.
func (c *Counter) Begin() { c.running.Add(1) }

// End is the counterpart of Begin.
func (c *Counter) End() { c.running.Add(-1) }

// Busy reports whether any work is under way.
func (c *Counter) Busy() bool { return c.running.Load() > 0 }

// Wait returns when no work is under way, or at the deadline.
func (c *Counter) Wait(deadline time.Time) {
	for c.Busy() && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
}

// Group is the work for which the process delays its exit, because that work
// may hold the only copy of a token.
type Group struct {
	Counter

	// Exiting reports whether the process has begun to stop.
	Exiting func() bool

	deadline atomic.Pointer[time.Time]
}

// Drain waits for the group's work if the process is stopping. All calls share
// the deadline that the first one sets.
func (g *Group) Drain(patience time.Duration) {
	if g.Exiting() {
		g.deadline.CompareAndSwap(nil, new(time.Now().Add(patience)))
		g.Wait(*g.deadline.Load())
	}
}

// Draining reports that the exit now waits for nothing but the group, so that
// work begun now might not be finished.
func (g *Group) Draining() bool { return g.deadline.Load() != nil }

package task

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

const (
	minInside, firstInside, maxInside = 16, 32, 512

	// A call that takes longer than this has probably waited for a connection.
	slowCall = 200 * time.Millisecond

	// MaxWaiting is the length of a lane.
	MaxWaiting = 10_000
)

// ErrLaneFull refuses a caller who would be behind MaxWaiting others.
var ErrLaneFull = errors.New("too many requests are waiting for it")

// Gate lets in as much work as a backend can do without falling behind. It
// widens while the backend's calls are quick, and narrows when they are slow.
//
// The rest waits in lanes, which take turns. So a crowd delays only its own
// lane. The zero value is ready.
type Gate[L comparable] struct {
	mu     sync.Mutex
	inside int
	extra  float64          // the limit, less firstInside
	lanes  map[L]*list.List // of channels, each closed when its caller may enter
	turns  []L
}

// Enter waits until the caller may begin its work, which lasts until it calls Leave.
func (g *Gate[L]) Enter(ctx context.Context, lane L) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.turns) == 0 && g.hasRoom() {
		g.inside++
		return nil
	}
	waiting := g.lane(lane)
	if waiting.Len() >= MaxWaiting {
		return ErrLaneFull
	}
	admitted := make(chan struct{})
	place := waiting.PushBack(admitted)

	g.mu.Unlock()
	select {
	case <-admitted:
	case <-ctx.Done():
	}
	g.mu.Lock()

	select {
	case <-admitted:
		return nil
	default:
		waiting.Remove(place)
		return context.Cause(ctx)
	}
}

// Leave is the counterpart of Enter.
func (g *Gate[L]) Leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.inside--
	g.admit()
}

// Observe tells the gate how long a call to the backend took.
func (g *Gate[L]) Observe(took time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case took > slowCall:
		g.extra = max(g.extra-0.25, minInside-firstInside)
	case len(g.turns) > 0 || g.extra < 0:
		g.extra = min(g.extra+0.125, maxInside-firstInside)
		g.admit()
	default: // a width that is not in use has not been shown to be safe
		g.extra = max(g.extra-0.125, 0)
	}
}

func (g *Gate[L]) hasRoom() bool { return g.inside < firstInside+int(g.extra) }

func (g *Gate[L]) lane(lane L) *list.List {
	if g.lanes == nil {
		g.lanes = map[L]*list.List{}
	}
	if g.lanes[lane] == nil {
		g.lanes[lane], g.turns = list.New(), append(g.turns, lane)
	}
	return g.lanes[lane]
}

// admit fills the room that there is, with one caller from each lane in turn.
func (g *Gate[L]) admit() {
	for len(g.turns) > 0 && g.hasRoom() {
		lane := g.turns[0]
		waiting := g.lanes[lane]
		if first := waiting.Front(); first != nil {
			g.inside++
			close(waiting.Remove(first).(chan struct{}))
		}
		if g.turns = g.turns[1:]; waiting.Len() > 0 {
			g.turns = append(g.turns, lane)
		} else {
			delete(g.lanes, lane)
		}
	}
}

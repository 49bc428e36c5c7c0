package record

import (
	"context"
	"time"
)

// MaxSkew is how far the clocks of a cluster may differ.
const MaxSkew = 3 * time.Second

// Generation is how often a record has been ended, and when it last was.
type Generation struct {
	Number uint64
	Begun  time.Time // by the clock of the node that ended the one before; zero if not known
}

// Watch notices when a record is ended, on whichever node. One goroutine at a time may use it.
type Watch struct {
	id         ID
	stamp      Stamp
	generation uint64
	unread     bool // the generation is not known yet
}

// WatchFrom watches a record that was in the given generation when it was read under stamp.
func WatchFrom(id ID, generation uint64, stamp Stamp) Watch {
	return Watch{id: id, stamp: stamp, generation: generation}
}

// WatchSince watches a record from the time of the stamp on. It puts off reading
// the record until the first call of Ended, which most short requests never make.
func WatchSince(id ID, stamp Stamp) *Watch { return &Watch{id: id, stamp: stamp, unread: true} }

// Ended reports whether the record has been ended since the watch began.
func (w *Watch) Ended(ctx context.Context, s Store, now time.Time) (bool, error) {
	fresh, err := s.Fresh(ctx, w.id.Holder, w.stamp, now)
	if err != nil || fresh && !w.unread {
		return false, err
	}
	takeStamp := s.Stamp
	if !fresh { // the record may have been ended, so there is no time to lose
		takeStamp = s.RoughStamp
	}
	stamp, err := takeStamp(ctx, w.id.Holder)
	if err != nil {
		return false, err
	}
	current, err := s.Generation(ctx, w.id, w.generation)
	if err != nil {
		return false, err
	}
	if w.unread && w.beganIn(current, fresh) {
		w.generation = current.Number
	}
	if w.unread = false; current.Number != w.generation {
		return true, nil
	}
	w.stamp = stamp
	return false, nil
}

// beganIn reports whether the watch began in the current generation. The clocks
// tell, unless the generation began at about the same time or has no date. Then
// it takes a stamp that is still fresh, since every end makes that stale.
func (w *Watch) beganIn(current Generation, fresh bool) bool {
	if current.Begun.After(w.stamp.Taken) {
		return false
	}
	return fresh || !current.Begun.IsZero() && w.stamp.Taken.Sub(current.Begun) > MaxSkew
}

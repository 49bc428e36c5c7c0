package record

import (
	"context"
	"time"
)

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

// WatchNow watches a record from now on. It puts off reading the record until
// the first call of Ended, which most short requests never make.
func WatchNow(ctx context.Context, s Store, id ID) (*Watch, error) {
	stamp, err := s.Stamp(ctx, id.Holder)
	return &Watch{id: id, stamp: stamp, unread: true}, err
}

// Ended reports whether the record has been ended since the watch began.
func (w *Watch) Ended(ctx context.Context, s Store, now time.Time) (ended bool, err error) {
	if w.unread {
		if err := w.readGeneration(ctx, s, now); err != nil {
			return false, err
		}
	}
	_, err = Recheck(ctx, s, w.id.Holder, w.stamp, now, func(stamp Stamp) error {
		generation, err := s.Generation(ctx, w.id, w.generation)
		if ended = err == nil && generation != w.generation; err == nil && !ended {
			w.stamp = stamp
		}
		return err
	})
	return ended, err
}

// readGeneration learns the generation in which the watch began. While the stamp
// is fresh, that is the current one. Otherwise it cannot be known, and zero is
// the safe guess: if the record was ever ended, that counts as ended now.
func (w *Watch) readGeneration(ctx context.Context, s Store, now time.Time) error {
	fresh, err := s.Fresh(ctx, w.id.Holder, w.stamp, now)
	var generation uint64
	if fresh {
		generation, err = s.Generation(ctx, w.id, 0)
	}
	if err == nil {
		w.generation, w.unread = generation, false
	}
	return err
}

package task

import (
	"slices"
	"sync"
	"sync/atomic"
	"weak"
)

// Retirees are values that have been replaced, but that work already under way
// may still ask for. Each is in a slot that only such work refers to, so most
// go by themselves. Trim bounds those that long work keeps. The zero value is ready.
type Retirees[T any] struct {
	mu    sync.Mutex
	queue []retiree[T] // oldest first
}

type retiree[T any] struct {
	slot   weak.Pointer[atomic.Pointer[T]]
	weight int
}

// Add notes that the value in slot has been replaced.
func (all *Retirees[T]) Add(slot *atomic.Pointer[T], weight int) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.queue = append(all.queue, retiree[T]{weak.Make(slot), weight})
}

// Trim keeps the newest values, up to a total weight, and empties the other slots.
func (all *Retirees[T]) Trim(weight int) {
	all.mu.Lock()
	defer all.mu.Unlock()
	var kept []retiree[T]
	for _, r := range slices.Backward(all.queue) {
		slot := r.slot.Value()
		if slot == nil {
			continue
		}
		if weight -= r.weight; weight >= 0 {
			kept = append(kept, r)
		} else {
			slot.Store(nil)
		}
	}
	slices.Reverse(kept)
	all.queue = kept
}

package admin

import (
	"context"
	"sync"
	"time"
)

// indexLife is how long an index is kept after the last page that used it.
const indexLife = time.Minute

// recent lets the pages of a listing share an index. On some backends each
// would otherwise list all of storage again.
var recent recentIndexes

type recentIndexes struct{ byStore sync.Map }

type recentIndex struct {
	Index
	begun  time.Time
	expiry *time.Timer
}

// indexSince returns an index that has all that was stored before the given time.
func (r *recentIndexes) indexSince(ctx context.Context, store Store, since time.Time) (Index, error) {
	if value, ok := r.byStore.Load(store); ok {
		if kept := value.(*recentIndex); !kept.begun.Before(since) {
			kept.expiry.Reset(indexLife)
			return kept.Index, nil
		}
	}
	begun := time.Now()
	index, err := store.Index(ctx)
	if err != nil {
		return nil, err
	}
	fresh := &recentIndex{Index: index, begun: begun}
	fresh.expiry = time.AfterFunc(indexLife, func() { r.byStore.CompareAndDelete(store, fresh) })
	if old, ok := r.byStore.Swap(store, fresh); ok {
		old.(*recentIndex).expiry.Stop() // or the timer would keep it in memory
	}
	return index, nil
}

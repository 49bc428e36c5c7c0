package task

import (
	"context"
	"time"
)

// maxHoldUp is how long a run that hangs holds up the next. Only one at a time overtakes it.
const maxHoldUp = 2 * time.Second

// Batch is Shared for callers who need work that begins after they have asked,
// as a read must if it is to see every earlier write. Those who come while the
// work for a key is running share its next run. The zero value is ready.
type Batch[T any] struct {
	next                Shared[T]
	running, overtaking Queues[string]
}

// Run waits for a run of the key's work while ctx lives. The work may first wait
// for whatever it needs, and calls begin when it takes no further callers.
func (b *Batch[T]) Run(ctx context.Context, key string, work func(begin func()) (T, error)) (T, error) {
	return b.next.Run(ctx, key, func() (T, error) {
		patience, cancel := context.WithTimeout(context.Background(), maxHoldUp)
		defer cancel()
		leave, err := b.running.Enter(patience, key)
		if err != nil {
			leave, _ = b.overtaking.Enter(context.Background(), key) // fails only with its context
		}
		defer leave()
		return work(func() { b.next.running.Forget(key) })
	})
}

package mcpoauth

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file decides who uses storage when there is not enough for all. Work waits
// before it begins, and then runs at full speed. The bell and a record's owner
// never wait, so cached tokens stay usable and what was begun is finished.

// traffic is a node's use of its storage.
type traffic struct {
	gate    task.Gate[lane]
	holders task.Queues[share]           // maxPerHolder at a time
	surveys task.Queues[record.HolderID] // one at a time
	writes  streak
	latency atomic.Int64 // of the latest read, in nanoseconds

	reads       task.Batch[sighting]
	witnesses   task.Batch[any]
	generations task.Batch[record.Generation]
	trialWrite  task.Shared[any]
}

// maxPerHolder bounds the share of storage that one person's requests can take.
const maxPerHolder = 4

// share keeps what anybody may claim about a holder from holding up the holder's own work.
type share struct {
	holder  record.HolderID
	claimed bool
}

// lane is a kind of work for one server: a session's name is the same for all people.
type lane struct {
	name [16]byte
	why  record.Purpose
}

// The purposes that the store knows without being told.
const (
	reading   record.Purpose = "read"
	peeking   record.Purpose = "peek"
	surveying record.Purpose = "survey"
	watching  record.Purpose = "watch"
	awaiting  record.Purpose = "await" // somebody else's lease
	changing  record.Purpose = "change"
	ending    record.Purpose = "end"
)

var errBehind = storageError(errors.New("it has fallen behind, and the request's turn did not come in time"))

func withPatience(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, record.MaxWait, errBehind)
}

// enter waits at the gate.
func (s *store) enter(ctx context.Context, l lane) (leave func(), err error) {
	ctx, cancel := withPatience(ctx)
	defer cancel()
	if err = s.shared.traffic.gate.Enter(ctx, l); errors.Is(err, task.ErrLaneFull) {
		err = storageError(err)
	}
	return s.shared.traffic.gate.Leave, err
}

// admitted does work on a record when its turn has come.
func admitted[T any](ctx context.Context, s *store, id record.ID, why record.Purpose, work func() (T, error)) (none T, err error) {
	ctx, cancel := withPatience(ctx)
	defer cancel()
	leaveHolder, err := s.shared.traffic.holders.Enter(ctx, share{id.Holder, why == record.Claimed})
	if err != nil {
		return none, err
	}
	defer leaveHolder()
	leave, err := s.enter(ctx, lane{id.Name, why})
	if errors.Is(err, record.ErrBusy) { // the caller's own time has run out, but no other request is to blame
		return none, errBehind
	} else if err != nil {
		return none, err
	}
	defer leave()
	return work()
}

// merged is admitted for a read that serves all who are waiting for it.
// Reads of one record are the same if they agree in why and detail.
func merged[T any](ctx context.Context, s *store, batch *task.Batch[T], id record.ID, why record.Purpose, detail string, read func(context.Context) (T, error)) (T, error) {
	waiting, cancel := withPatience(ctx)
	defer cancel()
	return batch.Run(waiting, string(id.Holder[:])+string(id.Name[:])+string(why)+detail, func(begin func()) (T, error) {
		ctx := context.Background()
		return admitted(ctx, s, id, why, func() (T, error) {
			begin()
			return read(ctx)
		})
	})
}

// maxGap is far shorter than any outage that lets a living owner's lease run out.
const maxGap = 8 * time.Second

// streak is a run of successes, none more than maxGap after the last.
type streak struct {
	mu          sync.Mutex
	first, last time.Time
}

func (s *streak) note() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.last) > maxGap {
		s.first = time.Now()
	}
	s.last = time.Now()
}

func (s *streak) span() (first, last time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first, s.last
}

// writableFor returns how long storage has been taking this node's writes. If the
// node has made none just now, it makes one that changes nothing.
func (s *store) writableFor(ctx context.Context) (time.Duration, error) {
	if _, last := s.shared.traffic.writes.span(); time.Since(last) > maxGap/4 {
		if _, err := s.shared.traffic.trialWrite.Run(ctx, "", s.rewriteWitness); err != nil {
			return 0, err
		}
	}
	first, _ := s.shared.traffic.writes.span()
	return time.Since(first), nil
}

// rewriteWitness lets the clock pick one for each attempt. That keeps nodes off
// each other's, as some backends take only one write a second to a key.
func (s *store) rewriteWitness() (any, error) {
	ctx := context.Background()
	return nil, retryAfter(ctx, putPauses, func() error {
		return s.putOnce(ctx, witnessKey(int(time.Now().UnixMilli()%int64(len(witnessNames)))), []byte(witnessValue))
	})
}

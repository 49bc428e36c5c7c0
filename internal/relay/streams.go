package relay

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// maxDoubt is how long a stream goes on while storage cannot say whether it may.
// A short outage thus cuts no stream, and a disconnect during a long one still counts.
const maxDoubt = time.Minute

// Stream is a reply that goes on for long, and may have to be cut off.
type Stream struct {
	Body  io.ReadCloser // closing it ends the stream
	Terms Terms

	cut       atomic.Bool
	asking    atomic.Bool // a goroutine is waiting for storage on its behalf
	added     time.Time
	confirmed atomic.Int64 // when its terms last held, as a time.Duration since added
}

// Terms say when a stream has to end.
type Terms interface {
	// Abandoned reports that the node cannot go on serving it. It needs no storage.
	Abandoned() bool

	// Revoked reports whether the caller has lost their right to it. If ctx has
	// ended, it answers from memory or fails.
	Revoked(ctx context.Context, now time.Time) (bool, error)
}

// Copy copies the stream to its end. It calls flush before each wait. To be cut off by Streams is no error.
func (s *Stream) Copy(to io.Writer, flush func() error) error {
	err := flush()
	if err == nil {
		err = Copy(to, s.Body, -1, flush)
	}
	if s.cut.Load() {
		return nil
	}
	return err
}

// Streams watches a node's open streams. Its zero value is ready.
type Streams struct {
	mu       sync.Mutex
	open     map[*Stream]struct{}
	watching bool
}

// Add watches a stream until Remove.
func (all *Streams) Add(s *Stream) {
	telemetry.OpenStreams.Inc()
	s.added = time.Now()
	all.mu.Lock()
	defer all.mu.Unlock()
	if !all.watching {
		all.open, all.watching = map[*Stream]struct{}{}, true
		go all.watch()
	}
	all.open[s] = struct{}{}
}

// Remove is the counterpart of Add.
func (all *Streams) Remove(s *Stream) {
	telemetry.OpenStreams.Dec()
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.open, s)
}

// watch runs for as long as there are streams. It never waits for storage
// itself, so that no stream's check holds up another's.
func (all *Streams) watch() {
	noWait, cancel := context.WithCancel(context.Background())
	cancel()
	for {
		time.Sleep(record.PollInterval)
		all.mu.Lock()
		open := slices.Collect(maps.Keys(all.open))
		all.watching = len(open) > 0
		all.mu.Unlock()
		if len(open) == 0 {
			return
		}
		now := time.Now()
		for _, s := range open {
			switch {
			case s.Terms.Abandoned(), now.Sub(s.added)-time.Duration(s.confirmed.Load()) > maxDoubt:
				s.close()
			case !s.asking.Load() && !s.check(noWait, now):
				s.asking.Store(true)
				go func() {
					defer s.asking.Store(false)
					s.check(context.Background(), now)
				}()
			}
		}
	}
}

// check closes the stream if it is revoked, and reports whether it could tell.
func (s *Stream) check(ctx context.Context, now time.Time) bool {
	revoked, err := s.Terms.Revoked(ctx, now)
	if revoked {
		s.close()
	} else if err == nil {
		s.confirmed.Store(int64(now.Sub(s.added)))
	}
	return err == nil
}

func (s *Stream) close() {
	if !s.cut.Swap(true) {
		s.Body.Close()
	}
}

package relay

import (
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// Stream is a reply that goes on for long, and may have to be cut off.
type Stream struct {
	Body  io.Closer // closing it ends the stream
	Terms Terms

	cut atomic.Bool
}

// Terms say when a stream has to end.
type Terms interface {
	// Abandoned reports that the node cannot go on serving it. It needs no storage.
	Abandoned() bool

	// Revoked reports whether the caller has lost their right to it.
	Revoked(now time.Time) (bool, error)
}

// WasCut reports whether Streams has closed the stream's body.
func (s *Stream) WasCut() bool { return s.cut.Load() }

// Streams watches a node's open streams. Its zero value is ready.
type Streams struct {
	mu       sync.Mutex
	open     map[*Stream]struct{}
	watching bool
}

// Add watches a stream until Remove.
func (all *Streams) Add(s *Stream) {
	telemetry.OpenStreams.Inc()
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

// watch runs for as long as there are streams.
func (all *Streams) watch() {
	for {
		time.Sleep(record.PollInterval)
		all.mu.Lock()
		open := slices.Collect(maps.Keys(all.open))
		all.watching = len(open) > 0
		all.mu.Unlock()
		if len(open) == 0 {
			return
		}
		// A storage failure cuts no stream. After the first, this round asks
		// storage no more, since each further stream would wait for it in vain.
		var failure error
		now := time.Now()
		for _, s := range open {
			over := s.Terms.Abandoned()
			if !over && failure == nil {
				over, failure = s.Terms.Revoked(now)
			}
			if over && !s.cut.Swap(true) {
				s.Body.Close()
			}
		}
	}
}

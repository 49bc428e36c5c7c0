package upgrade

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// serveStream begins as an HTTP+SSE server does, and then stays open for as long as it is read.
func serveStream(w http.ResponseWriter, r *http.Request, _ http.Handler) {
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(w, "event: endpoint\ndata: %s?stream=1\n\n", testbed.MCPPath)
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

// stream is a reply that only the gateway ends.
type stream struct {
	w          *world
	messageURL string // from the endpoint event, as the gateway rewrote it
	closed     chan struct{}
}

// listen returns once the serving node has relayed the first event.
func (a account) listen() *stream {
	a.w.Helper()
	ctx, cancel := context.WithCancel(a.w.Context())
	defer time.AfterFunc(a.browser.Timeout, cancel).Stop() // bounds the opening alone
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.w.publicURL+a.mcpPath(), nil)
	a.w.check(err)
	request.Header.Set("Accept", "text/event-stream")
	response, err := a.web().Client().Do(request) //nolint:bodyclose // it ends with the test
	a.w.check(err)
	a.w.equal("the stream's status", response.StatusCode, http.StatusOK)

	s := &stream{w: a.w, closed: make(chan struct{})}
	for lines := bufio.NewReader(response.Body); s.messageURL == ""; {
		line, err := lines.ReadString('\n')
		a.w.check(err)
		if data, ok := strings.CutPrefix(line, "data:"); ok {
			s.messageURL = strings.TrimSpace(data)
		}
	}
	go func() {
		defer close(s.closed)
		_, _ = io.Copy(io.Discard, response.Body) // a cut counts as much as a clean end
	}()
	return s
}

func (s *stream) expectOpen() {
	s.w.Helper()
	select {
	case <-s.closed:
		s.w.Fatal("a stream closed that should have stayed open")
	default:
	}
}

func (s *stream) expectClosed() {
	s.w.Helper()
	rig.Await(s.w, "the stream to close", s.closed)
}

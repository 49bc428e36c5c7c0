package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	// mcpPath is the same on the upstream and on every proxy, so that none has to rewrite it.
	mcpPath = "/mcp/bench"
	// openPath needs no sign-in, and serves everyone as anonymous.
	openPath, anonymous = "/open", "anonymous"
	// profilePath is where oauth2-proxy learns who has signed in.
	profilePath = "/profile"
	// directHeader excuses the load generator from HTTP/2, which proxies must use over TLS.
	directHeader = "X-Direct"
)

// upstream is as little of an MCP server as will do: it says whose token it got.
type upstream struct {
	*httptest.Server
	provider *testbed.Provider
	events   chan struct{} // each makes one open stream send an event, in turn
	streams  atomic.Int64
}

func startUpstream(t rig.T, provider *testbed.Provider, secure bool) *upstream {
	u := &upstream{provider: provider, events: make(chan struct{})}
	u.Server = httptest.NewUnstartedServer(u)
	u.Config.ErrorLog = log.New(io.Discard, "", 0) // killed proxies leave handshakes unfinished
	if u.EnableHTTP2 = secure; secure {
		u.StartTLS()
	} else {
		u.Start()
	}
	t.Cleanup(u.CloseClientConnections)
	return u
}

func (u *upstream) endpoint() string { return u.URL + mcpPath }

func (u *upstream) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, err := io.Copy(io.Discard, r.Body)
	token, isBearer := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !isBearer {
		token = r.Header.Get("X-Forwarded-Access-Token")
	}
	grant, known := u.provider.Lookup(token)
	if r.URL.Path == openPath {
		grant.User, known = anonymous, true
	}
	canned := replies[r.Header.Get(replyHeader)]
	switch {
	case r.URL.Path == testbed.ResourceMetadataPath:
		testbed.WriteJSON(w, http.StatusOK, map[string]any{"resource": u.endpoint(), "authorization_servers": []string{u.provider.Issuer}})
	case !known:
		w.Header().Set("WWW-Authenticate", fmt.Sprintf("Bearer resource_metadata=%q", u.URL+testbed.ResourceMetadataPath))
		w.WriteHeader(http.StatusUnauthorized)
	case r.URL.Path == profilePath:
		testbed.WriteJSON(w, http.StatusOK, map[string]string{"email": grant.User + "@example.com"})
	case r.TLS != nil && r.ProtoMajor != 2 && r.Header.Get(directHeader) == "":
		http.Error(w, "the proxy did not use HTTP/2", http.StatusHTTPVersionNotSupported)
	case r.Method == http.MethodGet:
		u.stream(w, r, grant.User)
	case err != nil || canned == nil:
		http.Error(w, "the request is cut short, or names no reply", http.StatusBadRequest)
	default:
		canned.write(w, grant.User)
	}
}

// write leaves errors for the caller to notice.
func (r *reply) write(w http.ResponseWriter, user string) {
	time.Sleep(r.delay)
	if r.last == nil {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.Itoa(r.length(user)))
	} else {
		w.Header().Set("Content-Type", "text/event-stream")
	}
	_, _ = w.Write(r.head)
	_, _ = io.WriteString(w, user)
	_, _ = w.Write(r.tail)
	if r.last != nil {
		w.(http.Flusher).Flush()
		_, _ = w.Write(r.last)
	}
}

// An event holds the token's holder and the time since epoch.
const eventFormat = "data: %s %d\n"

var epoch = time.Now()

// stream sends one event at once, and more on demand.
func (u *upstream) stream(w http.ResponseWriter, r *http.Request, user string) {
	u.streams.Add(1)
	defer u.streams.Add(-1)
	w.Header().Set("Content-Type", "text/event-stream")
	for {
		_, _ = fmt.Fprintf(w, eventFormat+"\n", user, time.Since(epoch))
		w.(http.Flusher).Flush()
		select {
		case <-u.events:
		case <-r.Context().Done():
			return
		}
	}
}

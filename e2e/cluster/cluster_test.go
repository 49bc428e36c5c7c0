package cluster

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// The gateway's documented times.
const (
	lease     = 30 * time.Second
	maxWait   = 50 * time.Second
	freshness = time.Second
)

const (
	// patience bounds every wait. Only a failing test uses it up.
	patience = 90 * time.Second

	// moment gives a fault that has no signal the time to show. No test needs it in order to pass.
	moment = time.Second
)

// cluster is the nodes of one test, and the world around them.
type cluster struct {
	*testing.T
	storage  *backend
	nodes    []*node
	provider *testbed.Provider
	upstream *testbed.Upstream

	// Both are unique, which keeps apart the tests and runs that share a storage.
	publicURL string // the load balancer's, whose part the tests play
	tenant    string
}

// onClusters runs a test on a new cluster for each backend, side by side with all other tests.
func onClusters(t *testing.T, size int, test func(*cluster)) {
	t.Parallel()
	for name, start := range backends {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newCluster(t, start(t), size))
		})
	}
}

// onClustersWith is onClusters for each row of a table.
func onClustersWith[Row any](t *testing.T, size int, rows map[string]Row, test func(*cluster, Row)) {
	t.Parallel()
	for name, row := range rows {
		t.Run(name, func(t *testing.T) { onClusters(t, size, func(c *cluster) { test(c, row) }) })
	}
}

func newCluster(t *testing.T, storage *backend, size int) *cluster {
	c := &cluster{T: t, storage: storage, tenant: rand.Text()}
	c.publicURL = "http://" + rig.Addr() + "/" + c.tenant
	c.provider = testbed.NewProvider(testbed.ProviderOptions{})
	t.Cleanup(c.provider.Close)
	c.provider.AddClient(machine)
	c.upstream = testbed.NewUpstream(c.provider, testbed.UpstreamOptions{})
	t.Cleanup(c.upstream.Close)
	c.upstream.SetHandler(http.HandlerFunc(serveMCP))
	for range size {
		c.nodes = append(c.nodes, c.startNode())
	}
	return c
}

// neighbour is another gateway on the same storage, as earlier tests are on an operator's.
func (c *cluster) neighbour() *cluster { return newCluster(c.T, c.storage, 1) }

// serveMCP answers a call with the token's user, and a listener with the time, again and again.
func serveMCP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Header.Get("Mcp-Method") != listenMethod {
		if method, _ := testbed.MethodOf(r); method == "initialize" {
			w.Header().Set(sessionHeader, serversSession)
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":%q}]}}`, testbed.GrantOf(r).User)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for r.Context().Err() == nil {
		fmt.Fprintf(w, "data: %d\n\n", time.Now().UnixNano())
		w.(http.Flusher).Flush()
		time.Sleep(100 * time.Millisecond)
	}
}

func (c *cluster) check(err error) {
	c.Helper()
	rig.Check(c, err)
}

func (c *cluster) equal(what string, got, want int) {
	c.Helper()
	if got != want {
		c.Fatalf("%s: got %d, want %d", what, got, want)
	}
}

func (c *cluster) eventually(condition func() error) {
	c.Helper()
	rig.Eventually(c, condition)
}

// refreshesSent counts what has reached the provider, whatever became of it.
func (c *cluster) refreshesSent() int {
	return len(slices.DeleteFunc(c.provider.Requests(testbed.TokenPath), func(r testbed.Request) bool { return !r.Form.Has("refresh_token") }))
}

// expectKept shows that every node has the person's newest access token and, by having the
// provider ask for it, that the newest refresh token was stored too.
func (c *cluster) expectKept(p *person, refreshesSoFar int) {
	c.Helper()
	p.expectServed(c.nodes...)
	c.equal("refreshes sent", c.refreshesSent(), refreshesSoFar)
	spent := c.provider.Counts().Reuses
	c.provider.ExpireAccessTokens()
	p.expectServed(c.nodes[len(c.nodes)-1])
	p.expectServed(c.nodes...)
	c.equal("refreshes sent after another expiry", c.refreshesSent(), refreshesSoFar+1)
	c.equal("spent tokens sent", c.provider.Counts().Reuses, spent)
}

// job is work that goes on while the test does something else.
type job[Result any] struct {
	c      *cluster
	done   chan struct{}
	result Result
}

func begin[Result any](c *cluster, work func() Result) *job[Result] {
	j := &job[Result]{c: c, done: make(chan struct{})}
	go func() {
		defer close(j.done)
		j.result = work()
	}()
	return j
}

func (j *job[Result]) wait() Result {
	j.c.Helper()
	j.c.await("a request or command to end", j.done)
	return j.result
}

func (j *job[Result]) expectRunning() {
	j.c.Helper()
	select {
	case <-j.done:
		j.c.Fatalf("ended too early, with %v", j.result)
	default:
	}
}

func (c *cluster) await(what string, done <-chan struct{}) {
	c.Helper()
	rig.Await(c, what, done)
}

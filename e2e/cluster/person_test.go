package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	mcpPath        = "/mcp/demo"
	connectPath    = "/oauth/mcp/connect/demo"
	disconnectPath = "/oauth/mcp/disconnect/demo"
	statusPath     = "/oauth/mcp/"

	whoami = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"whoami"}}`

	listenMethod = "subscriptions/listen"
)

// person is an actor at the gateway, who is browser.User at the provider.
type person struct {
	c       *cluster
	browser *testbed.Browser
	server  string // the name of the connection that they use
}

func (c *cluster) person(name string) *person {
	browser := testbed.NewBrowser(c.publicURL, name)
	browser.Timeout = patience
	browser.Header.Set("X-User", name)
	browser.Header.Set("Connection", "close") // a reload closes idle connections under a client's feet
	return &person{c, browser, "demo"}
}

// connected returns a person whose token every node has cached.
func (c *cluster) connected(name string) *person {
	c.Helper()
	return c.person(name).connected()
}

func (p *person) connected() *person {
	p.c.Helper()
	p.connect(p.c.nodes[0])
	p.expectServed(p.c.nodes...)
	return p
}

// as is the same actor with another account at the provider, which tells two logins apart.
func (p *person) as(user string) *person {
	browser := *p.browser
	browser.User = user
	return &person{p.c, &browser, p.server}
}

// at is the same person at another server, or with a further account.
func (p *person) at(server string) *person { return &person{p.c, p.browser, server} }

func (p *person) mcpPath() string { return "/mcp/" + p.server }

func (p *person) via(n *node) *testbed.Browser { return p.browser.Via("http://" + n.site) }

// beginLogin returns the callback URL, unopened.
func (p *person) beginLogin(n *node) string {
	p.c.Helper()
	callback, err := p.via(n).UntilCallback("/oauth/mcp/connect/" + p.server)
	p.c.check(err)
	return callback
}

func (p *person) connect(n *node) {
	p.c.Helper()
	p.expectStatus(n, http.MethodGet, p.beginLogin(n), http.StatusSeeOther)
}

func (p *person) disconnect(n *node) {
	p.c.Helper()
	p.expectStatus(n, http.MethodPost, "/oauth/mcp/disconnect/"+p.server, http.StatusNoContent)
}

func (p *person) expectStatus(n *node, method, address string, want int) {
	p.c.Helper()
	if got := p.open(n, method, address); got.status() != want {
		p.c.Fatalf("%s %s: got %v, want %d", method, address, got, want)
	}
}

// outcome is how a request ended.
type outcome struct {
	reply *testbed.Reply
	err   error
}

func (o outcome) String() string {
	if o.err != nil {
		return o.err.Error()
	}
	return o.reply.String()
}

func (o outcome) status() int {
	if o.err != nil {
		return 0
	}
	return o.reply.Status
}

func (o outcome) servedAs(p *person) bool { return o.err == nil && o.reply.Text() == p.browser.User }
func (o outcome) asksToConnect() bool     { return o.err == nil && o.reply.ConnectURL() != "" }

func (o outcome) asksToRetry() bool {
	return o.status() == http.StatusServiceUnavailable && o.reply.Header.Get("Retry-After") != "" && !o.asksToConnect()
}

func (p *person) open(n *node, method, address string) outcome {
	page, err := p.via(n).Do(method, address, "")
	return outcome{&testbed.Reply{Page: page}, err}
}

func (p *person) call(n *node, headers ...string) outcome {
	reply, err := p.via(n).CallRaw(p.mcpPath(), whoami, headers...)
	return outcome{reply, err}
}

// insist calls again for as long as it is asked to.
func (p *person) insist(n *node) outcome {
	got := p.call(n)
	for deadline := time.Now().Add(patience); got.asksToRetry() && time.Now().Before(deadline); got = p.call(n) {
		time.Sleep(200 * time.Millisecond)
	}
	return got
}

func (p *person) beginCall(n *node) *job[outcome] {
	return begin(p.c, func() outcome { return p.call(n) })
}

// beginAndLeave sends a request whose caller stays until hangUp.
func (p *person) beginAndLeave(n *node, method, address, body string) (hangUp func()) {
	p.c.Helper()
	ctx, cancel := context.WithCancel(p.c.Context())
	request := p.request(ctx, method, address, body)
	sent := begin(p.c, func() error {
		response, err := p.via(n).Client().Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return errors.New(response.Status)
	})
	return func() {
		p.c.Helper()
		sent.expectRunning()
		cancel()
		_ = sent.wait()
	}
}

func (p *person) request(ctx context.Context, method, address, body string) *http.Request {
	p.c.Helper()
	request, err := http.NewRequestWithContext(ctx, method, p.c.publicURL+strings.TrimPrefix(address, p.c.publicURL), strings.NewReader(body))
	p.c.check(err)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Accept", "application/json, text/event-stream")
	return request
}

func (p *person) expect(got outcome) {
	p.c.Helper()
	if !got.servedAs(p) {
		p.c.Fatalf("got %v, want to be served as %s", got, p.browser.User)
	}
}

func (p *person) expectServed(nodes ...*node) {
	p.c.Helper()
	for _, n := range nodes {
		p.expect(p.call(n))
	}
}

func (p *person) expectRefused(status int, headers ...string) {
	p.c.Helper()
	for _, n := range p.c.nodes {
		if got := p.call(n, headers...); got.status() != status {
			p.c.Fatalf("got %v, want %d", got, status)
		}
	}
}

func (p *person) awaitServed(n *node) {
	p.c.Helper()
	p.c.eventually(func() error {
		if got := p.call(n); !got.servedAs(p) {
			return fmt.Errorf("got %v, want to be served as %s", got, p.browser.User)
		}
		return nil
	})
}

// expectNotConnected also shows that no token left for the server, where it might merely be refused.
func (p *person) expectNotConnected(nodes ...*node) {
	p.c.Helper()
	earlier := len(p.c.upstream.Requests(testbed.MCPPath))
	for _, n := range nodes {
		if got := p.call(n); !got.asksToConnect() {
			p.c.Fatalf("got %v, want the connect link", got)
		}
	}
	for _, r := range p.c.upstream.Requests(testbed.MCPPath)[earlier:] {
		if r.Header.Get("Authorization") != "" {
			p.c.Fatal("a token was sent for someone who is not connected")
		}
	}
}

// stream is a reply that never ends by itself.
type stream struct {
	*job[error]
	body   io.Closer
	latest atomic.Int64 // when the server sent the newest event
}

func (p *person) listen(n *node) *stream {
	p.c.Helper()
	return p.openStream(n, p.request(p.c.Context(), http.MethodGet, p.mcpPath(), ""))
}

// subscribe is how a client listens from protocol revision 2026-07-28 on.
func (p *person) subscribe(n *node) *stream {
	p.c.Helper()
	request := p.request(p.c.Context(), http.MethodPost, p.mcpPath(), `{"jsonrpc":"2.0","id":1,"method":"`+listenMethod+`"}`)
	request.Header.Set("Mcp-Method", listenMethod)
	return p.openStream(n, request)
}

func (p *person) openStream(n *node, request *http.Request) *stream {
	p.c.Helper()
	response, err := p.via(n).Client().Do(request) //nolint:bodyclose // it ends with the test
	p.c.check(err)
	p.c.equal("the stream's status", response.StatusCode, http.StatusOK)
	s := &stream{body: response.Body}
	s.job = begin(p.c, func() error {
		lines := bufio.NewScanner(response.Body)
		for lines.Scan() {
			var sent int64
			if _, err := fmt.Sscanf(lines.Text(), "data: %d", &sent); err == nil {
				s.latest.Store(sent)
			}
		}
		return lines.Err()
	})
	s.expectOpen()
	return s
}

// expectOpen waits for an event that the server has yet to send.
func (s *stream) expectOpen() {
	s.c.Helper()
	now := time.Now()
	s.c.eventually(func() error {
		s.c.Helper()
		if s.expectRunning(); s.latest.Load() < now.UnixNano() {
			return fmt.Errorf("no event since %v", now)
		}
		return nil
	})
}

func (s *stream) expectClosed() {
	s.c.Helper()
	s.c.await("the stream to close", s.done)
}

package integration

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const askForTools = `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`

// serveOpenly starts a server that needs no login.
func serveOpenly(t *testing.T, serve http.HandlerFunc) (url string) {
	server := httptest.NewServer(serve)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL
}

// serveLongList answers with a list of about Mcp-Size MiB, in the form that Mcp-Form names.
// Nearly all of it is the tool "write".
func serveLongList(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	size, _ := strconv.Atoi(r.Header.Get("Mcp-Size"))
	head, entry, tail := `{"id":1,"result":{"tools":[`, `{"name":"write","description":"`+strings.Repeat("x", 1<<20)+`"},`, `{"name":"echo"}]}}`
	switch form := r.Header.Get("Mcp-Form"); form {
	case "length", "stalled":
		w.Header().Set("Content-Length", fmt.Sprint(len(head)+size*len(entry)+len(tail)))
		if form == "stalled" {
			fmt.Fprint(w, head)
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return
		}
	case "primed":
		head = "id: 1\ndata:\n\ndata: " + head
		fallthrough
	case "event", "lines":
		w.Header().Set("Content-Type", eventStream)
		if tail += "\n\n"; form != "primed" {
			head = "data: " + head
		}
		if form == "lines" {
			entry += "\ndata: "
		}
	}
	_, _ = io.WriteString(w, head)
	for range size {
		_, _ = io.WriteString(w, entry)
	}
	_, _ = io.WriteString(w, tail)
}

func listTools(b *testbed.Browser, form string, size int) (*testbed.Page, error) {
	return b.Do(http.MethodPost, "/mcp/demo", askForTools, "Content-Type", "application/json", "Mcp-Form", form, "Mcp-Size", fmt.Sprint(size))
}

func TestLongToolListsAtOnce(t *testing.T) {
	t.Parallel()
	g := newGateway(t)
	g.start("server demo " + serveOpenly(t, serveLongList) + " {\ntools deny write\n}")
	var callers sync.WaitGroup
	for i, row := range []struct {
		form         string
		size, status int
		want         string
	}{
		{"length", 65, http.StatusBadGateway, "over the limit of 64 MiB"},
		{"chunked", 65, http.StatusBadGateway, "over the limit of 64 MiB"},
		{"event", 65, http.StatusBadGateway, "over the limit of 64 MiB"},
		{"primed", 65, http.StatusOK, `"id":1,"error":`}, // too late for a status
		{"length", 63, http.StatusOK, `[{"name":"echo"}]`},
		{"chunked", 17, http.StatusOK, `[{"name":"echo"}]`},
		{"event", 17, http.StatusOK, `[{"name":"echo"}]`},
		{"lines", 17, http.StatusOK, `{"name":"echo"}]`},
	} {
		callers.Go(func() {
			page, err := listTools(g.person(fmt.Sprint("caller", i)), row.form, row.size)
			if (err != nil) != (row.form == "primed") || page.Status != row.status || !strings.Contains(page.Body, row.want) || strings.Contains(page.Body, "write") {
				t.Errorf("%d MiB as %s: got %.300v, %v", row.size, row.form, page, err)
			}
		})
	}
	callers.Wait()
}

func TestRepliesAndRequestsShareOneBudget(t *testing.T) {
	t.Parallel()
	g := newGateway(t)
	arrived := make(chan struct{}, 4)
	server := "server demo " + serveOpenly(t, serveLongList) + " {\ntools deny write\n}\nserver slow " + serveOpenly(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		arrived <- struct{}{}
		<-r.Context().Done()
	})
	g.site = fmt.Sprintf("mcp_oauth {\npublic_url %s/other\nencryption_key %s\nactor %s\nserver plain %s\n}", g.origin, g.keys, g.actor, serveOpenly(t, serveLongList))
	g.start(server)
	alice, bob := g.person("alice"), g.person("bob")
	upload := func(b *testbed.Browser) int {
		return assert.Must(b.Do(http.MethodPost, "/other/mcp/plain", strings.Repeat("x", 40<<10))).Status
	}

	// A list takes half of her share, and four calls that the server sits on take the rest.
	hangUp := []func(){g.beginRaw("POST /mcp/demo", "X-User: alice\r\nContent-Type: application/json\r\nMcp-Form: stalled\r\nMcp-Size: 60", askForTools)}
	for range 4 {
		hangUp = append(hangUp, g.beginRaw("POST /mcp/slow", "X-User: alice", strings.Repeat("x", 9<<20)))
		<-arrived
	}
	assert.Eventually(t, "her reply and calls leave no room for her request to another gateway", func() bool { return upload(alice) == http.StatusServiceUnavailable })
	g.reload(server)
	assert.Equal(t, "after a reload", upload(alice), http.StatusServiceUnavailable)
	assert.Equal(t, "someone else's", upload(bob), http.StatusOK)
	answers(t, assert.Must(listTools(bob, "chunked", 3)), http.StatusOK, "echo")

	for _, hangUp := range hangUp {
		hangUp()
	}
	assert.Eventually(t, "the room is free again", func() bool { return upload(alice) == http.StatusOK })
}

var heapAlloc = regexp.MustCompile(`# HeapAlloc = (\d+)`)

// liveHeap collects twice, which also empties the pools.
func (g *gateway) liveHeap() int {
	g.adminCall(http.MethodGet, "/debug/pprof/heap?gc=1", "")
	return assert.Must(strconv.Atoi(heapAlloc.FindStringSubmatch(g.adminCall(http.MethodGet, "/debug/pprof/heap?gc=1&debug=1", "").Body)[1]))
}

func TestOpenRequestsKeepNoOldConfig(t *testing.T) {
	t.Parallel()
	t.Run("plain rules", func(t *testing.T) { keepsNoOldConfig(t, "header X-User alice", 180<<10) })
	t.Run("expressions", func(t *testing.T) { keepsNoOldConfig(t, "expression {header.X-User} == 'alice'", 800<<10) })
}

func keepsNoOldConfig(t *testing.T, rule string, limit int) {
	t.Parallel()
	g, arrived, finish := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), make(chan struct{}, 100), make(chan struct{})
	hold := func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Method == http.MethodGet {
			w.Header().Set("Content-Type", eventStream)
			_ = http.NewResponseController(w).Flush()
		}
		arrived <- struct{}{}
		select {
		case <-finish:
			fmt.Fprint(w, "data: done\n\n")
		case <-r.Context().Done():
		}
	}
	settings := signInByHeader("")
	for i := range 300 {
		rule := rule
		if i%10 != 1 { // expressions are slow to load
			rule = "header X-User alice"
		}
		settings += fmt.Sprintf("server s%d $UPSTREAM {\nallow %s\ntools deny write\n}\n", i, rule)
	}
	settings = g.settings(settings, "")
	g.start(settings)
	bearer := "Bearer " + signedInClient(t, g.gateway, g.person("alice"), "s1").access // with which authenticate never runs
	g.upstream.Intercept(testbed.MCPPath, hold)
	var open sync.WaitGroup
	defer open.Wait()
	defer close(finish)
	reload := func(times int) {
		for range times {
			for method, body := range map[string]string{http.MethodGet: "", http.MethodPost: `{"id":1,"method":"ping"}`} { // a stream, and a long call
				open.Go(func() {
					defer func() { arrived <- struct{}{} }() // in case it never does
					if page, err := g.person("alice").Do(method, "/mcp/s1", body, "Content-Type", "application/json", "Authorization", bearer); err != nil || page.Body != "data: done\n\n" {
						t.Errorf("a %s of an old config: got %v, %v", method, page, err)
					}
				})
				<-arrived
			}
			g.reload(settings)
		}
	}
	reload(3)
	before := g.liveHeap()
	reload(5)
	// The config takes over 2 MB. What is left is mostly Caddy's own part, and the connections.
	if each := (g.liveHeap() - before) / 5; each > limit {
		t.Errorf("each old config keeps %d bytes", each)
	}
}

func TestARequestHeldUpDuringReloadsGetsItsOwnConfig(t *testing.T) {
	t.Parallel()
	w, arrived, proceed := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), make(chan struct{}), make(chan struct{})
	w.site = "@slow header X-Slow yes\nforward_auth @slow " + serveOpenly(t, func(_ http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		select {
		case <-proceed:
		case <-r.Context().Done():
		}
	}) + " {\nuri /\n}\nrespond next 418"
	w.start(w.settings("", ""))
	alice := w.connected("alice")
	holdUp := func(path string) <-chan *testbed.Reply {
		reply := make(chan *testbed.Reply, 1)
		go func() {
			answer, err := alice.CallTool(path, "whoami", nil, "X-Slow", "yes")
			if err != nil {
				answer = &testbed.Reply{Page: &testbed.Page{Body: err.Error()}}
			}
			reply <- answer
		}()
		<-arrived
		return reply
	}

	late := holdUp("/mcp/demo")
	for range 3 {
		w.reload(w.settings("", "tools deny whoami"))
	}
	w.liveHeap()
	proceed <- struct{}{}
	assert.Equal(t, "the caller", (<-late).Text(), "alice")

	// Past the bound on retired servers, it is asked to come again.
	var many string
	for i := range 501 {
		many += fmt.Sprintf("server s%d $UPSTREAM\n", i)
	}
	w.reload(w.settings(many, ""))
	late, other := holdUp("/mcp/demo"), holdUp("/elsewhere")
	w.reload(w.settings("", ""))
	w.reload(w.settings("", ""))
	close(proceed)
	answers(t, (<-late).Page, http.StatusServiceUnavailable, "Try again")
	answers(t, (<-other).Page, http.StatusTeapot, "next")
}

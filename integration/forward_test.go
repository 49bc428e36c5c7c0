package integration

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestTheSDKClientCannotTellTheGatewayIsThere(t *testing.T) {
	t.Parallel()
	for _, options := range []testbed.UpstreamOptions{{}, {JSON: true}, {Stateful: true}, {Stateful: true, JSON: true}} {
		w := newStoppedWorld(t, testbed.ProviderOptions{}, options)
		w.site = "encode gzip"
		w.start(w.settings("", ""))
		alice := w.connected("alice")
		for _, revision := range []string{"2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"} {
			client, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(),
				&mcp.StreamableClientTransport{Endpoint: w.publicURL + "/mcp/demo", HTTPClient: alice.Client()}, &mcp.ClientSessionOptions{ProtocolVersion: revision})
			assert.NoError(t, err)
			if !options.Stateful {
				assert.Equal(t, "revision", client.InitializeResult().ProtocolVersion, revision)
			}
			text := strings.Repeat("é\n", 50_000)
			result := assert.Must(client.CallTool(t.Context(), &mcp.CallToolParams{Name: "echo", Arguments: map[string]any{"text": text}}))
			assert.Equal(t, "echoed whole", result.Content[0].(*mcp.TextContent).Text == text, true)
			assert.NoError(t, client.Close())
		}
		if options.Stateful {
			assert.Equal(t, "DELETE arrived", slices.ContainsFunc(w.upstream.Requests(testbed.MCPPath), func(r testbed.Request) bool {
				return r.Method == http.MethodDelete && r.Header.Get("Mcp-Session-Id") != ""
			}), true)
		}
	}
}

func TestOnlyListedHeadersPass(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.start(w.settings("tenant {header.Mcp-Tenant}", ""))
	alice := w.person("alice")
	alice.Header.Set("Mcp-Tenant", "one")
	connect(t, alice, "demo")
	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusForbidden, "<script>steal()</script>",
		"Content-Type", "text/html", "Set-Cookie", "a=b", "WWW-Authenticate", "Bearer", "Mcp-Session-Id", "s2", "Retry-After", "7",
		"Access-Control-Allow-Origin", "*", "Content-Security-Policy", "default-src *", "Clear-Site-Data", `"*"`, "Refresh", "0;url=/", "Link", "</x>; rel=preload"))
	passing := []string{
		"Accept", "a/b", "Accept-Encoding", "br", "Content-Type", "c/d", "Last-Event-Id", "7", "Mcp-Method", "m", "Mcp-Param-Region", "r",
		"Mcp-Protocol-Version", "v", "Mcp-Session-Id", "s1", "Traceparent", "p", "Tracestate", "s",
	}
	page := assert.Must(alice.Do(http.MethodPost, "/mcp/demo?x=1", "body", append([]string{
		"Authorization", "Basic mine", "Proxy-Authorization", "Basic mine", "Cookie", "sso=mine", "X-Forwarded-For", "10.0.0.1",
		"Forwarded", "host=x", "Origin", w.origin, "Referer", w.origin, "X-Auth-Request-Email", "a@b.test",
	}, passing...)...))

	requests := w.upstream.Requests(testbed.MCPPath)
	got := requests[len(requests)-1]
	for pair := range slices.Chunk(passing, 2) {
		assert.Equal(t, pair[0], got.Header.Get(pair[0]), pair[1])
		got.Header.Del(pair[0])
	}
	assert.Equal(t, "other headers", fmt.Sprint(slices.Sorted(maps.Keys(got.Header))), "[Authorization Content-Length User-Agent]")
	_, known := w.provider.Lookup(strings.TrimPrefix(got.Header.Get("Authorization"), "Bearer "))
	assert.Equal(t, "the token is the provider's", known, true)
	assert.Equal(t, "Host", "http://"+got.Host, w.upstream.URL)
	assert.Equal(t, "query", len(got.Form), 0)

	assert.Equal(t, "status", page.Status, http.StatusForbidden)
	assert.Equal(t, "body", page.Body, "<script>steal()</script>")
	assert.Equal(t, "reply headers", fmt.Sprint(slices.Sorted(maps.Keys(page.Header))),
		"[Content-Length Content-Security-Policy Content-Type Date Mcp-Session-Id Retry-After Server X-Content-Type-Options]")
	assert.Equal(t, "policy", page.Header.Get("Content-Security-Policy"), "sandbox; default-src 'none'")
}

func TestNothingSteersTheToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	before := len(w.upstream.Requests("/*"))
	for _, path := range []string{"/mcp/demo/admin", "/mcp/demo/../other", "/mcp/demo%2f..%2fother", "/mcp/demo@a/b", "/mcp/demo@", "/mcp/typo", "/mcp/demo?endpoint=/other"} {
		answers(t, assert.Must(alice.Do(http.MethodPost, path, "{}")), http.StatusNotFound)
	}
	answers(t, assert.Must(alice.Do(http.MethodPut, "/mcp/demo", "{}")), http.StatusMethodNotAllowed)
	assert.Equal(t, "requests upstream", len(w.upstream.Requests("/*")), before)
	assert.Equal(t, "a name as people type it", whoami(alice, "Demo/"), "alice")

	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusTemporaryRedirect, "", "Location", "/other"))
	assert.Equal(t, "where the caller is sent", assert.Must(alice.Do(http.MethodPost, "/mcp/demo", "{}")).Header.Get("Location"), "")
	assert.Equal(t, "redirects followed", len(w.upstream.Requests("/other")), 0)
}

func TestAMislabelledStreamCannotCarryAnEndpointPast(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusOK, "event: endpoint\ndata: /messages", "Content-Type", "text/plain"))
	page := assert.Must(w.person("alice").Do(http.MethodGet, "/mcp/demo", "", "Accept", "text/event-stream"))
	assert.Contains(t, page.Body, "data: /mcp/demo?endpoint=")
}

func TestOtherPathsGoToTheNextHandler(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.site, w.publicURL = "respond next 418", w.origin+"/gw"
	w.start(w.settings("authenticate {\nerror 401\n}", ""))
	for _, path := range []string{"/", "/gw", "/mcp/demo", "/gwx/mcp/demo", "/gw/mcp", "/gw/mcp/typo", "/gw/oauth/mcp/token", "/oauth/mcp/", "/.well-known/oauth-authorization-server/gw"} {
		answers(t, assert.Must(w.person("alice").Get(w.origin+path)), http.StatusTeapot, "next")
	}
	answers(t, assert.Must(w.person("alice").Get("/mcp/demo")), http.StatusUnauthorized)
}

func TestNotConnectedReplies(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, link := w.person("alice"), w.publicURL+connectDemo
	request := func(id, method, elicitation, more string) string {
		return `{"jsonrpc":"2.0",` + id + `"method":"` + method + `","params":{"name":"whoami",` + more +
			`"_meta":{"io.modelcontextprotocol/clientCapabilities":{"elicitation":` + elicitation + `}}}}`
	}
	const byURL, refused = `{"url":{}}`, `"error":{"code":4030`
	for _, c := range []struct {
		method, body string
		status       int
		want         string
	}{
		{"POST", request(`"id":1,`, "initialize", byURL, ""), 200, `"id":1,` + refused},
		{"POST", request(`"id":"a<b",`, "tools/list", byURL, ""), 200, `"id":"a<b",` + refused},
		{"POST", request(`"id":9007199254740993,`, "tools/call", "{}", ""), 200, `"id":9007199254740993,` + refused},
		{"POST", request(`"id":1,`, "tools/call", byURL, ""), 200, `"resultType":"input_required"`},
		{"POST", request(`"id":1,`, "tools/call", byURL, `"requestState":"theirs",`), 200, refused},
		{"POST", request(`"id":1,`, "tools/call", byURL, `"inputResponses":{"connect~mcp_oauth":{"action":"decline"}},`), 200, refused},
		{"POST", request(`"id":1,`, "server/discover", byURL, ""), 403, `"id":1,` + refused},
		{"POST", "[" + request(`"id":1,`, "ping", "{}", "") + "," + request(`"id":2,`, "ping", "{}", "") + "]", 200, `},{"jsonrpc":"2.0","id":2,` + refused},
		{"POST", request("", "notifications/initialized", "{}", ""), 403, refused},
		{"POST", `{"jsonrpc":"2.0","id":1,"result":{}}`, 403, refused},
		{"POST", "not JSON", 403, refused},
		{"GET", "", 403, refused},
		{"DELETE", "", 403, refused},
	} {
		page := assert.Must(alice.Do(c.method, "/mcp/demo", c.body))
		answers(t, page, c.status, c.want, "Connect at "+link)
		assert.Equal(t, "Content-Type", page.Header.Get("Content-Type"), "application/json")
		assert.Equal(t, "challenge", page.Header.Get("WWW-Authenticate"), "")
	}
	assert.Equal(t, "status", statusOf(alice, "demo"), session.Disconnected)
	assert.Equal(t, "requests at the provider", len(w.provider.Requests("/*")), 0)
}

func TestAModernServersRefusalOfInitializeStillGivesTheLink(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusBadRequest, `{"jsonrpc":"2.0","id":1,"error":{"code":-32020,"message":"no"}}`))
	alice := w.person("alice")
	assert.Equal(t, "link", assert.Must(alice.Call("/mcp/demo", "initialize", nil)).ConnectURL(), w.publicURL+connectDemo)
	answers(t, assert.Must(alice.Call("/mcp/demo", "ping", nil)).Page, http.StatusBadRequest, "-32020")
}

func TestAServerThatChallengesWithout401(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, status := w.person("alice"), make(chan int, 1)
	w.upstream.Intercept(testbed.MCPPath, testbed.EditReply(func(reply *httptest.ResponseRecorder) {
		if reply.Code == http.StatusUnauthorized {
			select {
			case reply.Code = <-status:
				reply.Header().Del("WWW-Authenticate")
			default:
				reply.Code = http.StatusForbidden
			}
		}
	}))
	for _, code := range []int{http.StatusForbidden, http.StatusFound} {
		status <- code
		assert.Equal(t, "link", assert.Must(alice.CallTool("/mcp/demo", "whoami", nil)).ConnectURL(), w.publicURL+connectDemo)
	}
	connect(t, alice, "demo")
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller after a 403 invalid_token", whoami(alice, "demo"), "alice")
}

func TestAModernClientOpensTheLinkAndItsCallGoesOn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.upstream.Intercept(testbed.MCPPath, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
		if method, _ := testbed.MethodOf(r); method != "tools/call" {
			next = w.upstream.Open
		}
		next.ServeHTTP(rw, r)
	})
	alice, opened := w.person("alice"), make(chan error, 1)
	client := assert.Must(mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		Capabilities: &mcp.ClientCapabilities{Elicitation: &mcp.ElicitationCapabilities{URL: &mcp.URLElicitationCapabilities{}}},
		ElicitationHandler: func(_ context.Context, r *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			go func() {
				_, err := alice.Get(r.Params.URL)
				opened <- err
			}()
			return &mcp.ElicitResult{Action: "accept"}, nil
		},
	}).Connect(t.Context(), &mcp.StreamableClientTransport{Endpoint: w.publicURL + "/mcp/demo", HTTPClient: alice.Client()}, nil))
	defer client.Close()
	result := assert.Must(client.CallTool(t.Context(), &mcp.CallToolParams{Name: "whoami"}))
	assert.NoError(t, <-opened)
	assert.Equal(t, "caller", result.Content[0].(*mcp.TextContent).Text, "alice")
	for _, r := range w.upstream.Requests(testbed.MCPPath) {
		assert.Lacks(t, string(r.Body), "inputResponses")
	}
}

func TestStreamsPassAtOnceAndEndWithTheirCallerOrConnection(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.site = "encode gzip"
	w.start(w.settings("", ""))
	alice := w.connected("alice")
	send, ended := make(chan string), make(chan string, 1)
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		testbed.Body(r)
		rw.Header().Set("Content-Type", "text/event-stream")
		for text := ""; ; {
			_, _ = io.WriteString(rw, text)
			_ = http.NewResponseController(rw).Flush()
			select {
			case text = <-send:
			case <-r.Context().Done():
				ended <- r.Header.Get("Last-Event-Id")
				return
			}
		}
	}))
	for _, method := range []string{http.MethodPost, http.MethodGet} {
		request := assert.Must(http.NewRequestWithContext(t.Context(), method, w.publicURL+"/mcp/demo", strings.NewReader("{}")))
		request.Header.Set("Last-Event-Id", "41")
		resp, err := alice.Client().Do(request) // returns on the headers alone
		assert.NoError(t, err)
		events := bufio.NewReader(resp.Body)
		for i, text := range []string{": ping\n", "id: 42\r\nretry: 5\r\ndata: {}\r\n\r\n", "data: " + strings.Repeat("x", 200_000) + "\n\n", "data: after a reload\n\n"} {
			if i == 3 {
				w.reload(w.settings("", ""))
			}
			send <- text
			got := make([]byte, len(text))
			assert.Must(io.ReadFull(events, got))
			assert.Equal(t, "the event is unchanged", string(got) == text, true)
		}
		if method == http.MethodGet {
			answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
			assert.Equal(t, "what follows a disconnect", string(assert.Must(io.ReadAll(events))), "")
		}
		resp.Body.Close()
		assert.Equal(t, "the resumed stream ended upstream", <-ended, "41")
	}
}

func TestABrokenUpstreamIsNotTakenForAReply(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(rw, `{"half":`)
		_ = http.NewResponseController(rw).Flush()
		panic(http.ErrAbortHandler)
	}))
	if page, err := alice.Do(http.MethodPost, "/mcp/demo", "{}"); err == nil {
		t.Errorf("half a reply looked whole: %v", page)
	}
	w.upstream.Close()
	answers(t, assert.Must(alice.CallTool("/mcp/demo", "whoami", nil)).Page, http.StatusBadGateway, `"id":1`, "cannot be reached")
}

func TestSteadyTrafficMakesNoStorageCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.stop()
	w.start(w.settings("", ""))
	assert.Equal(t, "calls at the start", w.adminCall(http.MethodGet, "/probe", "").Body, "")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	if calls := strings.Split(w.adminCall(http.MethodGet, "/probe", "").Body, "\n"); len(calls) > 5 {
		t.Errorf("a first request made more than 5 storage calls: %q", calls)
	}
	whoami(alice, "demo")
	w.storageCalls()
	for i := range 100 {
		if i == 50 {
			w.reload(w.settings("", ""))
		}
		assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	}
	assert.Equal(t, "storage calls", fmt.Sprint(w.storageCalls()), "[]")
}

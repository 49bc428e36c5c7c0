package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// requestKind is a request that a server may refuse, and the status under which a client then goes on.
type requestKind struct {
	name, method, body string
	status             int
}

var (
	discoverRequest = requestKind{"discover", "POST", `{"jsonrpc":"2.0","id":1,"method":"server/discover"}`, 200}
	toolRequest     = requestKind{"a tool", "POST", `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"}}`, 200}
	requestKinds    = []requestKind{
		discoverRequest, toolRequest,
		{"a list", "POST", `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`, 200},
		{"a notification", "POST", `{"jsonrpc":"2.0","method":"notifications/initialized"}`, 202},
		{"a response", "POST", `{"jsonrpc":"2.0","id":1,"result":{}}`, 202},
		{"the stream", "GET", "", 405},
		{"the end", "DELETE", "", 405},
	}
	unauthorized = testbed.Respond(http.StatusUnauthorized, "")
)

func (k requestKind) matches(r *http.Request) bool {
	method, tool := testbed.MethodOf(r)
	wantMethod, wantTool := testbed.MethodOf(httptest.NewRequest(k.method, "/", strings.NewReader(k.body)))
	return r.Method == k.method && method == wantMethod && tool == wantTool
}

func (k requestKind) from(b *testbed.Browser, name string, headers ...string) *testbed.Page {
	return assert.Must(b.Do(k.method, "/mcp/"+name, k.body, append(headers, "Content-Type", "application/json", "Accept", "application/json, text/event-stream")...))
}

func (c *stockClient) send(k requestKind) *testbed.Page {
	return k.from(c.net, c.connection, "Authorization", "Bearer "+c.access)
}

func (b *quirkBed) client() *stockClient { return signedInClient(b.t, b.g, b.person, b.name) }

// runSignedIn is runQuirks on a gateway that clients can sign in to.
func runSignedIn(t *testing.T, quirks []quirk) {
	runQuirksWith(newGateway(t), signInByHeader("")+"\n", quirks)
}

// leavesOpen has the server answer these methods without a look at the token.
func (b *quirkBed) leavesOpen(open func(method, tool string) bool) {
	b.u.Intercept(testbed.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if open(testbed.MethodOf(r)) {
			next = b.u.Open
		}
		next.ServeHTTP(w, r)
	})
}

func TestARejectedRequestIsNoVerdictOnTheGrant(t *testing.T) {
	goesOn := func(k requestKind, refusal testbed.Interceptor, renewable bool) func(*quirkBed) {
		return func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, refusal.When(k.matches))
			for range 5 {
				for _, page := range []*testbed.Page{c.send(k), k.from(b.person, b.name)} {
					answers(b.t, page, k.status)
					assert.Equal(b.t, "challenge", page.Header.Get(wwwAuth), "")
				}
				c.actsAs(b.name)
			}
			if n := b.p.Counts().Refreshes; n > 3 { // a pause may end on a slow machine
				b.t.Errorf("%d refreshes", n)
			}
			assert.Equal(b.t, "a login is wanted", b.stored().Rejecting.Recent(), false)
			assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Connected)
			c.keep(c.renew())
			for i := 0; renewable && i < 4; i++ {
				b.p.ExpireAccessTokens()
				c.actsAs(b.name)
				answers(b.t, c.send(k), k.status)
			}
		}
	}
	needsHeader := func(name, value string) func(*quirkBed) {
		return func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, unauthorized.When(discoverRequest.matches))
			b.u.Intercept(testbed.MCPPath, testbed.Respond(400, "no").When(func(r *http.Request) bool { return r.Header.Get(name) != value }))
			answers(b.t, discoverRequest.from(c.net, b.name, name, value, "Authorization", "Bearer "+c.access), 200, "takes the same token for others")
			c.keep(c.renew())
		}
	}
	quirks := []quirk{
		{"403 invalid_token", nil, goesOn(discoverRequest, testbed.Respond(403, "", wwwAuth, `Bearer error="invalid_token"`), true)},
		{"no refresh token", tokensSay("refresh_token", nil), goesOn(toolRequest, unauthorized, false)},
		{"a server that leaves its list open", nil, func(b *quirkBed) {
			b.works()
			b.leavesOpen(func(_, tool string) bool { return tool == "" })
			goesOn(toolRequest, unauthorized, true)(b)
		}},
		{"a server that leaves its list open, and knows neither discover nor GET", nil, func(b *quirkBed) {
			b.works()
			b.leavesOpen(func(method, _ string) bool { return method == "initialize" || method == "tools/list" })
			b.u.Intercept(testbed.MCPPath, unauthorized.When(func(r *http.Request) bool { return r.Method == http.MethodGet || discoverRequest.matches(r) }))
			goesOn(toolRequest, unauthorized, true)(b)
		}},
		{"a server that rejects a header's value", nil, func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, unauthorized.When(func(r *http.Request) bool { return r.Header.Get("X-MCP-Workspace") == "other" }))
			c.isRefusedPlainly(c.call("whoami", "X-MCP-Workspace", "other"), "takes the same token for others")
			c.keep(c.renew()).actsAs(b.name)
		}},
		{"a server that leaves its list open, and rejects the newest revision", nil, func(b *quirkBed) {
			b.works()
			b.leavesOpen(func(method, _ string) bool { return method == "initialize" || method == "tools/list" })
			b.u.Intercept(testbed.MCPPath, unauthorized.When(func(r *http.Request) bool { return r.Header.Get("Mcp-Protocol-Version") == "2026-07-28" }))
			goesOn(discoverRequest, unauthorized, true)(b)
		}},
		{"a token that expires just after a rejection", nil, func(b *quirkBed) {
			c := b.client()
			recovers := b.u.Intercept(testbed.MCPPath, unauthorized.When(toolRequest.matches))
			answers(b.t, c.send(toolRequest), 200, "refuses this request")
			recovers()
			b.p.ExpireAccessTokens()
			answers(b.t, c.send(toolRequest), 200, `"result"`)
		}},
		{"a server that needs a header", nil, needsHeader("X-MCP-Workspace", "a")},
		{"a server of the newest revision only", nil, needsHeader("Mcp-Protocol-Version", "2026-07-28")},
		{"the provider refuses to refresh", nil, func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, unauthorized.When(discoverRequest.matches))
			b.p.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"invalid_request"}`))
			answers(b.t, c.send(discoverRequest), 200, "refuses this request")
			c.keep(c.renew()).actsAs(b.name)
		}},
		{"the provider is down", nil, func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, unauthorized.When(discoverRequest.matches))
			b.p.Intercept(testbed.TokenPath, testbed.Respond(503, ""))
			answers(b.t, c.send(discoverRequest), 200, "refuses this request")
		}},
		{"one person on a shared account", func(b *quirkBed) { b.set("shared " + b.name) }, func(b *quirkBed) {
			manager, mallory := b.client(), b.g.person("mallory")
			b.u.Intercept(testbed.MCPPath, unauthorized.When(func(r *http.Request) bool {
				_, tool := testbed.MethodOf(r)
				return strings.HasPrefix(tool, "secret")
			}))
			for i := range 20 {
				assert.Must(mallory.CallTool(b.mcp(), fmt.Sprint("secret", i), nil))
			}
			assert.Equal(b.t, "few refreshes", b.p.Counts().Refreshes <= 3, true)
			b.p.ExpireAccessTokens()
			manager.keep(manager.renew()).actsAs(b.name)
		}},
		{"the SDK's client, where all but initialize needs an MCP session", func(b *quirkBed) {
			b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{Stateful: true})
		}, func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, unauthorized.When(func(r *http.Request) bool {
				method, _ := testbed.MethodOf(r)
				return r.Method != http.MethodPost || method != "initialize" && r.Header.Get("Mcp-Session-Id") == ""
			}))
			c.net.Header.Set("Authorization", "Bearer "+c.access)
			transport := &mcp.StreamableClientTransport{Endpoint: b.g.origin + b.mcp(), HTTPClient: c.net.Client()}
			s, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(b.t.Context(), transport, nil)
			assert.NoError(b.t, err)
			_, err = s.CallTool(b.t.Context(), &mcp.CallToolParams{Name: "whoami"})
			assert.NoError(b.t, err)
			assert.NoError(b.t, s.Close())
			c.net.Header.Del("Authorization")
			c.keep(c.renew())
		}},
	}
	for _, k := range requestKinds {
		quirks = append(quirks, quirk{k.name, nil, goesOn(k, unauthorized, true)})
	}
	runSignedIn(t, quirks)
}

func TestAServerThatRejectsEverythingLeadsToALogin(t *testing.T) {
	leads := func(k requestKind) func(*quirkBed) {
		return func(b *quirkBed) {
			c := b.client()
			recovers := b.u.Intercept(testbed.MCPPath, unauthorized)
			if k == toolRequest { // as many servers do
				b.leavesOpen(func(method, _ string) bool { return method == "initialize" })
			}
			answers(b.t, c.send(k), http.StatusUnauthorized)
			isOAuthError(b.t, c.renew(), http.StatusBadRequest, "invalid_grant")
			b.leavesOpen(func(method, _ string) bool { return method == "ping" })
			answers(b.t, assert.Must(b.person.Call(b.mcp(), "ping", nil)).Page, 200, `"result"`) // which proves nothing
			recovers()
			c.signIn(b.person).actsAs(b.name)
			assert.Equal(b.t, "logins", b.p.Counts().Exchanges, 2)
		}
	}
	quirks := []quirk{
		{"no refresh token", tokensSay("refresh_token", nil), leads(toolRequest)},
		{"no refresh token, and only calls need one", tokensSay("refresh_token", nil), func(b *quirkBed) {
			c := b.client()
			b.leavesOpen(func(_, tool string) bool { return tool == "" })
			b.p.ExpireAccessTokens()
			c.isSignedOut()
			c.signIn(b.person).actsAs(b.name)
		}},
		{"until a handshake succeeds", nil, func(b *quirkBed) {
			c := b.client()
			recovers := b.u.Intercept(testbed.MCPPath, unauthorized)
			c.isSignedOut()
			recovers()
			answers(b.t, c.send(requestKind{method: "POST", body: `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18"}}`}), 200)
			assert.Eventually(b.t, "the client may refresh", func() bool { return c.renew().Status == http.StatusOK })
		}},
	}
	for _, k := range requestKinds {
		quirks = append(quirks, quirk{k.name, nil, leads(k)})
	}
	runSignedIn(t, quirks)
}

func TestASuccessOnAnyNodeEndsTheSuspicion(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	peer := w.peer()
	peer.start(w.settings(signInByHeader(""), ""))
	alice := w.person("alice")
	c := signedInClient(t, w.gateway, alice, "demo")
	c.at(peer).actsAs("alice") // so that it has the token cached

	recovers := w.upstream.Intercept(testbed.MCPPath, unauthorized)
	c.isSignedOut()
	assert.Contains(t, assert.Must(alice.Get("/oauth/mcp/")).Body, "no longer accepted")
	recovers()
	c.at(peer).actsAs("alice")
	assert.Eventually(t, "the page is content", func() bool {
		return !strings.Contains(assert.Must(alice.Get("/oauth/mcp/")).Body, "no longer accepted")
	})
	w.provider.ExpireAccessTokens()
	c.keep(c.renew()).actsAs("alice")
}

// Some clients take any 403 as a reason to open the browser.
func TestAClientGetsNo403ThatASignInCannotMend(t *testing.T) {
	calm := func(b *quirkBed, c *stockClient, notification int, words ...string) {
		for _, k := range requestKinds {
			if k.status == http.StatusAccepted {
				k.status = notification
			}
			page := c.send(k)
			if answers(b.t, page, k.status); k.status != http.StatusAccepted {
				assert.Contains(b.t, page.Body, words...)
			}
			assert.Equal(b.t, "challenge", page.Header.Get(wwwAuth), "")
		}
	}
	relayed := func(body string, words ...string) func(*quirkBed) {
		return func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, testbed.Respond(403, body))
			calm(b, c, http.StatusAccepted, words...)
			answers(b.t, toolRequest.from(b.person, b.name), http.StatusForbidden, body)
		}
	}
	runSignedIn(t, []quirk{
		{"the server's own", nil, relayed("not your project", "status 403", "not your project")},
		{"the server's own, in JSON-RPC", nil, relayed(`{"id":null,"error":{"code":-7,"message":"no","data":[1]}}`, `{"code":-7,"message":"no","data":[1]}`)},
		{"allow", func(b *quirkBed) { b.set("allow not path /mcp/*") }, func(b *quirkBed) {
			calm(b, b.client(), http.StatusBadRequest, "may not use")
			answers(b.t, toolRequest.from(b.person, b.name), http.StatusForbidden, "may not use")
		}},
		{"a shared account that is not connected", func(b *quirkBed) { b.set("shared someone") }, func(b *quirkBed) {
			calm(b, b.client(), http.StatusBadRequest, "shared account")
		}},
		{"a scope asked for in vain", nil, func(b *quirkBed) {
			c := b.client()
			b.u.Intercept(testbed.MCPPath, testbed.Respond(403, "", wwwAuth, `Bearer error="insufficient_scope", scope="read"`))
			calm(b, c, http.StatusBadRequest, "in vain")
		}},
		{"a tool rule", func(b *quirkBed) { b.set("tools deny echo") }, func(b *quirkBed) {
			answers(b.t, b.client().send(requestKind{method: "POST", body: `{"method":"tools/call","params":{"name":"echo"}}`}), http.StatusBadRequest, "not allowed")
		}},
	})
}

func TestNoErrorHasANullID(t *testing.T) {
	t.Parallel()
	alice := newWorld(t, "", "").person("alice")
	for _, body := range []string{
		"", "not JSON", `{"method":"notifications/initialized"}`, `{"id":null,"method":"ping"}`, `[{"id":{},"method":"ping"}]`,
		`{"id":null,"method":"tools/call","params":{"_meta":{"io.modelcontextprotocol/clientCapabilities":{"elicitation":{"url":{}}}}}}`,
	} {
		page := assert.Must(alice.Do(http.MethodPost, "/mcp/demo", body))
		answers(t, page, http.StatusForbidden, `"error"`)
		assert.Lacks(t, page.Body, `"id"`)
	}
}

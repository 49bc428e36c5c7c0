package integration

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestACallersRestrictionsPassAndTheirIdentityDoesNot(t *testing.T) {
	t.Parallel()
	portal := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Mcp-User", r.Header.Get("X-User"))
		w.Header().Set("X-Mcp-Email", "alice@example.com")
	}))
	defer portal.Close()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.actor = "{owner}"
	w.site = "map {header.X-Mcp-Caller} {owner} {\ndefault {header.X-Mcp-User}\n}\nvars team {header.X-Team}"
	settings := func(passed string) string {
		return w.settings(`allow_origins https://app.test
			authenticate {
				forward_auth `+portal.URL+` {
					uri /
					copy_headers X-Mcp-User X-Mcp-Email X-Role
				}
				request_header Mcp-Seat 7
				@barred header X-Mcp-Badge none
				error @barred 401
				@intern header X-Mcp-User ivan
				request_header @intern X-MCP-Readonly true
			}
			server other $UPSTREAM {
				allow header X-Mcp-Team red
				allow header X-Plan pro
				allow vars team red
				allow header Mcp-Method ping
			}
			server plain $UPSTREAM`, "pass_headers "+passed)
	}
	w.start(settings("x-read-only, X-MCP-*\npass_headers Idempotency-Key X-Team"))
	alice := w.connected("alice")
	connect(t, alice, "plain")
	arrives := func(server, name string, more ...string) bool {
		assert.Equal(t, "caller", whoami(alice, server, append(more, name, "tools/call")...), "alice")
		requests := w.upstream.Requests(testbed.MCPPath)
		return requests[len(requests)-1].Header.Get(name) != ""
	}
	for name, want := range map[string]bool{
		"X-MCP-Readonly": true, "X-MCP-Toolsets": true, "X-MCP-Max-Tokens": true, "X-Read-Only": true, "Idempotency-Key": true, "Mcp-Method": true, "Mcp-Param-Token": true,
		"X-Other": false, "X-Mcp-User": false, "X-Mcp-Email": false, "Mcp-Seat": false, "X-Mcp-Badge": false, "X-Mcp-Team": false,
		"X-Mcp-Caller": false, "X-Team": false, "X-MCP-Token": false, "X-MCP-Api-Key": false, "X-MCP-Proxy-Auth": false, "X-MCP-Github-Authorization": false,
	} {
		assert.Equal(t, name+" arrives", arrives("demo", name), want)
	}
	assert.Equal(t, "it arrives with no setting", arrives("plain", "X-MCP-Readonly"), true)
	assert.Equal(t, "another server's pass_headers counts", arrives("plain", "X-Read-Only"), false)
	assert.Equal(t, "a hop-by-hop header arrives", arrives("demo", "X-Mcp-Hop", "Connection", "X-Mcp-Hop"), false)

	for _, name := range []string{"X-Mcp-Team", "X-Team", "X-Mcp-Badge", "X-Mcp-Readonly"} {
		assert.Contains(t, w.log(), `"header":"`+name+`","servers":["`)
	}

	// Without cookies, * allows every header.
	preflight := assert.Must(alice.Do(http.MethodOptions, "/mcp/demo", "",
		"Origin", "https://app.test", "Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "x-mcp-readonly,x-read-only"))
	assert.Contains(t, preflight.Header.Get("Access-Control-Allow-Headers"), "*")
	assert.Equal(t, "cookies are allowed", preflight.Header.Get("Access-Control-Allow-Credentials"), "")

	for want, names := range map[string][]string{
		"credential":             {"authorization", "Cookie", "Proxy-Authorization", "X-Api-Key", "X-Auth-Request-Email", "Cf-Access-Jwt-Assertion", "Private-Token", "DPoP"},
		"the connection":         {"Host", "Connection", "TE", "Transfer-Encoding", "Upgrade", "Content-Length", "X-Forwarded-For", "User-Agent"},
		"never goes to a server": {"x-mcp-user", "X-Role", "X-Plan", "X-Mcp-Badge", "Mcp-Seat"},
		"not a header's name":    {"*", "X-*", "X_Under", "X-Name:"},
	} {
		for _, name := range names {
			assert.Contains(t, w.refusal(w.caddyfile(settings(name))), "pass_headers", want)
		}
	}
}

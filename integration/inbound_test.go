package integration

import (
	"net/http"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestForeignHostsAndOriginsAreRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "allow_hosts Gateway.Internal\nallow_origins https://App.test:443/", "")
	alice := w.connected("alice")
	for _, c := range []struct {
		headers   []string
		mcp, page bool
	}{
		{[]string{"Host", "rebound.test"}, false, false},
		{[]string{"Host", "localhost.rebound.test"}, false, false},
		{[]string{"Host", "rebound.test", "Origin", "http://rebound.test"}, false, false},
		{[]string{"Origin", "https://elsewhere.test"}, false, false},
		{[]string{"Origin", "null"}, false, false},
		{[]string{"Origin", "http://127.0.0.1:1"}, false, false},
		{[]string{"Origin", "http://app.test"}, false, false},
		{[]string{"Origin", "https://app.test"}, true, false},
		{[]string{"Origin", w.origin}, true, true},
		{[]string{"Host", "LOCALHOST:80", "Origin", "http://localhost"}, true, true},
		{[]string{"Host", "[::1]:1"}, true, true},
		{[]string{"Host", "gateway.internal.:8443"}, true, true},
	} {
		for address, allowed := range map[string]bool{"POST /mcp/demo": c.mcp, "GET /oauth/mcp/": c.page} {
			method, path, _ := strings.Cut(address, " ")
			if status := assert.Must(alice.Do(method, path, "", c.headers...)).Status; (status != http.StatusForbidden) != allowed {
				t.Errorf("%s with %q: status %d", address, c.headers, status)
			}
		}
	}
	preflight := assert.Must(w.person("").Do(http.MethodOptions, "/mcp/demo", "", "Origin", "https://app.test", "Access-Control-Request-Method", "POST"))
	answers(t, preflight, http.StatusNoContent)
	assert.Equal(t, "allowed origin", preflight.Header.Get("Access-Control-Allow-Origin"), "https://app.test")
	assert.Equal(t, "credentials", preflight.Header.Get("Access-Control-Allow-Credentials"), "")
}

func TestCrossSitePostsChangeNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "allow_origins https://app.test", "")
	alice := w.connected("alice")
	for _, path := range []string{connectDemo, "/oauth/mcp/disconnect/demo"} {
		for _, headers := range [][]string{{"Origin", "https://app.test"}, {"Origin", "null"}, {"Origin", "null", "Sec-Fetch-Site", "cross-site"}, {"Origin", "null", "Sec-Fetch-Site", "none"}, {"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}} {
			answers(t, assert.Must(alice.Do(http.MethodPost, path, "", headers...)), http.StatusForbidden, "another site")
		}
	}
	answers(t, assert.Must(alice.Get("/oauth/mcp/disconnect/demo")), http.StatusOK, "Nothing has changed")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	assert.Equal(t, "authorizations", w.provider.Counts().Authorizations, 1)
}

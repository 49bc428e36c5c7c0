package integration

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestMultiTenantExample(t *testing.T) {
	t.Parallel()
	// The app takes "Authorization: TENANT USER [PLAN]" for proof.
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		proof := strings.Fields(r.Header.Get("Authorization"))
		for i, value := range proof {
			w.Header().Set([]string{"X-Tenant-Id", "X-User-Id", "X-Plan"}[i], value)
		}
		if len(proof) == 0 || r.URL.Path != "/mcp-identity" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	defer app.Close()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "product", Secret: "s"})
	w.env = []string{
		"SITE_ADDRESS=" + w.origin, "PUBLIC_URL=" + w.origin, "MCP_OAUTH_KEY_FILE=" + w.write("keys", w.keys), "APP=" + app.URL,
		"LINEAR_URL=" + w.upstream.Endpoint, "WIKI_URL=" + w.upstream.Endpoint, "SEARCH_URL=" + w.upstream.Endpoint,
		"SEARCH_ISSUER=" + w.provider.Issuer, "SEARCH_CLIENT_ID=product", "SEARCH_CLIENT_SECRET_FILE=" + w.write("secret", "s"),
	}
	w.upstream.Intercept(testbed.MCPPath, testbed.Interceptor(func(rw http.ResponseWriter, r *http.Request, _ http.Handler) {
		grant, _ := w.provider.Lookup(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		testbed.WriteJSON(rw, http.StatusOK, map[string]string{"result": grant.User})
	}).When(func(r *http.Request) bool {
		_, tool := testbed.MethodOf(r)
		return tool == "search" && r.Header.Get("Authorization") != ""
	}))
	w.startWith("{\ndefault_bind 127.0.0.1\n}\nimport " + assert.Must(filepath.Abs("../examples/multi-tenant.Caddyfile")))
	as := func(proof string) *testbed.Browser {
		b := testbed.NewBrowser(w.origin, proof)
		b.Header.Set("Authorization", proof)
		return b
	}

	connect(t, as("one alice"), "linear")
	assert.Equal(t, "her own account", whoami(as("one alice"), "linear"), "one alice")
	assert.Contains(t, whoami(as("two alice"), "linear"), "not connected")
	forged := []string{"X-Tenant-Id", "one", "X-User-Id", "alice", "X-Plan", "pro"}
	assert.Contains(t, whoami(as(""), "linear", forged...), "401")
	assert.Contains(t, whoami(as("one"), "linear", forged...), "cannot tell who you are")
	assert.Contains(t, whoami(as("two bob"), "linear", forged...), "not connected")

	connect(t, as("one owner"), "wiki")
	assert.Equal(t, "the tenant's account", string(assert.Must(as("one alice").CallTool("/mcp/wiki", "search", nil)).Result), `"one owner"`)
	assert.Contains(t, assert.Must(as("two alice").CallTool("/mcp/wiki", "search", nil)).Body, "has to be connected")
	assert.Contains(t, whoami(as("one alice"), "wiki"), "not allowed")

	assert.Equal(t, "the machine account", whoami(as("two bob pro"), "search"), "product")
	assert.Contains(t, whoami(as("one alice"), "search", forged...), "may not use")
	assert.Eventually(t, "the access log has the call", func() bool {
		return slices.Contains(logged(w.log(), "http.log.access", "tenant", "actor", "server", "tool"), "two bob search whoami")
	})
	assert.Contains(t, w.manage(0, "remove", "--actor", "alice", "--tenant", "one"), "disconnected: 1")
	assert.Contains(t, w.manage(1, "remove", "--actor", "alice"), "tenant is required")
}

package mcpoauth

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/filestorage"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// TestMainJob runs Caddy in this process. The tests in integration have a process each.
func TestMainJob(t *testing.T) {
	provider := testbed.NewProvider(testbed.ProviderOptions{})
	defer provider.Close()
	server := testbed.NewUpstream(provider, testbed.UpstreamOptions{})
	defer server.Close()
	address := fmt.Sprint("127.0.0.1:", testbed.FreePort())
	load := caddyLoader(t, address, fmt.Sprintf(`mcp_oauth {
		public_url http://%s
		encryption_key %s
		actor {header.X-User}
		server demo %s
	}`, address, seal.NewKey(), server.Endpoint))
	load()

	alice := testbed.NewBrowser("http://"+address, "alice")
	alice.Header.Set("X-User", "alice")
	whoami := func() *testbed.Reply { return assert.Must(alice.CallTool("/mcp/demo", "whoami", nil)) }
	status := func() string {
		return assert.Must(alice.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).Body
	}

	link := whoami().ConnectURL()
	assert.Equal(t, "the link", link, "http://"+address+"/oauth/mcp/connect/demo")
	assert.Contains(t, status(), `"status":"disconnected"`)

	assert.Equal(t, "the page after the login", assert.Must(alice.Get(link)).Status, http.StatusOK)
	assert.Contains(t, status(), `"status":"connected"`)
	assert.Equal(t, "caller", whoami().Text(), "alice")

	provider.ExpireAccessTokens()
	assert.Equal(t, "caller after a rejection", whoami().Text(), "alice")

	load()
	assert.Equal(t, "caller after a reload", whoami().Text(), "alice")

	assert.NoError(t, caddy.Stop())
	load()
	assert.Equal(t, "caller after a restart", whoami().Text(), "alice")

	assert.Equal(t, "the disconnect", assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")).Status, http.StatusNoContent)
	assert.Equal(t, "the link after it", whoami().ConnectURL(), link)
	counts := provider.Counts()
	counts.Discoveries = 0
	assert.Equal(t, "the provider's counts", counts, testbed.Counts{Registrations: 1, Authorizations: 1, Exchanges: 1, Refreshes: 1, Revocations: 2})
}

// caddyLoader returns a function that starts or reloads Caddy with one site.
func caddyLoader(t *testing.T, address, site string) (load func()) {
	home := t.TempDir()
	t.Setenv("XDG_DATA_HOME", home)
	config, _, err := caddyfile.Adapter{ServerType: httpcaddyfile.ServerType{}}.Adapt(fmt.Appendf(nil, `{
		admin off
		persist_config off
		default_bind 127.0.0.1
		storage file_system %q
		log {
			level error
		}
	}
	http://%s {
		%s
	}`, home, address, site), nil)
	assert.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, caddy.Stop()) })
	return func() {
		assert.NoError(t, caddy.Load(config, true))
		// Caddy closes the old listener a moment later, and with it any connection that it has just taken.
		assert.Eventually(t, "the old listener has closed", func() bool { return testbed.Listeners(address) <= 1 })
		testbed.CloseIdleConnections()
	}
}

// provisioned returns a handler with one server, outside a running Caddy. Its storage is in dir.
func provisioned(t testing.TB, dir, keys string, server *Server) *Handler {
	h := &Handler{PublicURL: "http://localhost", EncryptionKeys: []string{keys}, Actor: "{person}", Servers: []*Server{server}}
	assert.NoError(t, h.Provision(assert.Must(caddy.ProvisionContext(&caddy.Config{
		Logging:    &caddy.Logging{Logs: map[string]*caddy.CustomLog{"default": {BaseLog: caddy.BaseLog{Level: "ERROR"}}}},
		StorageRaw: caddyconfig.JSONModuleObject(filestorage.FileStorage{Root: dir}, "module", "file_system", nil),
	}))))
	t.Cleanup(func() { assert.NoError(t, h.Cleanup()) })
	return h.shell.working.Load()
}

func TestReloadingAStoppingConfigsKeysLeavesTheNextOnesAlone(t *testing.T) {
	dir, oldKey := t.TempDir(), seal.NewKey()
	stopping := provisioned(t, dir, oldKey, &Server{Name: "demo", URL: "http://127.0.0.1:1/mcp"})
	gateways := loadedGateways()
	next := provisioned(t, dir, seal.NewKey()+" "+oldKey, &Server{Name: "demo", URL: "http://127.0.0.1:1/mcp"})
	stopping.store.retire()
	want := next.store.Keys().First()

	const path = "/mcp-oauth/reload-keys"
	routes, reply := admin.Routes(func() []*admin.Gateway { return gateways }), httptest.NewRecorder()
	route := routes[slices.IndexFunc(routes, func(r caddy.AdminRoute) bool { return r.Pattern == path })]
	assert.NoError(t, route.Handler.ServeHTTP(reply, httptest.NewRequest(http.MethodPost, path, nil)))
	assert.Contains(t, reply.Body.String(), `"gateways":1`)
	assert.Equal(t, "the key that seals", next.store.Keys().First(), want)
}

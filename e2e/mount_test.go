package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func TestStockClientsFindAGatewayUnderAPath(t *testing.T) {
	for name, mount := range map[string]struct {
		site  string
		proxy func(http.Handler) http.Handler // in front of Caddy; it passes only /gw/*
	}{
		"handle":            {site: "handle /gw/* {\nmcp_oauth %s\n}"},
		"handle_path":       {site: "handle_path /gw/* {\nmcp_oauth %s\n}\nrespond app"},
		"matcher":           {site: "mcp_oauth /gw/* %s"},
		"a proxy":           {"mcp_oauth %s", func(h http.Handler) http.Handler { return h }},
		"a stripping proxy": {"rewrite * /gw{uri}\nmcp_oauth %s", func(h http.Handler) http.Handler { return http.StripPrefix("/gw", h) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			provider := testbed.NewProvider(testbed.ProviderOptions{})
			t.Cleanup(provider.Close)
			server := testbed.NewUpstream(provider, testbed.UpstreamOptions{})
			t.Cleanup(server.Close)
			addr := rig.Addr()
			gateway := "http://" + addr + "/gw"
			if mount.proxy != nil {
				mux := http.NewServeMux()
				mux.Handle("/gw/", mount.proxy(relay(func() string { return addr })))
				gateway = serve(t, httptest.NewServer(mux)) + "/gw"
			}
			block := fmt.Sprintf("{\npublic_url %s\nencryption_key %s\n%sauthorization_server\nserver demo %s\n}", gateway, rig.Key, basicAuth(t), server.Endpoint)
			rig.StartCaddy(t, "http://:"+rig.Port(addr)+" {\n"+fmt.Sprintf(mount.site, block)+"\n}")

			alice := testbed.NewBrowser(gateway, "alice")
			alice.SetBasicAuth("alice", password)
			for _, kind := range streamableClients {
				call := application{url: gateway + "/mcp/demo", open: alice.Until}.start(t, kind)
				if user, err := call(&mcp.CallToolParams{Name: "whoami"}); err != nil || user != "alice" {
					t.Errorf("%s: got %q, %v", kind, user, err)
				}
			}
		})
	}
}

package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// fitsWindows checks the length of what a client keeps in Windows' credential store.
func (c *stockClient) fitsWindows(secret any) {
	c.t.Helper()
	stored := assert.Must(json.Marshal(map[string]any{
		"server_name": c.connection, "url": c.net.Gateway + "/mcp/" + c.connection, "issuer": c.net.Gateway,
		"client_id": c.id, "client_secret": secret, "expires_at": 1800000000000,
		"token_response": map[string]any{"access_token": c.access, "token_type": "bearer", "expires_in": 3600, "refresh_token": c.refresh, "scope": "mcp"},
	}))
	if len(stored) >= 1280 {
		c.t.Errorf("%d characters to store, with a client ID of %d and an access token of %d", len(stored), len(c.id), len(c.access))
	}
}

func TestTokensFitAClientsStore(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.publicURL += "/" + strings.Repeat("long-path-", 5)
	long := strings.Repeat("x", 1400)
	settings := func(rule string) string {
		return w.settings(`authorization_server
			tenant {header.X-Tenant}
			authenticate {
				request_header X-User {header.X-User}
				request_header X-Tenant {header.X-Tenant}
				request_header X-Group staff
				request_header X-Groups `+long+`,staff
			}
			server unruled $UPSTREAM
			server reads-all $UPSTREAM {
				allow header X-Groups *,staff
			}`, rule)
	}
	w.start(settings("allow header X-Group staff"))
	peer := w.peer()
	peer.start(settings("allow header X-Group staff"))
	member := func(actor, tenant string) *testbed.Browser {
		b := w.person(actor)
		b.Header.Set("X-Tenant", tenant)
		b.User = "user"
		return b
	}
	alice, longest := member("alice", "acme"), member(strings.Repeat("<", 1024), strings.Repeat("é", 512))

	for _, person := range []*testbed.Browser{alice, longest} {
		for _, name := range []string{"demo", "unruled", "reads-all"} {
			c := signedInClient(t, w.gateway, person, name)
			c.fitsWindows(nil)
			c.at(peer).actsAs("user")
			c.keep(c.renew()).fitsWindows(nil)
			c.at(peer).actsAs("user")
			peer.storageCalls()
			c.at(peer).actsAs("user")
			assert.Equal(t, "storage calls of a warm request", fmt.Sprint(peer.storageCalls()), "[]")
		}
	}

	// A token that only refers to its approval is for one connection, and ends with it.
	c := signedInClient(t, w.gateway, longest, "reads-all")
	elsewhere := c.at(peer)
	elsewhere.connection = "unruled"
	elsewhere.isChallenged(elsewhere.call("whoami"), http.StatusUnauthorized, "invalid_token")
	peer.breakStorage(storageDown)
	answers(t, c.at(peer).call("whoami").Page, http.StatusServiceUnavailable)
	peer.breakStorage(storageWorks)
	answers(t, c.post("revoke", "token", c.access), http.StatusOK)
	c.isSignedOut()
	c.at(peer).isSignedOut()

	var ports, sites []string
	for i := range 40 {
		ports = append(ports, fmt.Sprintf("http://127.0.0.1:%d/callback", 33400+i))
	}
	for i := range 10 {
		sites = append(sites, fmt.Sprintf("https://editor.example/%d/%s", i, long[:150]))
	}
	for _, uris := range [][]string{ports, sites, {"https://editor.example/" + long}} {
		c := unregisteredClient(t, w.gateway, "reads-all")
		reply := c.register(fmt.Sprintf(`{"client_name":%q,"token_endpoint_auth_method":"client_secret_post","redirect_uris":%s}`,
			strings.Repeat("編集", 50), assert.Must(json.Marshal(uris))))
		assert.Equal(t, "registered", fmt.Sprint(reply["redirect_uris"]), fmt.Sprint(uris))
		for _, c.redirect = range uris {
			answers(t, c.ask(longest), http.StatusOK, "編集編集", c.redirect)
		}
		answers(t, c.ask(longest, "redirect_uri", c.redirect+"x"), http.StatusBadRequest, "not one that the client registered")
		c.keep(c.redeem(c.code(longest), "client_secret", reply["client_secret"].(string))).actsAs("user")
		c.fitsWindows(reply["client_secret"])
	}

	// A later rule sees the header that a token has left out.
	c = signedInClient(t, w.gateway, alice, "demo")
	w.reload(settings("allow not header X-Groups *,staff"))
	c.isRefusedPlainly(c.call("whoami"), "may not use")
	w.reload(settings("allow header X-Groups *,staff"))
	c.actsAs("user")
}

package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// The provider and the server are careless here: they echo what they are sent.
func TestNoSecretIsLoggedShownOrStoredInTheClear(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	var shown strings.Builder
	sso := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-User") == "" {
			http.Error(rw, fmt.Sprint(r.URL, r.Header), http.StatusUnauthorized)
		}
	}))
	defer sso.Close()
	const clientSecret, urlKey = "the-client-secret", "the-key-in-the-url"
	w.provider.AddClient(testbed.Client{ID: "static", Secret: clientSecret, RedirectURIs: []string{w.publicURL + "/oauth/mcp/callback/static"}})
	// Caddy's debug log prints the config, so secrets belong in placeholders.
	key := w.keys
	w.env, w.keys = []string{"KEY=" + key, "CLIENT_SECRET=" + clientSecret, "URL_KEY=" + urlKey}, "{env.KEY}"
	w.global = "metrics\nservers {\ntrace\n}"
	w.start(w.settings(`
		authenticate {
			forward_auth `+sso.URL+` {
				uri /check
			}
			request_header X-User {header.X-User}
			@broken header X-User broken
			error @broken 500
		}
		server static $UPSTREAM?key={env.URL_KEY} {
			issuer $ISSUER
			client_id static
			client_secret {env.CLIENT_SECRET}
		}`, ""))
	show := func(page *testbed.Page, err error) {
		assert.NoError(t, err)
		fmt.Fprintln(&shown, page.Header, page.Body)
	}
	echo := func(status int) testbed.Interceptor {
		return func(rw http.ResponseWriter, r *http.Request, _ http.Handler) {
			testbed.WriteJSON(rw, status, map[string]string{"error": "invalid_request", "error_description": fmt.Sprint(testbed.Form(r), r.Header)})
		}
	}
	for _, name := range []string{"demo", "static"} {
		alice := w.person("alice")
		call := func() { show(alice.Do(http.MethodPost, "/mcp/"+name, `{"jsonrpc":"2.0","id":1,"method":"ping"}`)) }
		callback := assert.Must(alice.UntilCallback("/oauth/mcp/connect/" + name))
		for _, other := range []string{"", "broken", "bob"} {
			show(w.person(other).Get(callback))
		}
		show(alice.Get(callback + "&code=again"))
		show(alice.Do(http.MethodGet, callback, "", "Host", "rebound.test"))
		show(alice.Do(http.MethodPost, callback, ""))
		show(alice.Get(strings.Replace(callback, "callback/"+name, "callback/removed", 1)))
		w.breakStorage(storageDown)
		show(alice.Get(callback))
		w.breakStorage(storageWorks)
		w.provider.Intercept(testbed.TokenPath, echo(http.StatusBadRequest).Times(1))
		show(alice.Get(callback))

		show(alice.Get("/oauth/mcp/connect/" + name))
		assert.Equal(t, "caller", whoami(alice, name), "alice")
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "caller after a refresh", whoami(alice, name), "alice")
		remove := w.upstream.Intercept(testbed.MCPPath, func(rw http.ResponseWriter, r *http.Request, _ http.Handler) {
			conn, _, _ := http.NewResponseController(rw).Hijack()
			fmt.Fprintf(conn, "%s\r\n\r\n", r.Header.Get("Authorization"))
			conn.Close()
		})
		call()
		remove()
		remove = w.upstream.Intercept(testbed.MCPPath, echo(http.StatusUnauthorized))
		w.provider.Intercept(testbed.TokenPath, echo(http.StatusInternalServerError).Times(1))
		call()
		remove()
	}
	w.provider.Intercept(testbed.RevokePath, echo(http.StatusBadRequest))
	assert.Must(w.person("bob").UntilCallback(connectDemo))
	show(w.adminCall(http.MethodGet, "/mcp-oauth/connections", ""), nil)
	show(w.adminCall(http.MethodGet, "/metrics", ""), nil)
	stored := fmt.Sprintf("%s", w.stored())
	show(w.person("alice").Do(http.MethodPost, "/oauth/mcp/disconnect/static", ""))
	w.stop()

	secrets := append(w.provider.Secrets(), clientSecret, urlKey, key)
	for _, r := range w.provider.Requests("/*") {
		for _, value := range []string{r.Form.Get("state"), r.Form.Get("code"), r.Form.Get("code_verifier")} {
			if value != "" {
				secrets = append(secrets, value, url.QueryEscape(value))
			}
		}
	}
	assert.Contains(t, w.log(), `"handled request"`, `"level":"debug"`, `"module":{`)
	assert.Lacks(t, w.log(), secrets...)
	assert.Lacks(t, shown.String(), secrets...)
	assert.Lacks(t, stored, append(secrets, "alice", w.provider.Issuer)...)
	for key := range w.stored() {
		if !regexp.MustCompile(`^mcp_oauth/v1/(bell|bells/..|witnesses/[a-z]{4}|[0-9a-f/]+\.count|[0-9a-f/]+/g[0-9a-z.]+)$`).MatchString(key) {
			t.Errorf("the key %s is not made of hashes", key)
		}
	}
}

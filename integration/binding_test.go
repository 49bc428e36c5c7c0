package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestActorsAndTenantsNeverShareAToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "tenant {header.X-Tenant}", "")
	var people []*testbed.Browser
	for i, who := range []record.Identity{
		{Tenant: "one", Actor: "alice"}, {Tenant: "one", Actor: "bob"}, {Tenant: "two", Actor: "alice"}, {Tenant: "one", Actor: "Alice"}, {Tenant: "on", Actor: "ealice"},
		{Tenant: "one", Actor: "../alice"}, {Tenant: "one/alice", Actor: "x"}, {Tenant: "one", Actor: "{env.HOME}"}, {Tenant: "one", Actor: "ålice <b>"},
	} {
		b := w.person(fmt.Sprint("user", i))
		b.Header.Set("X-Tenant", who.Tenant)
		b.Header.Set("X-User", who.Actor)
		assert.Contains(t, whoami(b, "demo"), "have not connected")
		connect(t, b, "demo")
		people = append(people, b)
	}
	w.provider.ExpireAccessTokens()
	var calls sync.WaitGroup
	for range 10 {
		for _, b := range people {
			calls.Go(func() {
				if got := whoami(b, "demo"); got != b.User {
					t.Errorf("%s was served as %s", b.User, got)
				}
			})
		}
	}
	calls.Wait()
	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, len(people))
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 1)
}

func TestThereIsNoAnonymousSession(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	for _, c := range []struct{ actor, tenant, blamed string }{
		{"", "", "actor"},
		{"{header.X-Missing}", "", "actor"},
		{"{no.such.placeholder}", "", "actor"},
		{"user-{header.X-Missing}", "", "actor"},
		{"{header.X-User}", "tenant {header.X-Missing}", "tenant"},
		{"{header.X-User}", "tenant {no.such.placeholder}", "tenant"},
	} {
		if w.actor = c.actor; w.process == nil {
			w.start(w.settings(c.tenant, ""))
		} else {
			w.reload(w.settings(c.tenant, ""))
		}
		b := w.person("alice")
		answers(t, assert.Must(b.CallTool("/mcp/demo", "whoami", nil)).Page, http.StatusForbidden, "its "+c.blamed)
		for _, path := range []string{"", "connect/demo", "callback/demo?state=demo.x&code=y"} {
			answers(t, assert.Must(b.Get("/oauth/mcp/"+path)), http.StatusForbidden, "its "+c.blamed)
		}
		answers(t, assert.Must(b.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusForbidden)
		answers(t, assert.Must(b.Get("/oauth/mcp/client/demo.json")), http.StatusOK, w.publicURL+"/oauth/mcp/callback/demo")
	}
	assert.Equal(t, "requests upstream", len(w.upstream.Requests("/*")), 0)
}

func TestAChangedBindingDoesNotReuseAToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.connected("alice")
	other := testbed.NewProvider(testbed.ProviderOptions{})
	defer other.Close()
	origin, endpoint := w.origin, w.upstream.Endpoint
	for _, c := range []struct {
		name, publicURL, server string
		reused                  bool
	}{
		{"path", origin, endpoint + "/", false},
		{"query", origin, endpoint + "?team=2", false},
		{"case of the path", origin, strings.Replace(endpoint, "/mcp", "/MCP", 1), false},
		{"host", origin, strings.Replace(endpoint, "127.0.0.1", "localhost", 1), false},
		{"callback", origin + "/gateway", endpoint, false},
		{"issuer", origin, endpoint + " {\nissuer " + other.Issuer + "\n}", false},
		{"case of the scheme", strings.Replace(origin, "http", "HTTP", 1) + "/", strings.Replace(endpoint, "http", "HTTP", 1), true},
		{"the same issuer, pinned", origin, endpoint + " {\nissuer " + w.provider.Issuer + "/\n}", true},
	} {
		w.publicURL = c.publicURL
		w.reload("server demo " + c.server)
		w.publicURL = strings.ToLower(c.publicURL)
		before, alice := len(w.upstream.Requests("/*")), w.person("alice")
		assert.Equal(t, c.name+": served", whoami(alice, "demo") == "alice", c.reused)
		assert.Equal(t, c.name+": connected", statusOf(alice, "demo") == session.Connected, c.reused)
		for _, r := range w.upstream.Requests("/*")[before:] {
			assert.Equal(t, c.name+": sent a token", r.Header.Get("Authorization") != "", c.reused)
		}
	}
	assert.Equal(t, "requests at the other provider", len(other.Requests("/*")), 0)
}

func TestAConfiguredClientNeverReachesStorage(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	client := testbed.Client{ID: "static-client", Secret: "first-secret", RedirectURIs: []string{w.publicURL + "/oauth/mcp/callback/demo"}}
	w.provider.AddClient(client)
	settings := func(secret string) string {
		return w.settings("", "issuer $ISSUER\nclient_id static-client\nclient_secret "+secret)
	}
	w.start(settings(client.Secret))
	alice := w.connected("alice")
	assert.Must(alice.UntilCallback("/oauth/mcp/connect/demo")) // a pending login too
	client.Secret = "second-secret"
	w.provider.AddClient(client)
	w.provider.ExpireAccessTokens()

	// The old secret is refused, which must not cost the grant.
	assert.Contains(t, whoami(alice, "demo"), "invalid_client", "/oauth/mcp/connect/demo")
	w.reload(settings(client.Secret))
	assert.Equal(t, "caller with the new secret", whoami(alice, "demo"), "alice")

	records := w.recordsOf(record.Identity{Actor: "alice"}.HolderID())
	assert.Equal(t, "records", len(records), 1)
	assert.Lacks(t, string(assert.Must(json.Marshal(records))), "static-client", "first-secret", "second-secret")
	assert.Equal(t, "registrations stored", len(w.recordsOf(record.Nobody)), 0)

	w.reload(w.settings("", "issuer $ISSUER\nclient_id another-client"))
	assert.Equal(t, "status under another client", statusOf(alice, "demo"), session.Disconnected)
}

func TestProvidersDocumentsAreStoredWhole(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for path, field := range map[string]string{testbed.MetadataPath: "x_metadata", testbed.RegisterPath: "x_client", testbed.TokenPath: "x_token"} {
		w.provider.Intercept(path, testbed.EditJSON(func(doc map[string]any) { doc[field] = map[string]any{"n": []int{1}} }).Times(1))
	}
	alice := w.connected("alice")
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	g := assert.Must(session.Part.In(w.sessionOf("alice", "demo").Record)).Grant
	assert.Equal(t, "issuer", g.Provider.Issuer, w.provider.Issuer)
	for _, kept := range []json.RawMessage{g.Provider.Metadata["x_metadata"], g.Client.Registration["x_client"], g.Reply["x_token"]} {
		assert.Equal(t, "an unknown field", string(kept), `{"n":[1]}`)
	}
}

func TestKeys(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, old, next := w.connected("alice"), w.keys, seal.NewKey()
	before := w.stored()

	w.keys = next
	w.reload(w.settings("", ""))
	answers(t, assert.Must(alice.CallTool("/mcp/demo", "whoami", nil)).Page, http.StatusInternalServerError, "not in encryption_key")
	answers(t, assert.Must(alice.Get("/oauth/mcp/connect/demo")), http.StatusInternalServerError, "not in encryption_key")
	answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/connect/demo", "")), http.StatusInternalServerError)
	assert.Equal(t, "storage untouched", maps.EqualFunc(before, w.stored(), bytes.Equal), true)

	w.keys = next + " " + old
	w.reload(w.settings("", ""))
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller with both keys", whoami(alice, "demo"), "alice")

	w.keys = next
	w.reload(w.settings("", ""))
	assert.Equal(t, "caller once a refresh has resealed the record", whoami(alice, "demo"), "alice")

	w.keys = old
	w.reload(w.settings("", ""))
	answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
	assert.Equal(t, "status after disconnecting an unreadable record", statusOf(alice, "demo"), session.Disconnected)
}

func TestARecordOpensOnlyInItsOwnPlace(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.connected("alice")
	bob := w.connected("bob")
	w.put(w.sessionOf("bob", "demo").key, w.stored()[w.sessionOf("alice", "demo").key])
	w.stop()
	w.start(w.settings("", ""))
	assert.Contains(t, whoami(bob, "demo"), "500", "belongs elsewhere")
}

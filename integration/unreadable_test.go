package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const pruneAdvice = "`caddy mcp-oauth prune --unreadable`"

// truncate damages records while the gateway is stopped, so that it has none of them cached.
func (g *gateway) truncate(settings string, size int64, records ...*storedRecord) {
	g.kill()
	for _, r := range records {
		assert.NoError(g.t, os.Truncate(filepath.Join(g.storage, r.key), size))
	}
	g.start(settings)
}

// startsSession initializes at a shared server, which takes the signing key.
func startsSession(t *testing.T, b *testbed.Browser, name string) (id string) {
	t.Helper()
	reply := assert.Must(b.Call("/mcp/"+name, "initialize", map[string]any{"protocolVersion": "2025-06-18"}))
	answers(t, reply.Page, http.StatusOK, "serverInfo")
	return reply.Header.Get("Mcp-Session-Id")
}

func TestTheGatewaysOwnRecordsAreNoDeadEnd(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{Stateful: true})
	settings := w.settings("server team $UPSTREAM {\nshared alice\n}", "")
	w.start(settings)
	alice := w.connected("alice")
	connect(t, alice, "team")
	startsSession(t, alice, "team")
	registration := func(server string) *storedRecord {
		return w.recordAt(session.RegistrationID(w.provider.Issuer, w.publicURL+"/oauth/mcp/callback/"+server))
	}
	w.truncate(settings, 20, registration("demo"), registration("team"), w.recordAt(binding.KeyID(w.publicURL)))

	for _, name := range []string{"bob", "carol"} {
		assert.Equal(t, name, statusOf(w.connected(name), "demo"), session.Connected)
	}
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 3)
	id := startsSession(t, alice, "team")
	answers(t, assert.Must(alice.Call("/mcp/team", "ping", nil, "Mcp-Session-Id", id)).Page, http.StatusOK, "result")

	w.finishes("reset-client?server=typo", "not_found:1 unreadable_kept:2")
	w.finishes("reset-client?server=demo", "reset:2 unreadable_kept:1") // and its stand-in
	w.finishes("reset-client?server=team", "reset:1")
	w.connected("dave")
	assert.Equal(t, "registrations after the reset", w.provider.Counts().Registrations, 4)
	w.finishes("reset-signing-key", "reset:1")
	answers(t, assert.Must(alice.Call("/mcp/team", "ping", nil, "Mcp-Session-Id", id)).Page, http.StatusNotFound)
	assert.Equal(t, "unreadable records", w.listing("status=unreadable"), "")
}

func TestTheAdviceAfterALostKeyWorks(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob, lost := w.connected("alice"), w.connected("bob"), w.keys
	w.connected("carol")
	w.keys = seal.NewKey()
	w.reload(w.settings("", ""))

	assert.Contains(t, whoami(alice, "demo"), "restore the key", "disconnect it at "+w.publicURL+"/oauth/mcp/ and connect again")
	answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
	connect(t, alice, "demo")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	w.finishes("disconnect?actor=carol&server=demo", "unreadable_deleted:1") // her token is not revoked

	// Nothing else was destroyed.
	w.keys += " " + lost
	w.reload(w.settings("", ""))
	assert.Equal(t, "who waited for the key", whoami(bob, "demo"), "bob")
	assert.Equal(t, "registrations kept", len(w.recordsOf(record.Nobody)), 2)
}

func TestTheAdviceOnADamagedRecordWorks(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "machine", Secret: "for-tests-only"})
	settings := w.settings(signInByHeader("")+"server machine $UPSTREAM {\ngrant client_credentials\nissuer $ISSUER\nclient_id machine\nclient_secret for-tests-only\n}", "")
	w.start(settings)
	alice, bob := w.person("alice"), w.person("bob")
	hers, his := signedInClient(t, w.gateway, alice, "demo"), signedInClient(t, w.gateway, bob, "demo")
	machine := whoami(alice, "machine")
	w.truncate(settings, 0, w.personOf("alice"), w.sessionOf("bob", "demo"), w.sessionOf("", "machine"))

	for _, message := range []string{his.call("whoami").Body, his.renew().Body, textOf(his.ask(bob)), textOf(assert.Must(bob.Get("/oauth/mcp/")))} {
		assert.Contains(t, message, "disconnect it at")
		assert.Lacks(t, message, "restore the key")
	}
	assert.Equal(t, "revocation", assert.Must(bob.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")).Header.Get("Mcp-Oauth-Revocation"), "failed")
	his.signIn(bob).actsAs("bob")

	hers.isDenied(press(t, alice, hers.ask(alice), "Cancel and tell the client"))

	// No disconnect clears a person's own record or a machine token.
	for _, message := range []string{
		hers.renew().Body, textOf(hers.ask(alice)), textOf(assert.Must(alice.Get("/oauth/mcp/connect/demo@work"))),
		textOf(assert.Must(alice.Get("/oauth/mcp/"))), whoami(alice, "machine"),
	} {
		assert.Contains(t, message, pruneAdvice)
		assert.Lacks(t, message, "disconnect it", "restore the key")
	}
	w.manage(0, strings.Fields(strings.Trim(pruneAdvice, "`"))[2:]...)
	hers.isSignedOut()
	hers.signIn(alice).actsAs("alice")
	connect(t, alice, "demo@work")
	assert.Equal(t, "the machine", whoami(alice, "machine"), machine)
}

func TestReloadKeysIsAllOrNothing(t *testing.T) {
	t.Parallel()
	w, key := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), seal.NewKey()
	w.keys = "{file." + w.write("first", key) + "}"
	w.site = fmt.Sprintf("mcp_oauth {\npublic_url %s/second\nencryption_key {file.%s}\n%s\n}", w.origin, w.write("second", key), w.settings("", ""))
	w.start(w.settings("", ""))
	alice := w.connected("alice")

	w.write("first", seal.NewKey())
	w.write("second", "half a ke")
	assert.Contains(t, w.manage(1, "reload-keys"), w.origin+"/second", "unchanged")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")

	w.write("second", key)
	w.finishes("reload-keys", "gateways:2")
	assert.Contains(t, whoami(alice, "demo"), "not in encryption_key")
}

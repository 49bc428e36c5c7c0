package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func inTenant(g *gateway, tenant, actor string) *testbed.Browser {
	b := g.person(actor)
	b.Header.Set("X-Tenant", tenant)
	return b
}

func TestSharedAccount(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "tenant {header.X-Tenant}", "shared alice carol")
	alice, bob, carol := inTenant(w.gateway, "one", "alice"), inTenant(w.gateway, "one", "bob"), inTenant(w.gateway, "one", "carol")
	assert.Contains(t, whoami(bob, "demo"), "Ask someone who manages it")
	answers(t, assert.Must(bob.Get("/oauth/mcp/connect/demo")), http.StatusForbidden, "shared account")
	answers(t, assert.Must(alice.Get("/oauth/mcp/connect/demo@work")), http.StatusNotFound)

	callback := assert.Must(alice.UntilCallback("/oauth/mcp/connect/demo"))
	answers(t, assert.Must(bob.Get(callback)), http.StatusForbidden)
	answers(t, assert.Must(carol.Get(callback)), http.StatusBadRequest, "someone else's")
	answers(t, assert.Must(alice.Get(callback)), http.StatusOK)
	assert.Equal(t, "the account that bob uses", whoami(bob, "demo"), "alice")
	assert.Equal(t, "his status", statusOf(bob, "demo"), session.Connected)
	assert.Lacks(t, assert.Must(bob.Get("/oauth/mcp/")).Body, "<form")
	assert.Contains(t, whoami(inTenant(w.gateway, "two", "alice"), "demo"), "not connected")

	answers(t, assert.Must(bob.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusForbidden)
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "after a refresh", whoami(bob, "demo"), "alice")
	answers(t, assert.Must(carol.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
	assert.Contains(t, whoami(bob, "demo"), "has to be connected")
}

func TestMachineAccounts(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	key := assert.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	w.provider.AddClient(testbed.Client{ID: "secret", Secret: "the-machine-secret"})
	w.provider.AddClient(testbed.Client{ID: "key", PublicKey: key.Public()})
	w.env = []string{"SECRET=the-machine-secret", "WRONG=mistyped"}
	machine := func(name, id, proof string) string {
		return "server " + name + " $UPSTREAM {\ngrant client_credentials\nissuer $ISSUER\nclient_id " + id + "\n" + proof + "\n}\n"
	}
	w.start(w.settings(machine("secret", "secret", "client_secret {env.SECRET}")+machine("wrong", "secret", "client_secret {env.WRONG}")+
		machine("key", "key", "private_key {file."+w.write("key.pem", string(assert.Must(certmagic.PEMEncodePrivateKey(key))))+"}"), ""))
	alice, bob := w.person("alice"), w.person("bob")

	for _, name := range []string{"secret", "key"} {
		before := w.provider.Counts().ClientCredentials
		assert.Equal(t, "alice's client", whoami(alice, name), name)
		assert.Equal(t, "bob's client", whoami(bob, name), name)
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "after a rejection", whoami(bob, name), name)
		assert.Equal(t, "tokens fetched", w.provider.Counts().ClientCredentials-before, 2)
		assert.Equal(t, "status", statusOf(alice, name), session.Connected)
		answers(t, assert.Must(alice.Get("/oauth/mcp/connect/"+name)), http.StatusBadRequest, "machine token")
		answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/"+name, "")), http.StatusBadRequest, "machine token")
	}
	asked := len(w.provider.Requests(testbed.TokenPath))
	for range 5 {
		reply := assert.Must(alice.CallTool("/mcp/wrong", "whoami", nil))
		answers(t, reply.Page, http.StatusBadGateway, "invalid_client")
		assert.Equal(t, "a link", reply.ConnectURL(), "")
	}
	if tries := len(w.provider.Requests(testbed.TokenPath)) - asked; tries >= 5 {
		t.Errorf("a wrong secret was sent %d times", tries)
	}
	assert.Lacks(t, w.log(), w.provider.Secrets()...)
}

func TestSharedSessionsBelongToTheirCaller(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{Stateful: true})
	w.provider.AddClient(testbed.Client{ID: "machine", Secret: "s"})
	settings := w.settings("tenant {header.X-Tenant}\nserver machine $UPSTREAM {\ngrant client_credentials\nissuer $ISSUER\nclient_id machine\nclient_secret s\n}", "shared alice")
	w.start(settings)
	other := w.peer()
	other.start(settings)
	alice, bob := inTenant(w.gateway, "one", "alice"), inTenant(w.gateway, "one", "bob")
	connect(t, alice, "demo")
	begin := func(b *testbed.Browser, name string) string {
		return assert.Must(b.Call("/mcp/"+name, "initialize", map[string]any{
			"protocolVersion": "2025-11-25", "capabilities": struct{}{}, "clientInfo": map[string]string{"name": "test", "version": "1"},
		})).Header.Get(sessionHeader)
	}

	for name, user := range map[string]string{"demo": "alice", "machine": "machine"} {
		hers, his := begin(alice, name), begin(bob, name)
		assert.Equal(t, "her session, on another node", whoami(alice.Via(other.origin), name, sessionHeader, hers), user)
		bare, _, _ := strings.Cut(hers, ".")
		_, hisTag, _ := strings.Cut(his, ".")

		sent := len(w.upstream.Requests("*"))
		for _, method := range mcpMethods {
			for _, id := range []string{hers, bare, bare + "." + hisTag} {
				answers(t, assert.Must(bob.Do(method, "/mcp/"+name, "", sessionHeader, id)), http.StatusNotFound, "someone else's")
			}
			answers(t, assert.Must(inTenant(w.gateway, "two", "alice").Do(method, "/mcp/"+name, "", sessionHeader, hers)), http.StatusNotFound)
		}
		assert.Equal(t, "requests sent on", len(w.upstream.Requests("*")), sent)

		// Some servers read an underscore in a header's name as a hyphen.
		whoami(bob, name, "Mcp-Session_Id", bare)
		for _, r := range w.upstream.Requests("*")[sent:] {
			assert.Equal(t, "the respelt header", r.Header.Get("Mcp-Session_Id"), "")
		}
		answers(t, assert.Must(alice.Do(http.MethodDelete, "/mcp/"+name, "", sessionHeader, hers)), http.StatusNoContent)
		assert.Equal(t, "his session", whoami(bob, name, sessionHeader, his), user)
	}

	his, newKey := begin(bob, "demo"), seal.NewKey()
	w.keys = newKey + " " + w.keys
	w.reload(settings)
	w.manage(0, "reseal")
	w.stop()
	w.keys = newKey
	w.start(settings)
	assert.Equal(t, "his session under a new key", whoami(bob, "demo", sessionHeader, his), "alice")
}

func TestRemovingAPersonClosesTheirStreamOnASharedAccount(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "shared carol, alice")
	w.connected("carol")
	ended := make(chan string, 3)
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(rw).Flush()
		<-r.Context().Done()
		ended <- r.Header.Get("Last-Event-Id")
	}))
	w.manage(0, "remove", "--actor", "alice") // an earlier removal does not count
	for _, actor := range []string{"alice", "bob"} {
		request := assert.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, w.publicURL+"/mcp/demo", nil))
		request.Header.Set("Last-Event-Id", actor)
		resp, err := w.person(actor).Client().Do(request)
		assert.NoError(t, err)
		defer resp.Body.Close()
	}
	w.manage(0, "remove", "--actor", "bob")
	assert.Equal(t, "whose stream ended", <-ended, "bob")
	assert.Equal(t, "others that ended", len(ended), 0)
}

func TestALeakedSigningKey(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	assert.Must(alice.CallTool("/mcp/demo?endpoint=x", "whoami", nil)) // which makes the key
	id := w.sessionOf("alice", "demo").id
	label := "endpoint" + string(id.Holder[:]) + string(id.Name[:]) + "alice"
	secret := assert.Must(record.Part[string]("signing_key").In(w.recordAt(binding.KeyID(w.publicURL)).Record))
	leaked := assert.Must(seal.Parse([]string{secret}))
	post := func(target string) *testbed.Page {
		return assert.Must(alice.CallTool("/mcp/demo?endpoint="+leaked.SealText(label, target), "whoami", nil)).Page
	}
	answers(t, post(w.upstream.Endpoint), http.StatusOK, "alice")
	answers(t, post(w.provider.URL+"/sink"), http.StatusNotFound, "MCP session is unknown")
	w.manage(0, "reset-signing-key")
	answers(t, post(w.upstream.Endpoint), http.StatusNotFound, "MCP session is unknown")
}

func TestAnEarlierRemovalCutsNoCallThatWaitedForARefresh(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "server own $UPSTREAM", "shared alice")
	w.manage(0, "remove", "--actor", "bob")
	bob := w.person("bob")
	connect(t, bob, "own")
	w.connected("alice")
	w.editSession("", "demo", tokenAge(2*time.Hour))
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
		rw.Header().Set("Content-Type", eventStream)
		_ = http.NewResponseController(rw).Flush()
		time.Sleep(record.Freshness) // long enough for the stream to be checked
		fmt.Fprint(rw, "data: the result\n\n")
	}))
	refresh, result := w.provider.Hold(testbed.TokenPath, testbed.Before), make(chan string)
	go func() { result <- assert.Must(bob.Do(http.MethodPost, "/mcp/demo", "{}")).Body }()
	<-refresh.Arrived
	answers(t, assert.Must(bob.Do(http.MethodPost, "/oauth/mcp/disconnect/own", "")), http.StatusNoContent)
	refresh.Release()
	assert.Contains(t, <-result, "the result")
}

package integration

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// tokenAge makes the gateway believe that a token, which lasts an hour, is this old.
func tokenAge(age time.Duration) func(*session.Session) {
	return func(s *session.Session) { s.Grant.Received = time.Now().Add(-age) }
}

func (w *world) lastToken() string {
	requests := w.upstream.Requests(testbed.MCPPath)
	return requests[len(requests)-1].Header.Get("Authorization")
}

func TestRefreshAheadOfExpiryMakesNobodyWait(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.editSession("alice", "demo", tokenAge(50*time.Minute))
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	old := w.lastToken()

	w.editSession("alice", "demo", tokenAge(56*time.Minute))
	assert.Equal(t, "refreshes with ten minutes to go", w.provider.Counts().Refreshes, 0)
	gate := w.provider.Hold(testbed.TokenPath, testbed.Before)
	assert.Equal(t, "caller while the provider is held", whoami(alice, "demo"), "alice")
	<-gate.Arrived
	gate.Release()
	assert.Eventually(t, "the new token is in use", func() bool { return whoami(alice, "demo") == "alice" && w.lastToken() != old })
	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 1)
}

func TestAnExpiredTokenIsNotSent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	whoami(alice, "demo")
	old, before := w.lastToken(), len(w.upstream.Requests(testbed.MCPPath))
	w.editSession("alice", "demo", tokenAge(2*time.Hour))
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	assert.Equal(t, "requests", len(w.upstream.Requests(testbed.MCPPath)), before+1)
	assert.Equal(t, "the token is new", w.lastToken() != old, true)
}

func TestARejectedRequestIsReplayedOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		_, _ = rw.Write(append([]byte(r.Method), testbed.Body(r)...))
	}))
	for i, c := range [][2]string{{"POST", "small"}, {"POST", strings.Repeat("large", 100_000)}, {"GET", ""}, {"DELETE", ""}} {
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "the replayed request arrived whole", assert.Must(alice.Do(c[0], "/mcp/demo", c[1])).Body == c[0]+c[1], true)
		assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, i+1)
	}

	before := len(w.upstream.Requests(testbed.MCPPath))
	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusUnauthorized, "", "WWW-Authenticate", `Bearer error="invalid_token"`))
	reply := assert.Must(alice.CallTool("/mcp/demo", "whoami", nil))
	answers(t, reply.Page, http.StatusOK, "rejects even a new token", connectDemo)
	assert.Equal(t, "challenge", reply.Header.Get("WWW-Authenticate"), "")
	assert.Equal(t, "attempts", len(w.upstream.Requests(testbed.MCPPath)), before+2)
}

func TestInvalidationIsScoped(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob, carol := w.connected("alice"), w.connected("bob"), w.connected("carol")

	w.provider.RevokeGrants("alice")
	assert.Contains(t, whoami(alice, "demo"), "has ended", connectDemo)
	assert.Equal(t, "status", statusOf(alice, "demo"), session.Disconnected)
	assert.Equal(t, "another person", whoami(bob, "demo"), "bob")
	discoveries := w.provider.Counts().Discoveries
	connect(t, alice, "demo")
	assert.Equal(t, "discoveries after a rejection", w.provider.Counts().Discoveries, discoveries+1)
	assert.Equal(t, "registrations after invalid_grant", w.provider.Counts().Registrations, 1)

	w.provider.ForgetClients()
	w.provider.ExpireAccessTokens()
	assert.Contains(t, whoami(bob, "demo"), "invalid_client", connectDemo)
	connect(t, bob, "demo")
	assert.Equal(t, "registrations after invalid_client", w.provider.Counts().Registrations, 2)

	// Her grant is of the old client, whose refusal says nothing of the new one.
	assert.Contains(t, whoami(carol, "demo"), connectDemo)
	connect(t, carol, "demo")
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 2)
	assert.Equal(t, "caller", whoami(carol, "demo"), "carol")
}

func TestAProviderOutageClearsNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	faults := map[string]testbed.Interceptor{
		"500":  testbed.Respond(http.StatusInternalServerError, `{"error":"invalid_grant"}`),
		"429":  testbed.Respond(http.StatusTooManyRequests, "slow down"),
		"lost": func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) },
	}
	for actor, fault := range faults {
		b := w.connected(actor)
		w.provider.ExpireAccessTokens()
		remove := w.provider.Intercept(testbed.TokenPath, fault)
		reply := assert.Must(b.CallTool("/mcp/demo", "whoami", nil))
		remove()
		answers(t, reply.Page, http.StatusServiceUnavailable, "provider is unavailable")
		assert.Equal(t, "has Retry-After", reply.Header.Get("Retry-After") != "", true)
		assert.Equal(t, "status", statusOf(b, "demo"), session.Connected)
	}
	for actor := range faults {
		assert.Eventually(t, "the provider is tried again", func() bool { return whoami(w.person(actor), "demo") == actor })
	}
	assert.Equal(t, "logins", w.provider.Counts().Exchanges, len(faults))
}

func TestAStorageFailureIsNeverASignOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	for _, fault := range []string{storageDown, storageAbsent} {
		w.breakStorage(fault)
		assert.Eventually(t, "the cache is no longer trusted", func() bool { return whoami(alice, "demo") != "alice" })
		for _, b := range []*testbed.Browser{alice, w.person("bob")} {
			answers(t, assert.Must(b.CallTool("/mcp/demo", "whoami", nil)).Page, http.StatusServiceUnavailable, "storage is unavailable")
			answers(t, assert.Must(b.Get("/oauth/mcp/")), http.StatusServiceUnavailable)
			answers(t, assert.Must(b.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusServiceUnavailable)
		}
		w.breakStorage(storageWorks)
		assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	}
}

func TestStepUp(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob := w.connected("alice"), w.connected("bob")
	reply := assert.Must(alice.CallTool("/mcp/demo", "write", nil))
	answers(t, reply.Page, http.StatusOK, "scope write", connectDemo)
	assert.Equal(t, "challenge", reply.Header.Get("WWW-Authenticate"), "")
	callback := assert.Must(alice.UntilCallback(reply.ConnectURL()))
	assert.Equal(t, "the old token meanwhile", whoami(alice, "demo"), "alice")
	assert.Contains(t, assert.Must(alice.Get(callback)).Body, "read write")
	assert.Equal(t, "the call", assert.Must(alice.CallTool("/mcp/demo", "write", nil)).Text(), "written")

	w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusForbidden, "", "WWW-Authenticate", `Bearer error="insufficient_scope", scope="write"`))
	reply = assert.Must(alice.CallTool("/mcp/demo", "write", nil))
	assert.Contains(t, reply.Error.Message, "scope write", "in vain")
	assert.Lacks(t, reply.Body, connectDemo)
	assert.Contains(t, whoami(bob, "demo"), connectDemo) // he has not asked for it yet
}

func TestCatchingUpWithAnotherNodeIsNotTheOneRefresh(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	peer := w.peer()
	peer.start(w.settings("", ""))
	alice := w.connected("alice")
	for i, node := range []string{peer.origin, w.origin, peer.origin, w.origin} {
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "caller", whoami(alice.Via(node), "demo"), "alice")
		assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, i+1)
	}
}

func TestHungStorageIsA503(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.breakStorage(storageHung)
	answers(t, assert.Must(w.person("bob").CallTool("/mcp/demo", "whoami", nil)).Page, http.StatusServiceUnavailable, "storage is unavailable")
	w.breakStorage(storageWorks)
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

func TestAStoppingNodeSendsNoMoreRefreshTokens(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	release := sync.OnceValue(w.sessionOf("alice", "demo").holdLease())
	w.provider.ExpireAccessTokens()
	alice.Timeout = time.Second
	assert.Eventually(t, "a refresh waits for the lease", func() bool {
		_, _ = alice.CallTool("/mcp/demo", "whoami", nil) // and hangs up
		return strings.Contains(w.adminCall(http.MethodGet, "/metrics", "").Body, "lease_waits_total 1")
	})
	defer time.AfterFunc(20*time.Second, func() { _ = release() }).Stop() // a node that still waited would now refresh
	w.stop()
	assert.NoError(t, release())
	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 0)
}

func TestARequestCatchesUpTwiceWithAnotherNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	other := w.peer()
	other.start(w.settings("", ""))
	here, there := w.connected("alice"), other.person("alice")
	refreshThere := func() {
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "caller at the other node", whoami(there, "demo"), "alice")
	}
	assert.Equal(t, "caller", whoami(here, "demo"), "alice")
	refreshThere()
	second := w.lastToken()

	// This node still has the first token. By the time it tries the second, there is a third.
	gate := make(chan struct{})
	w.upstream.Intercept(testbed.MCPPath, testbed.Interceptor(func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
		gate <- struct{}{}
		<-gate
		next.ServeHTTP(rw, r)
	}).Times(1).When(func(r *http.Request) bool { return r.Header.Get("Authorization") == second }))
	served := make(chan string)
	go func() { served <- whoami(here, "demo") }()
	<-gate
	refreshThere()
	close(gate)
	assert.Equal(t, "caller", <-served, "alice")
	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 2)
}

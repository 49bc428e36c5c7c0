package integration

import (
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// The limits on a session's replaced grants, as docs/routes.md gives them.
const manyReplaced, maxReplaced = 16, 32

func revocationOf(b *testbed.Browser, name string) session.Revocation {
	return session.Revocation(assert.Must(b.Do(http.MethodPost, "/oauth/mcp/disconnect/"+name, "")).Header.Get("Mcp-Oauth-Revocation"))
}

func (b *quirkBed) disconnects(want session.Revocation) {
	b.t.Helper()
	assert.Equal(b.t, "the revocation", revocationOf(b.person, b.name), want)
}

func (b *quirkBed) leavesNoToken() {
	b.t.Helper()
	b.disconnects(session.Revoked)
	assert.Equal(b.t, "tokens that live on", b.p.LiveTokens(b.name), 0)
}

func (b *quirkBed) stored() session.Session {
	return assert.Must(session.Part.In(b.g.sessionOf(b.name, b.name).Record))
}

// padReplaced fills the session's list up to n, with tokens that the provider does
// not know. A real reconnect takes a second.
func (b *quirkBed) padReplaced(n int) {
	b.edit(func(ses *session.Session) {
		for i := len(ses.Replaced); i < n; i++ {
			r := session.Replaced{Grant: *ses.Grant}
			r.Grant.Grant = r.Remains()
			r.Reply["refresh_token"] = fmt.Appendf(nil, `"earlier-%d"`, i)
			delete(r.Reply, "access_token")
			ses.Replaced = append(ses.Replaced, r)
		}
	})
}

func TestADisconnectRevokesReplacedGrants(t *testing.T) {
	reconnects := func(b *quirkBed) { b.works(); b.works(); b.refreshes(); b.leavesNoToken() }
	makesRoom := func(b *quirkBed) {
		b.works()
		b.works()
		b.padReplaced(manyReplaced)
		b.works()
		b.refreshes()
		assert.Equal(b.t, "replaced grants", len(b.stored().Replaced), 1)
		b.leavesNoToken()
	}
	wholly := func(b *quirkBed) { b.p.RevokeWholly() }
	refreshGets := func(code string) func(*quirkBed) {
		return func(b *quirkBed) {
			b.works()
			b.p.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"`+code+`"}`))
			b.edit(tokenAge(2 * time.Hour))
			assert.Equal(b.t, "link", b.call("whoami").ConnectURL(), b.link())
			b.leavesNoToken()
		}
	}
	// moves leaves a grant at the first provider, and one at another.
	moves := func(b *quirkBed) *testbed.Provider {
		b.works()
		next := b.newProvider(testbed.ProviderOptions{})
		b.u.SetProvider(next)
		b.whoami()
		b.works()
		return next
	}
	runQuirks(t, []quirk{
		{"reconnect", nil, reconnects},
		{"reconnect where one revocation ends all", wholly, reconnects},
		{"reconnect of a configured client", func(b *quirkBed) { b.preregister("a-long-secret", "") }, reconnects},
		{"many reconnects", nil, makesRoom},
		{"many reconnects where one revocation ends all", wholly, makesRoom},
		{"step-up", nil, func(b *quirkBed) { b.works(); b.call("write"); b.works(); b.leavesNoToken() }},
		{"invalid_grant", nil, refreshGets("invalid_grant")},
		{"invalid_client", nil, refreshGets("invalid_client")},
		{"invalid_client, to a configured client", func(b *quirkBed) { b.preregister("a-long-secret", "") }, refreshGets("invalid_client")},
		{"another issuer", nil, func(b *quirkBed) {
			next := moves(b)
			b.leavesNoToken()
			assert.Equal(b.t, "tokens at the new provider", next.LiveTokens(b.name), 0)
		}},
		{"an earlier issuer that cannot revoke", func(b *quirkBed) { b.providerSays("revocation_endpoint", nil) }, func(b *quirkBed) {
			moves(b)
			b.disconnects(session.NotOffered)
		}},
		{"an earlier issuer that fails", nil, func(b *quirkBed) {
			moves(b)
			b.p.Intercept(testbed.RevokePath, testbed.Respond(500, ""))
			b.disconnects(session.RevocationFailed)
		}},
		{"one that had to be given up", nil, func(b *quirkBed) {
			b.works()
			b.padReplaced(maxReplaced)
			mends := b.p.Intercept(testbed.RevokePath, testbed.Respond(500, ""))
			b.works()
			mends()
			assert.Equal(b.t, "replaced grants", len(b.stored().Replaced), maxReplaced)
			b.disconnects(session.RevocationFailed)
			assert.Equal(b.t, "tokens that live on", b.p.LiveTokens(b.name), 0)
		}},
		{"side by side", nil, func(b *quirkBed) {
			b.works()
			b.padReplaced(manyReplaced)
			var arrived atomic.Int64
			all := make(chan struct{})
			b.p.Intercept(testbed.RevokePath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if testbed.Body(r); arrived.Add(1) == manyReplaced+1 {
					close(all)
				}
				select {
				case <-all:
					next.ServeHTTP(w, r)
				case <-r.Context().Done():
				}
			})
			b.leavesNoToken()
		}},
	})
}

// A node that cannot save its new tokens keeps trying, and meanwhile others may come.
func TestTokensThatLoseToNewerOnesAreRevoked(t *testing.T) {
	t.Parallel()
	for name, getTokens := range map[string]func(*world, *testbed.Browser) func(){
		"a login": func(_ *world, b *testbed.Browser) func() {
			callback := assert.Must(b.UntilCallback(connectDemo))
			return func() { assert.Contains(t, assert.Must(b.Get(callback)).Body, "A later login") }
		},
		"a refresh": func(w *world, b *testbed.Browser) func() {
			w.provider.ExpireAccessTokens()
			return func() { whoami(b, "demo") }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, "", "")
			alice := w.connected("alice")
			get := getTokens(w, alice)
			gate := w.provider.Hold(testbed.TokenPath, testbed.After)
			var running sync.WaitGroup
			running.Go(get)
			<-gate.Arrived

			// This is what another node leaves behind when it takes over and completes a login.
			r := w.sessionOf("alice", "demo")
			ended := r.keyEnding("ended")
			r.key = r.key[:len(r.key)-len("t0.record")] + "t1.record"
			edit(r, session.Part, func(ses *session.Session) {
				ses.LoginID, ses.TokenID = "later", "later"
				ses.Replaced = append(ses.Replaced, session.Replaced{Grant: *ses.Grant})
				ses.Grant = nil
			})
			w.put(ended, []byte("ended"))
			gate.Release()
			running.Wait()

			assert.Equal(t, "replaced grants", len(assert.Must(session.Part.In(w.sessionOf("alice", "demo").Record)).Replaced), 2)
			assert.Equal(t, "the revocation", revocationOf(alice, "demo"), session.Revoked)
			assert.Equal(t, "tokens that live on", w.provider.LiveTokens("alice"), 0)
		})
	}
}

func TestTheOperatorRevokesReplacedGrants(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "robot", Secret: "robot-secret"})
	config := func(scopes, more string) string {
		return w.settings(more+`
			server team $UPSTREAM {
				shared alice bob carol
			}
			server machine $UPSTREAM {
				grant client_credentials
				client_id robot
				client_secret robot-secret
				issuer $ISSUER
				scopes `+scopes+`
			}`, "")
	}
	w.start(config("read", "server old $UPSTREAM"))
	live := func(users ...string) (n int) {
		for _, user := range users {
			n += w.provider.LiveTokens(user)
		}
		return n
	}
	var people sync.WaitGroup
	for name, who := range map[string][]string{"team": {"alice", "bob", "carol"}, "demo": {"dave", "dave"}, "old": {"erin", "erin"}} {
		people.Go(func() {
			for _, user := range who {
				connect(t, w.person(user), name)
			}
		})
	}
	people.Wait()
	whoami(w.person("bob"), "machine")
	w.editSession("", "machine", tokenAge(56*time.Minute))
	assert.Eventually(t, "a second machine token", func() bool {
		whoami(w.person("bob"), "machine")
		return assert.Must(session.Part.In(w.sessionOf("", "machine").Record)).Replaced != nil
	})
	w.reload(config("write", ""))
	whoami(w.person("bob"), "machine")
	assert.Equal(t, "machine tokens", live("robot"), 3)

	w.finishes("remove?actor=alice", "revoked:1")
	assert.Equal(t, "the tokens of a removed manager", live("alice"), 0)
	assert.Equal(t, "the shared account", whoami(w.person("bob"), "team"), "carol")
	w.finishes("disconnect?server=team", "disconnected:1 revoked:1")
	w.finishes("disconnect?server=machine", "disconnected:1 revoked:1")
	w.finishes("remove?actor=dave", "disconnected:1 revoked:1")
	w.finishes("prune?unconfigured=true", "disconnected:1 revoked:1")
	assert.Equal(t, "tokens that live on", live("bob", "carol", "dave", "erin", "robot"), 0)
}

func TestALateRevocationEndpointReachesReplacedGrants(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.provider.Intercept("/.well-known/*", withFields("revocation_endpoint", nil))
	alice := w.connected("alice")
	connect(t, alice, "demo")
	w.reload(w.settings("", "issuer $ISSUER\nrevocation_endpoint $ISSUER"+testbed.RevokePath))
	assert.Equal(t, "revocation", string(revocationOf(alice, "demo")), "revoked")
	assert.Equal(t, "live tokens", w.provider.LiveTokens("alice"), 0)
}

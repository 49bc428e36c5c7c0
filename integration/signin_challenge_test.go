package integration

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

var denyAtProvider = testbed.EditRedirect(func(query url.Values) {
	query.Del("code")
	query.Set("error", "access_denied")
})

func atProviderAs(user string) func(*http.Request) bool {
	return func(r *http.Request) bool { return r.Header.Get(testbed.UserHeader) == user }
}

func TestClientsRepairTheirConnection(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	run := func(user string, test func(*testing.T, *testbed.Browser, *stockClient)) {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			person := w.person(user)
			test(t, person, signedInClient(t, w.gateway, person, "demo"))
		})
	}
	run("revoked", func(t *testing.T, person *testbed.Browser, c *stockClient) {
		idle := signedInClient(t, w.gateway, person, "demo")
		w.provider.RevokeGrants("revoked")
		c.isSignedOut()
		c.isRefusedPlainly(assert.Must(person.CallTool("/mcp/demo", "whoami", nil)), "/connect/demo") // a direct caller gets the link
		c.signIn(person).actsAs("revoked")
		idle.keep(idle.renew()).actsAs("revoked")
	})
	run("disconnected", func(t *testing.T, person *testbed.Browser, c *stockClient) {
		answers(t, assert.Must(person.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
		isOAuthError(t, c.renew(), http.StatusBadRequest, "invalid_grant") // even before a challenge
		c.isSignedOut()
		connect(t, person, "demo")
		c.keep(c.renew()).actsAs("disconnected")
	})
	run("step-up", func(t *testing.T, person *testbed.Browser, c *stockClient) {
		other := signedInClient(t, w.gateway, person, "demo")
		reply := c.call("write")
		c.isChallenged(reply, http.StatusForbidden, "insufficient_scope")
		assert.Contains(t, reply.Header.Get("WWW-Authenticate"), `scope="mcp mcp:more"`)
		c.actsAs("step-up")
		isOAuthError(t, c.renew(), http.StatusBadRequest, "invalid_grant")
		other.keep(other.renew())
		answers(t, c.ask(person), http.StatusOK, testbed.ReadScope+" "+testbed.WriteScope)
		assert.Equal(t, "after the step-up", c.signIn(person).call("write").Text(), "written")
		c.keep(c.renew())
	})
	run("step-up in vain", func(_ *testing.T, person *testbed.Browser, c *stockClient) {
		w.provider.Intercept(testbed.AuthorizePath, testbed.EditForm(func(form url.Values) { form.Set("scope", testbed.ReadScope) }).When(atProviderAs(person.User)))
		c.isChallenged(c.call("write"), http.StatusForbidden, "insufficient_scope")
		c.isRefusedPlainly(c.signIn(person).call("write"), "in vain")
		c.keep(c.renew()).actsAs(person.User)
	})
	run("step-up denied", func(t *testing.T, person *testbed.Browser, c *stockClient) {
		w.provider.Intercept(testbed.AuthorizePath, denyAtProvider.When(atProviderAs(person.User)))
		c.isChallenged(c.call("write"), http.StatusForbidden, "insufficient_scope")
		assert.Equal(t, "error", c.authorize(person).Get("error"), "access_denied")
		c.keep(c.renew()).actsAs(person.User)
	})
	run("revoked again and again", func(_ *testing.T, person *testbed.Browser, c *stockClient) {
		for range maxRepairs {
			w.provider.RevokeGrants(person.User)
			c.isSignedOut()
			c = signedInClient(c.t, w.gateway, person, "demo") // under a new registration
		}
		w.provider.RevokeGrants(person.User)
		c.isRefusedPlainly(c.call("whoami"), "/connect/demo")
		ageApprovals(w.gateway, person.User, repairWindow)
		c.isSignedOut()
	})
	run("always rejected", func(_ *testing.T, person *testbed.Browser, c *stockClient) {
		w.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusUnauthorized, "").When(func(r *http.Request) bool {
			g, _ := w.provider.Lookup(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
			return g.User == person.User
		}))
		c.isChallenged(c.call("echo"), http.StatusUnauthorized, "invalid_token")
		isOAuthError(c.t, c.renew(), http.StatusBadRequest, "invalid_grant")
		c.signIn(person)
		for range 2 {
			c.isRefusedPlainly(c.call("echo"), "rejects even a new token")
		}
		c.keep(c.renew())
	})
}

func TestSignInToEveryKindOfServer(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "robot", Secret: "robot-secret"})
	open := testbed.NewUpstream(w.provider, testbed.UpstreamOptions{})
	t.Cleanup(open.Close)
	open.Intercept("/.well-known/*", testbed.Respond(http.StatusNotFound, ""))
	partly := testbed.NewUpstream(w.provider, testbed.UpstreamOptions{})
	t.Cleanup(partly.Close)
	partly.Intercept("/.well-known/*", testbed.Respond(http.StatusNotFound, "")) // only a challenge leads to its metadata
	partly.Intercept("/metadata", testbed.ServeAs(testbed.ResourceMetadataPath))
	partly.Intercept(testbed.MCPPath, testbed.Respond(http.StatusUnauthorized, "", "WWW-Authenticate", `Bearer resource_metadata="`+partly.URL+`/metadata"`).
		When(func(r *http.Request) bool { return r.Header.Get("Authorization") == "" }))
	for _, u := range []*testbed.Upstream{open, partly} {
		u.Intercept(testbed.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if _, tool := testbed.MethodOf(r); u == open || tool != "whoami" {
				next = u.Open
			}
			next.ServeHTTP(w, r)
		})
	}
	w.start(w.settings(signInByHeader("")+`
		server team $UPSTREAM {
			shared alice
		}
		server machine $UPSTREAM {
			grant client_credentials
			client_id robot
			client_secret robot-secret
			issuer $ISSUER
		}
		server open `+open.Endpoint+`
		server partly `+partly.Endpoint, ""))
	alice, bob := w.person("alice"), w.person("bob")
	works := func(c *stockClient, user string) {
		t.Helper()
		c.actsAs(user)
		c.keep(c.renew()).actsAs(user)
	}

	works(signedInClient(t, w.gateway, bob, "machine"), "robot")
	works(signedInClient(t, w.gateway, bob, "open"), "anonymous")

	// Signing in again would not help bob, so he is never challenged.
	member := signedInClient(t, w.gateway, bob, "team")
	member.isRefusedPlainly(member.call("whoami"), "shared account")
	assert.Equal(t, "logins so far", w.provider.Counts().Authorizations, 0)
	manager := signedInClient(t, w.gateway, alice, "team")
	works(member, "alice")
	member.isRefusedPlainly(member.call("write"), "shared account")
	w.provider.RevokeGrants("alice")
	member.isRefusedPlainly(member.keep(member.renew()).call("whoami"), "shared account")
	manager.isSignedOut()
	works(manager.signIn(alice), "alice")
	works(member, "alice")

	c := signedInClient(t, w.gateway, bob, "partly")
	answers(t, assert.Must(c.net.Call("/mcp/partly", "tools/list", nil, "Authorization", "Bearer "+c.access)).Page, http.StatusOK, "echo")
	c.isSignedOut()
	works(c.signIn(bob), "bob")

	private := signedInClient(t, w.gateway, alice, "demo")
	alice.User = "alice at work"
	c = newStockClient(t, w.gateway, "demo@work")
	works(c.keep(c.redeem(c.code(alice, "resource", w.origin+"/mcp/demo%40work"))), "alice at work")
	works(private, "alice")
	assert.Equal(t, "the account", statusOf(alice, "demo@work"), session.Connected)

	w.reload(w.settings(signInByHeader(""), ""))
	isOAuthError(t, manager.renew(), http.StatusBadRequest, "invalid_grant", "no longer configured")
}

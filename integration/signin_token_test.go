package integration

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestGatewayTokenGuards(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader("")+"server other $UPSTREAM", "")
	alice, other := w.person("alice"), newStockClient(t, w.gateway, "demo")
	c := newStockClient(t, w.gateway, "demo")

	code := c.code(alice)
	for _, row := range [][]string{
		{"invalid_grant", "code_verifier", ""}, {"invalid_grant", "code_verifier", other.verifier}, {"invalid_grant", "client_id", other.id},
		{"invalid_grant", "code", code + "x"}, {"invalid_grant", "code", "junk"}, {"invalid_grant", "grant_type", "refresh_token", "refresh_token", code},
		{"invalid_target", "resource", w.origin + "/mcp/other"}, {"unsupported_grant_type", "grant_type", "client_credentials"},
	} {
		isOAuthError(t, c.redeem(code, row[1:]...), http.StatusBadRequest, row[0])
	}
	for _, body := range []string{"", c.params("code", code) + "&code=x", c.params("code", strings.Repeat("x", maxForm))} {
		isOAuthError(t, assert.Must(c.net.Do(http.MethodPost, "/oauth/mcp/token", body, "Content-Type", "application/x-www-form-urlencoded")), http.StatusBadRequest, "invalid_request")
	}
	isOAuthError(t, c.redeem(code, "client_id", "unknown"), http.StatusUnauthorized, "invalid_client")
	reply := c.redeem(code) // no refusal has spent it
	assert.Contains(t, reply.Body, `"expires_in":3600`)
	c.keep(reply).actsAs("alice")

	isOAuthError(t, c.redeem(c.refresh), http.StatusBadRequest, "invalid_grant")
	isOAuthError(t, c.renew("client_id", other.id), http.StatusBadRequest, "invalid_grant")
	isOAuthError(t, c.renew("refresh_token", c.access), http.StatusBadRequest, "invalid_grant")
	isOAuthError(t, c.renew("refresh_token", strings.Replace(c.refresh, ".1.", ".0.", 1)), http.StatusBadRequest, "invalid_grant")
	isOAuthError(t, c.renew("resource", w.origin+"/mcp/other"), http.StatusBadRequest, "invalid_target")
	isOAuthError(t, other.post("revoke", "token", c.refresh), http.StatusBadRequest, "invalid_grant")
	isOAuthError(t, c.post("revoke"), http.StatusBadRequest, "invalid_request")
	answers(t, c.post("revoke", "token", "unknown"), http.StatusOK)

	// The token is for one person and one connection, whatever else the request says.
	connect(t, alice, "other")
	connect(t, alice, "demo@work")
	w.connected("bob")
	assert.Equal(t, "with another's name", c.call("whoami", "X-User", "bob").Text(), "alice")
	for _, name := range []string{"other", "demo@work"} {
		elsewhere := *c
		elsewhere.connection = name
		elsewhere.isChallenged(elsewhere.call("whoami"), http.StatusUnauthorized, "invalid_token")
	}
	for _, route := range []string{"GET ", "GET connect/demo", "POST connect/demo", "POST disconnect/demo", "GET callback/demo", "GET authorize", "POST forget/x"} {
		method, path, _ := strings.Cut(route, " ")
		answers(t, assert.Must(c.net.Do(method, "/oauth/mcp/"+path, "", "Authorization", "Bearer "+c.access)), http.StatusUnauthorized)
	}
	providerToken := w.provider.Issue(testbed.Grant{User: "alice", Resource: w.upstream.Endpoint})
	for _, token := range []string{c.refresh, providerToken, c.access[:len(c.access)-4], approval.TokenPrefix} {
		assert.Contains(t, whoami(c.net, "demo", "Authorization", "Bearer "+token), "401 from")
	}
	assert.Equal(t, "a direct caller", whoami(alice, "demo"), "alice")

	w.breakStorage(storageDown)
	outage := c.renew()
	isOAuthError(t, outage, http.StatusServiceUnavailable, "temporarily_unavailable")
	assert.Equal(t, "Retry-After", outage.Header.Get("Retry-After"), "1")
	w.breakStorage(storageAbsent)
	isOAuthError(t, c.renew(), http.StatusServiceUnavailable, "temporarily_unavailable")
	w.breakStorage(storageWorks)

	code = other.code(alice)
	ageApprovals(w.gateway, "alice", 6*time.Minute)
	isOAuthError(t, other.redeem(code), http.StatusBadRequest, "invalid_grant")
	for range 2 { // a client in use does not expire
		ageApprovals(w.gateway, "alice", 89*24*time.Hour)
		c.keep(c.renew()).actsAs("alice")
		awaitUse(w.gateway, "alice")
	}
	ageApprovals(w.gateway, "alice", 91*24*time.Hour)
	isOAuthError(t, c.renew(), http.StatusBadRequest, "invalid_grant")

	// At the cap, the approval longest unused makes room.
	c.signIn(alice)
	other.signIn(alice)
	c.keep(c.renew())
	w.editPerson("alice", func(p *person.Person) {
		for len(p.Approvals) < person.MaxApprovals {
			p.Approvals = append(p.Approvals, person.Approval{TicketBook: authserver.NewTicketBook(authserver.Request{})})
		}
	})
	signedInClient(t, w.gateway, alice, "demo")
	isOAuthError(t, other.renew(), http.StatusBadRequest, "invalid_grant")
	c.keep(c.renew())

	w.reload(w.settings(signInByHeader("token_lifetime 1s"), ""))
	c.signIn(alice)
	assert.Eventually(t, "the token expires", func() bool { return c.call("whoami").Status == http.StatusUnauthorized })
	c.keep(c.renew())
}

// onEveryNode sends a request to each node twice, all at once.
func onEveryNode(c *stockClient, nodes []*gateway, send func(*stockClient) *testbed.Page) []*testbed.Page {
	pages := make([]*testbed.Page, 2*len(nodes))
	var all sync.WaitGroup
	for i := range pages {
		all.Go(func() { pages[i] = send(c.at(nodes[i%len(nodes)])) })
	}
	all.Wait()
	return pages
}

// listen opens a stream, and returns a check of whether it has ended.
func (c *stockClient) listen() (ended func() bool) {
	c.t.Helper()
	request := assert.Must(http.NewRequestWithContext(c.t.Context(), http.MethodGet, c.net.Gateway+"/mcp/"+c.connection, nil))
	request.Header.Set("Authorization", "Bearer "+c.access)
	response, err := c.net.Client().Do(request) //nolint:bodyclose // the reader below does
	assert.NoError(c.t, err)
	assert.Equal(c.t, "the stream's status", response.StatusCode, http.StatusOK)
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer response.Body.Close()
		_, _ = io.Copy(io.Discard, response.Body)
	}()
	return func() bool {
		select {
		case <-done:
			return true
		default:
			return false
		}
	}
}

func TestGatewayTokensAcrossNodes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	peer := w.peer()
	peer.start(w.settings(signInByHeader(""), ""))
	nodes := []*gateway{w.gateway, peer}
	w.upstream.Intercept(testbed.MCPPath, testbed.Interceptor(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}).When(func(r *http.Request) bool { return r.Method == http.MethodGet }))

	// Each step on another node than the last.
	alice, c := w.person("alice"), newStockClient(t, w.gateway, "demo")
	toProvider := assert.Must(alice.Consent(c.ask(peer.person("alice")), "approve"))
	back := assert.Must(alice.Via(peer.origin).Do(http.MethodGet, assert.Must(alice.UntilCallback(toProvider.Location)), ""))
	c.keep(c.redeem(c.told(back.Location).Get("code")))
	for _, node := range nodes {
		c.at(node).actsAs("alice")
	}

	// The nodes have alice's session, and neither has seen the new token.
	c.keep(c.renew())
	for _, node := range nodes {
		node.storageCalls()
		for range 5 {
			c.at(node).actsAs("alice")
			assert.Contains(t, whoami(c.at(node).net, "demo", "Authorization", "Bearer "+approval.TokenPrefix+"junk"), "401 from")
		}
		assert.Equal(t, "storage calls", fmt.Sprint(node.storageCalls()), "[]")
	}

	signedOut := func(c *stockClient) {
		c.t.Helper()
		for _, node := range nodes {
			c.at(node).isSignedOut()
		}
	}
	t.Run("a code is redeemed once, and its reuse ends the grant", func(t *testing.T) {
		t.Parallel()
		c := newStockClient(t, w.gateway, "demo")
		code, redeemed := c.code(w.person("bob")), 0
		for _, page := range onEveryNode(c, nodes, func(c *stockClient) *testbed.Page { return c.redeem(code) }) {
			if page.Status == http.StatusOK {
				c.keep(page)
				redeemed++
			} else {
				isOAuthError(t, page, http.StatusBadRequest, "invalid_grant")
			}
		}
		assert.Equal(t, "redemptions", redeemed, 1)
		signedOut(c)
	})

	for name, age := range map[string]time.Duration{"prompt": 0, "late": 48 * time.Hour} {
		t.Run("parallel refreshes and a "+name+" retry agree, and a reuse after the next ends the grant", func(t *testing.T) {
			t.Parallel()
			c, bystander := signedInClient(t, w.gateway, w.person(name), "demo"), signedInClient(t, w.gateway, w.person(name), "demo")
			spent, successors := c.refresh, map[string]bool{}
			parallel := onEveryNode(c, nodes, func(c *stockClient) *testbed.Page { return c.renew() })
			ageApprovals(w.gateway, name, age)
			for _, page := range append(parallel, c.renew()) {
				c.keep(page).at(peer).actsAs(name)
				successors[c.refresh] = true
			}
			assert.Equal(t, "successors", len(successors), 1)
			assert.Equal(t, "the successor is the spent token", successors[spent], false)
			c.keep(c.renew())
			isOAuthError(t, c.renew("refresh_token", spent), http.StatusBadRequest, "invalid_grant", "already used")
			signedOut(c)
			bystander.keep(bystander.renew()).actsAs(name)
		})
	}

	for name, revoke := range map[string]func(*stockClient, *testbed.Browser){
		"access": func(c *stockClient, _ *testbed.Browser) {
			answers(c.t, c.post("revoke", "token", c.access), http.StatusOK)
		},
		"refresh": func(c *stockClient, _ *testbed.Browser) {
			answers(c.t, c.post("revoke", "token", c.refresh), http.StatusOK)
		},
		"page": func(c *stockClient, person *testbed.Browser) {
			address := approvedClients(person)[0]
			answers(c.t, assert.Must(person.Do(http.MethodPost, address, "", "Origin", "https://evil.example")), http.StatusForbidden)
			answers(c.t, assert.Must(alice.Do(http.MethodPost, address, "")), http.StatusNoContent)
			c.actsAs("page") // neither of those could revoke it
			answers(c.t, assert.Must(person.Do(http.MethodPost, address, "")), http.StatusNoContent)
		},
	} {
		t.Run("revocation by "+name, func(t *testing.T) {
			t.Parallel()
			person := w.person(name)
			c, bystander := signedInClient(t, w.gateway, person, "demo"), signedInClient(t, w.gateway, person, "demo")
			here, there, unrelated := c.listen(), c.at(peer).listen(), bystander.at(peer).listen()
			revoke(c, person)
			signedOut(c)
			assert.Eventually(t, "the client's streams end", func() bool { return here() && there() })
			bystander.at(peer).actsAs(name)
			assert.Equal(t, "another client's stream has ended", unrelated(), false)
			assert.Equal(t, "approved clients", len(approvedClients(person)), 1)
		})
	}
}

func TestGatewayTokensOutliveAKey(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	c := signedInClient(t, w.gateway, w.person("alice"), "demo")
	c.actsAs("alice")

	next := seal.NewKey()
	w.keys = next + " " + w.keys
	w.reload(w.settings(signInByHeader(""), ""))
	c.actsAs("alice")
	answers(t, w.adminCall(http.MethodPost, "/mcp-oauth/reseal", ""), http.StatusOK, `"done":true`)
	w.keys = next
	w.reload(w.settings(signInByHeader(""), ""))

	c.isChallenged(c.call("whoami"), http.StatusUnauthorized, "invalid_token")
	c.keep(c.renew()).actsAs("alice")
	c.signIn(w.person("bob")).actsAs("bob")

	answers(t, w.adminCall(http.MethodPost, "/mcp-oauth/remove?actor=bob", ""), http.StatusOK)
	c.isSignedOut()
}

func TestGatewayTokensKeepTenantsApart(t *testing.T) {
	t.Parallel()
	settings := signInByHeader("") + "tenant {header.X-Tenant}"
	w := newWorld(t, settings, "")
	people, clients := map[string]*testbed.Browser{}, map[string]*stockClient{}
	for _, tenant := range []string{"north", "south"} {
		alice := w.person("alice")
		alice.Header.Set("X-Tenant", tenant)
		alice.User = "alice of " + tenant
		people[tenant], clients[tenant] = alice, signedInClient(t, w.gateway, alice, "demo")
	}
	north := clients["north"]
	assert.Equal(t, "with the other tenant's name", north.call("whoami", "X-Tenant", "south").Text(), "alice of north")
	answers(t, assert.Must(people["south"].Consent(north.ask(people["north"]), "approve")), http.StatusForbidden, "someone else")
	answers(t, north.ask(w.person("alice")), http.StatusForbidden, "tenant")
	north.keep(north.renew()).actsAs("alice of north")
	clients["south"].actsAs("alice of south")

	// A grant from a tenant is none at a gateway without tenants.
	w.reload(w.settings(signInByHeader(""), ""))
	north.isSignedOut()
}

func TestSignInKeepsSecrets(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	sso := startGroupSSO(t)
	w.start(w.settings(sso.settings(), ""))
	alice := sso.person(w.gateway, "alice")
	c := signedInClient(t, w.gateway, alice, "demo")
	c.actsAs("alice")
	c.keep(c.renew())
	w.provider.RevokeGrants()
	c.isSignedOut()
	c.signIn(alice).signIn(alice).actsAs("alice")
	c.redeem(c.secrets[0], "code_verifier", "wrong")
	assert.Must(c.net.Do(http.MethodGet, "/oauth/mcp/", "", "Authorization", "Bearer "+c.access))
	answers(t, c.post("revoke", "token", c.access), http.StatusOK)
	c.isSignedOut()
	w.stop()

	ours := append(c.secrets, c.verifier)
	assert.Contains(t, w.log(), "handled request", "/oauth/mcp/token", `"level":"debug"`)
	assert.Lacks(t, w.log(), append(ours, w.provider.Secrets()...)...)
	assert.Lacks(t, fmt.Sprintf("%s", w.stored()), ours...)
	assert.Lacks(t, fmt.Sprintf("%s", append(w.provider.Requests("/*"), w.upstream.Requests("/*")...)), append(ours, c.id)...)
	assert.Lacks(t, strings.Join(ours, " "), w.provider.Secrets()...)
}

func TestAnApprovalIsForTheServerAsItWas(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice := w.person("alice")
	client := signedInClient(t, w.gateway, alice, "demo")
	assert.Contains(t, w.manage(0, "list", "--actor", "alice"), "APPROVED CLIENT", "Editor")
	for _, changed := range []string{w.upstream.Endpoint + "?other", w.upstream.Endpoint + " {\nshared alice\n}"} {
		w.reload(signInByHeader("") + "server demo " + changed)
		connect(t, alice, "demo")
		answers(t, assert.Must(client.net.CallTool("/mcp/demo", "whoami", nil, "Authorization", "Bearer "+client.access)).Page, http.StatusUnauthorized)
		answers(t, assert.Must(client.net.Do(http.MethodPost, "/oauth/mcp/token", client.params("grant_type", "refresh_token", "refresh_token", client.refresh),
			"Content-Type", "application/x-www-form-urlencoded")), http.StatusBadRequest, "invalid_grant")
	}
}

func TestADestinationCannotPassForAnother(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	for _, uri := range []string{"https://cl%D0%B0ude.example/cb", "https://%E2%80%AEia.edualc.x.example/cb"} {
		answers(t, assert.Must(w.person("").Do(http.MethodPost, "/oauth/mcp/register", `{"redirect_uris":["`+uri+`"]}`)), http.StatusBadRequest, "invalid_redirect_uri")
	}
	assert.Lacks(t, w.log(), "mcp_oauth.audit")
}

func TestATicketWhoseSaveFailedCanBeSentAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	client := newStockClient(t, w.gateway, "demo")
	code := client.code(w.person("alice"))

	// This is what a save leaves that has landed, when its node could not find that out.
	w.editPerson("alice", func(p *person.Person) { p.Approvals[0].Serial, p.Approvals[0].Unsent = 1, true })
	client.keep(client.redeem(code)).actsAs("alice")

	w.breakStorage(storageUnsure)
	isOAuthError(t, client.renew(), http.StatusServiceUnavailable, "temporarily_unavailable")
	w.breakStorage(storageWorks)
	ageApprovals(w.gateway, "alice", time.Hour)
	client.keep(client.renew()).actsAs("alice")

	w.editPerson("alice", func(p *person.Person) {
		p.Approvals[0].Serial, p.Approvals[0].Rotated, p.Approvals[0].Unsent = 1, time.Now(), true
	})
	isOAuthError(t, client.redeem(code), http.StatusBadRequest, "invalid_grant", "already used") // its refresh token has been spent
	client.isSignedOut()
}

func TestASaveThatLandsButFailsIsNoticed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	client := newStockClient(t, w.gateway, "demo")
	code := client.code(w.person("alice"))
	w.breakStorage(storageUnsureOnce)
	client.keep(client.redeem(code)).actsAs("alice")
	isOAuthError(t, client.redeem(code), http.StatusBadRequest, "invalid_grant", "already used")
}

func TestTheDaysFirstRefreshCountsAsUse(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	client := signedInClient(t, w.gateway, w.person("alice"), "demo")
	ageApprovals(w.gateway, "alice", 89*24*time.Hour)
	client.keep(client.renew())
	awaitUse(w.gateway, "alice")
	assert.Equal(t, "counts stored", len(w.glob(storageRoot+"/*/*/*/*.count")), 1)
	answers(t, client.post("revoke", "token", client.refresh), http.StatusOK)
	assert.Equal(t, "counts left", len(w.glob(storageRoot+"/*/*/*/*.count")), 0)
}

package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const withSignIn = "authenticate {\nrequest_header X-User {header.X-User}\nrequest_header X-Tenant {header.X-Tenant}\n}\nauthorization_server\n"

// manage runs a subcommand and returns its output, or its errors if it is to fail.
func (g *gateway) manage(exit int, args ...string) string {
	g.t.Helper()
	stdout, stderr, err := g.run(append([]string{"mcp-oauth"}, args...)...)
	if e, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || e.ExitCode() != exit) || err == nil && exit != 0 {
		g.t.Fatalf("%q: want exit status %d, got %v: %s%s", args, exit, err, stdout, stderr)
	}
	if exit != 0 {
		return stderr
	}
	return strings.TrimSpace(stdout)
}

// lastLine posts to an admin route.
func (g *gateway) lastLine(route string) (line admin.Progress) {
	g.t.Helper()
	lines := strings.Split(strings.TrimSpace(g.adminCall(http.MethodPost, adminPath+route, "").Body), "\n")
	assert.NoError(g.t, json.Unmarshal([]byte(lines[len(lines)-1]), &line))
	return line
}

// finishes checks that an admin route succeeds with these counts, as in "a:1 b:2".
func (g *gateway) finishes(route, counts string) {
	g.t.Helper()
	line := g.lastLine(route)
	assert.Equal(g.t, route, fmt.Sprint(line.Done, line.Error, line.Counts), "truemap["+counts+"]")
}

// listing follows the pages, and returns "actor name status" for each connection, sorted.
func (g *gateway) listing(query string) string {
	g.t.Helper()
	var rows []string
	for after := ""; ; {
		var page admin.Listing
		reply := g.adminCall(http.MethodGet, adminPath+"connections?"+query+after, "")
		answers(g.t, reply, http.StatusOK)
		assert.NoError(g.t, reply.JSON(&page))
		for _, l := range page.Connections {
			rows = append(rows, strings.TrimSpace(l.Actor+" "+strings.TrimSuffix(l.Server+"@"+l.Account, "@")+" "+l.Status))
		}
		if after = "&after=" + page.Next; page.Next == "" {
			slices.Sort(rows)
			return strings.Join(rows, ", ")
		}
	}
}

func TestAdminListsConnections(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "tenant {header.X-Tenant}\nserver team $UPSTREAM {\nshared alice\n}", "")
	assert.Equal(t, "an empty storage", w.listing(""), "")
	alice := inTenant(w.gateway, "one", "alice")
	for _, name := range []string{"demo", "demo@work", "team"} {
		connect(t, alice, name)
	}
	connect(t, inTenant(w.gateway, "two", "alice"), "demo")
	assert.Must(inTenant(w.gateway, "two", "bob\u202e").UntilCallback("/oauth/mcp/connect/demo"))

	const all = "alice demo connected, alice demo connected, alice demo@work connected, bob\u202e demo pending, team connected"
	for query, want := range map[string]string{
		"": all, "limit=1": all, "limit=2": all,
		"tenant=one&actor=alice&limit=1": "alice demo connected, alice demo@work connected",
		"actor=alice&server=DEMO":        "alice demo connected, alice demo connected, alice demo@work connected",
		"tenant=two&status=connected":    "alice demo connected",
		"actor=":                         "team connected",
		"tenant=one&actor=Alice":         "",
	} {
		assert.Equal(t, query, w.listing(query), want)
	}
	var page admin.Listing
	assert.NoError(t, w.adminCall(http.MethodGet, adminPath+"connections?limit=2", "").JSON(&page))
	assert.Equal(t, "a page", len(page.Connections), 2)

	table := strings.Join(strings.Fields(w.manage(0, "list", "--tenant", "two")), " ")
	assert.Contains(t, table, "TENANT ACTOR SERVER ACCOUNT STATUS", "two alice demo - connected", "two bob demo - pending")
	text := w.manage(0, "list", "--json")
	assert.Contains(t, text, `"connected_by":"alice"`, `"scopes":["read"`)
	assert.Lacks(t, text, w.provider.Secrets()...)
}

func TestAdminPagesThroughACrowdedShard(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	var want []string
	for i := 0; len(want) < 80; i++ {
		if who := (record.Identity{Actor: fmt.Sprint("p", i)}); who.HolderID()[0] == 0 {
			r := w.newRecord(record.ID{Holder: who.HolderID()})
			session.Part.Put(&r.Record, session.Session{Identity: who, Server: "old"})
			r.save()
			want = append(want, who.Actor+" old unconfigured")
		}
	}
	slices.Sort(want)
	for _, query := range []string{"", "limit=13", "limit=80"} {
		assert.Equal(t, query, w.listing(query), strings.Join(want, ", "))
	}
}

func TestAdminRefusesBadCalls(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.connected("alice")
	for call, want := range map[string]string{
		"GET connections?user=alice":                 "400 unknown or repeated",
		"GET connections?limit=0":                    "400 limit must be",
		"GET connections?status=fine":                "400 status must be",
		"GET connections?after=x":                    "400 after must be",
		"GET remove?actor=alice":                     "405 only POST",
		"POST remove":                                "400 actor is required",
		"POST remove?actor=bob&actor=alice":          "400 unknown or repeated",
		"POST disconnect?actor=alice":                "400 server is required",
		"POST disconnect?server=demo":                "400 give an actor",
		"POST disconnect?actor=alice&server=mistype": "404 no server",
		"POST prune?unconfigured=perhaps":            "400 true or false",
		"POST reset-client":                          "400 server is required",
	} {
		method, route, _ := strings.Cut(call, " ")
		assert.Contains(t, textOf(w.adminCall(method, adminPath+route, "")), want[:4], want[4:])
	}
	answers(t, w.adminCall(http.MethodPost, adminPath+"remove", `{"actor":"alice"}`), http.StatusBadRequest, "no body")
	answers(t, assert.Must(w.person("alice").Do(http.MethodPost, adminPath+"remove?actor=alice", "")), http.StatusOK) // the site has no such route
	assert.Equal(t, "connections", w.listing(""), "alice demo connected")

	assert.Contains(t, w.manage(1, "remove"), `"actor is required"`)
	w.load(fmt.Sprintf("{\nadmin %s\n}", w.admin))
	assert.Contains(t, w.manage(1, "reseal"), "no mcp_oauth handler")
	w.stop()
	assert.Contains(t, w.manage(1, "list"), "running at "+w.admin)
	_, err := seal.Parse([]string{w.manage(0, "keygen")})
	assert.NoError(t, err)
}

func TestAdminDisconnectsOneConnection(t *testing.T) {
	t.Parallel()
	const team = "server team $UPSTREAM {\nshared alice\n}\n"
	w := newWorld(t, team+"server old $UPSTREAM", "")
	alice := w.connected("alice")
	for _, name := range []string{"demo@work", "team", "old"} {
		connect(t, alice, name)
	}
	w.reload(w.settings(team, ""))
	assert.Equal(t, "the command", w.manage(0, "disconnect", "--actor", "alice", "--server", "demo", "--account", "work"), "disconnected: 1, revoked: 1")
	assert.Contains(t, whoami(alice, "demo@work"), "not connected")
	w.finishes("disconnect?actor=alice&server=demo@work", "not_found:1")
	w.finishes("disconnect?actor=alice&server=old", "disconnected:1 revoked:1")
	w.provider.Intercept(testbed.RevokePath, testbed.Respond(http.StatusInternalServerError, "no"))
	w.finishes("disconnect?server=team", "disconnected:1 revocation_failed:1")
	assert.Equal(t, "connections", w.listing(""), "alice demo connected")
}

func TestAdminRemovesAPerson(t *testing.T) {
	t.Parallel()
	const kept = withSignIn + "server team $UPSTREAM {\nshared alice\n}\n"
	w := newWorld(t, kept+"server old $UPSTREAM", "")
	alice, bob := w.person("alice"), w.connected("bob")
	client := assert.Must(alice.SignIn(t.Context(), w.publicURL+"/mcp/demo"))
	defer client.Close()
	for _, name := range []string{"demo@work", "team", "old"} {
		connect(t, alice, name)
	}
	assert.Equal(t, "caller", whoami(alice, "old"), "alice")
	token, callback := w.lastToken(), assert.Must(alice.UntilCallback("/oauth/mcp/connect/demo@late"))
	other := w.peer()
	other.start(w.settings(kept, ""))

	assert.Equal(t, "the result", other.manage(0, "remove", "--actor", "alice"), "clients revoked: 1, disconnected: 4, revoked: 3, shared kept: 1")
	assert.Contains(t, whoami(alice, "old"), "not connected")
	answers(t, assert.Must(alice.Get(callback)), http.StatusBadRequest)
	_, alive := w.provider.Lookup(strings.TrimPrefix(token, "Bearer "))
	assert.Equal(t, "the token of a server that the node did not know lives on", alive, false)
	assert.Lacks(t, assert.Must(alice.Get("/oauth/mcp/")).Body, "Test client", "demo@")
	assert.Equal(t, "bob", whoami(bob, "demo"), "bob")
	assert.Equal(t, "connections", w.listing("status=connected"), "bob demo connected, team connected")
	other.finishes("remove?actor=carol", "not_found:1")

	// Her client's token is dead, even once she has connected again.
	connect(t, alice, "demo")
	alice.Header.Del("X-User")
	if _, err := client.ListTools(t.Context(), nil); err == nil {
		t.Error("her client still works")
	}
}

func TestAdminPrunes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "server old $UPSTREAM", "")
	alice := w.connected("alice")
	connect(t, alice, "old")
	assert.Must(alice.UntilCallback("/oauth/mcp/connect/demo@abandoned"))
	callback := assert.Must(w.person("bob").UntilCallback("/oauth/mcp/connect/demo"))
	edit(w.sessionOf("alice", "demo@abandoned"), session.Part, func(ses *session.Session) { ses.Pending.Expires = time.Now() })
	w.put(w.sessionOf("alice", "demo").keyEnding("r0.claim"), []byte("x")) // as a crash would leave it
	w.reload(w.settings("", ""))

	assert.Equal(t, "the result", w.manage(0, "prune"), "leftovers: 1, pruned: 1, unconfigured kept: 1")
	assert.Equal(t, "the abandoned account", statusOf(alice, "demo@abandoned"), "")
	assert.Equal(t, "connections", w.listing(""), "alice demo connected, alice old unconfigured, bob demo pending")
	assert.Equal(t, "the result", w.manage(0, "prune", "--unconfigured", "--json"), `{"percent":100,"counts":{"disconnected":1,"revoked":1},"done":true}`)
	assert.Equal(t, "a rerun", w.manage(0, "prune", "--unconfigured"), "nothing to do")
	answers(t, assert.Must(w.person("bob").Get(callback)), http.StatusOK)
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

func TestAdminResetsAClient(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	assert.Equal(t, "the result", w.manage(0, "reset-client", "--server", "demo"), "reset: 1")
	w.finishes("reset-client?server=demo", "not_found:1")
	w.connected("bob")
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 2)
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "the earlier connection", whoami(alice, "demo"), "alice")
}

func TestAdminWithSeveralGatewaysOnOneStorage(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	second := func(keys string) string {
		return fmt.Sprintf("mcp_oauth {\npublic_url %s/b\nencryption_key %s\nactor %s\nserver second %s\n}", w.origin, keys, w.actor, w.upstream.Endpoint)
	}
	oldKey, newKey := seal.NewKey(), seal.NewKey()
	w.site = second(oldKey)
	w.start(w.settings("", ""))
	elsewhere := w.peer() // in a config of its own, with the first gateway's key
	elsewhere.publicURL, elsewhere.site = elsewhere.origin, ""
	elsewhere.start(w.settings("", ""))
	alice, atSecond, bob := w.connected("alice"), w.person("alice"), elsewhere.connected("bob")
	atSecond.Gateway += "/b"
	connect(t, atSecond, "second")
	assert.Equal(t, "connections", w.listing(""), "alice demo connected, alice second connected, bob demo unconfigured")

	w.site, w.keys = second(newKey+" "+oldKey), seal.NewKey()+" "+w.keys
	w.reload(w.settings("", ""))
	w.finishes("reseal", "other_gateway_kept:2 resealed:4")
	w.finishes("prune?unconfigured=true&unreadable=true", "other_gateway_kept:2")
	w.site = second(newKey)
	w.reload(w.settings("", ""))
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "callers", whoami(alice, "demo")+whoami(atSecond, "second")+whoami(bob, "demo"), "alicealicebob")

	w.finishes("remove?actor=alice", "disconnected:2 revoked:2")
	w.finishes("prune?unconfigured=true&gateway="+elsewhere.publicURL, "disconnected:1 revoked:1")
	assert.Equal(t, "connections", w.listing(""), "")
}

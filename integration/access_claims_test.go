package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const trustLoopback = "servers {\ntrusted_proxies static 127.0.0.1\n}"

// signInByPassword takes alice's password, and then runs the directives.
func signInByPassword(directives string) string {
	hash := assert.Must(bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost))
	return fmt.Sprintf("authorization_server\nauthenticate {\nroute {\nbasic_auth {\nalice %s\n}\n%s\n}\n}\n", hash, directives)
}

func aliceWith(g *gateway, headers ...string) *testbed.Browser {
	b := g.person("alice")
	b.SetBasicAuth("alice", "secret")
	for i := 0; i < len(headers); i += 2 {
		b.Header.Set(headers[i], headers[i+1])
	}
	return b
}

func TestARuleDoesNotBelieveTheCaller(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	rules := map[string]string{
		"header":      "header x-GROUP admins",
		"regexp":      "header_regexp x-group ^admins$",
		"twice-not":   "not {\nnot header X-Group admins\n}",
		"placeholder": "expression `{header.x-group} == 'admins'`",
		"long-form":   "expression `ph(req, 'http.request.header.X-Group') == 'admins'`",
		"call":        "expression `header({'X-Group': 'admins'})`",
		"cookie":      "vars {cookie.group} admins",
		"inner-var":   "vars inner admins",
		"outer-var":   "vars_regexp outer ^admins$",
		"inner-map":   "vars {inner_map} yes",
		"outer-map":   "vars {outer_map} yes",
		"map-of-var":  "vars {chained} yes",
		"capture":     "vars {re.group.1} admins",
		"added-to":    "header X-Teams admins",
		"replaced-in": "header X-Role admins",
		"add-replace": "header X-Rank admins",
		"also-fixed":  "vars either admins",
	}
	w.actor = ""
	w.site = `vars outer {header.X-Group}
		map {header.X-Group} {outer_map} {
			admins yes
		}
		map {vars.outer} {chained} {
			admins yes
		}`
	settings := signInByPassword(`vars inner {header.X-Group}
		map {header.X-Group} {inner_map} {
			admins yes
		}
		@group header_regexp group X-Group (.+)
		vars @group grouped yes
		request_header +X-Teams everyone
		request_header X-Role ADMINS admins
		request_header +X-Rank everyone
		request_header X-Rank ADMINS admins
		vars either {header.X-Group}
		@boss vars {http.auth.user.id} bob
		vars @boss either admins`)
	for name, rule := range rules {
		settings += fmt.Sprintf("server %s $UPSTREAM {\n%s}\n", name, allowRule(rule))
	}
	settings += "server query $UPSTREAM {\nallow query group=admins\n}\nserver no-guests $UPSTREAM {\nallow not header X-Group guests\n}\n"
	settings = w.settings(settings, "allow header X-Group admins\nallow header X-Teams everyone")
	claims := []string{"X-Group", "admins", "Cookie", "group=admins", "X-Teams", "admins", "X-Role", "ADMINS", "X-Rank", "ADMINS"}

	w.global = "servers {\ntrusted_proxies static 192.0.2.1\n}"
	w.start(settings)
	alice := aliceWith(w.gateway, claims...)
	for name := range rules {
		t.Run(name, func(t *testing.T) {
			assert.Contains(t, whoami(alice, name, "X-Forwarded-For", "192.0.2.1"), "403", "may not use", "`authenticate` sets it", "trusted_proxies")
			answers(t, assert.Must(alice.Get("/oauth/mcp/connect/"+name)), http.StatusForbidden, "trusted_proxies")
			answers(t, newStockClient(t, w.gateway, name).ask(alice), http.StatusForbidden, "trusted_proxies")
			assert.Equal(t, "listed", statusOf(alice, name), "")
		})
	}
	assert.Contains(t, whoami(alice, "query?group=admins"), "may not use", "The query came")
	assert.Contains(t, whoami(alice, "no-guests"), "not connected")
	assert.Contains(t, whoami(alice, "no-guests", "X-Group", "guests"), "may not use", "X-Group")

	// Claims do not harm one whom the rule admits without them, and reach no snapshot.
	c := signedInClient(t, w.gateway, alice, "demo")
	c.actsAs("alice")
	for _, name := range []string{"header", "added-to"} {
		w.reload(w.settings(signInByPassword(""), allowRule(rules[name])))
		c.isRefusedPlainly(c.call("whoami", claims...), "may not use")
	}
	w.reload(w.settings(signInByPassword(""), allowRule(rules["map-of-var"])))
	c.isSignedOut()
	w.reload(w.settings(signInByPassword(""), allowRule(rules["map-of-var"])+"allow vars {http.auth.user.id} alice"))
	c.signIn(alice)
	w.reload(w.settings(signInByPassword(""), allowRule(rules["map-of-var"])))
	c.isRefusedPlainly(c.call("whoami", claims...), "may not use")

	w.global = trustLoopback
	w.reload(settings)
	assert.Contains(t, whoami(aliceWith(w.gateway, claims...), "cookie"), "not connected")
	delete(rules, "cookie") // no snapshot keeps cookies
	for name := range rules {
		signedInClient(t, w.gateway, alice, name).actsAs("alice")
		assert.Equal(t, name, whoami(alice, name), "alice")
	}
}

func TestIdentityDoesNotBelieveTheCaller(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.start(w.settings("", ""))
	w.connected("alice")
	w.connected("bob")
	alice := aliceWith(w.gateway, "X-User", "bob", "Cookie", "user=bob")
	for _, row := range [][4]string{ // actor, authenticate, settings and site
		{"{header.x-user}"},
		{"{cookie.user}"},
		{"{query.user}"},
		{"{vars.user}", "vars user {header.X-User}"},
		{"{vars.user}", "vars user {header.X-User}\nrequest_header X-User {http.auth.user.id}"},
		{"", "vars http.auth.user.id {header.X-User}"},
		{"{re.1}", "@named header_regexp X-User (.+)\nvars @named named yes"},
		{"", "map {header.X-User} {org} {\nbob acme\ndefault public\n}", "tenant {org}"},
		{"{vars.user}", "", "", "@u header_regexp X-User (.+)\nvars @u user {re.1}"},
		{"{re.1}", "@staff vars_regexp {http.auth.user.id} (.+)@corp\nvars @staff a b", "", "@u header_regexp X-User (.+)\nvars @u c d"},
		{"{vars.user}", "@u vars_regexp u {header.X-User} (.+)\nvars @u user {re.u.1}"},
		{"{vars.user}", "@e expression `header_regexp('u', 'X-User', '(.+)')`\nvars @e user {re.u.1}"},
		{"{re.u.1}", "@n not header_regexp u X-User (.+)\nvars @n a b"},
		{"{who}", "", "", "map {uri} {who} {\n~user=(\\w+) ${1}\n}"},
		{"{who}", "", "", "map {http.request.orig_uri} {who} {\n~user=(\\w+) ${1}\n}"},
		{"{who}", "", "", "map {http.request.orig_uri.query} {who} {\nuser=bob bob\n}"},
	} {
		w.actor, w.site = row[0], row[3]
		w.reload(w.settings(signInByPassword(row[1])+row[2], ""))
		assert.Contains(t, fmt.Sprint(row, whoami(alice, "demo?user=bob")), "401", "cannot tell who you are", "trusted_proxies")
		answers(t, assert.Must(alice.Get("/oauth/mcp/?user=bob")), http.StatusForbidden, "cannot tell who you are", "trusted_proxies")
	}
	// What another route makes of a claim does not count against the caller.
	w.actor, w.site = "{vars.user}", "handle /blog/* {\nvars user {cookie.user}\n@c header_regexp Cookie (.+)\nrespond @c hi\n}"
	for _, directives := range []string{
		"vars user {http.auth.user.id}",
		"@u vars_regexp {http.auth.user.id} (.+)\nvars @u user {re.1}",
		"@u vars_regexp {http.auth.user.id} (.+)\nvars @u user {re.u.1}",
	} {
		w.reload(w.settings(signInByPassword(directives), ""))
		assert.Equal(t, directives, whoami(alice, "demo"), "alice")
	}

	w.actor, w.site = "{header.X-User}", ""
	w.reload(w.settings("authenticate {\nmap {header.X-Api-Key} {owner} {\nsecret bob\n}\nrequest_header X-User {owner}\n}", ""))
	assert.Equal(t, "by a key", whoami(alice, "demo", "X-Api-Key", "secret"), "bob")
	assert.Contains(t, whoami(alice, "demo"), "cannot tell who you are")
	w.global = trustLoopback
	w.reload(w.settings(signInByPassword(""), ""))
	assert.Equal(t, "behind a trusted proxy", whoami(alice, "demo"), "bob")
}

func TestASignInMayConfirmTheCallersHeader(t *testing.T) {
	t.Parallel()
	// The app lets its backend act for the user that it names, and knows alice by her session.
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("X-Session") {
		case "backend":
			w.Header().Set("X-User", r.Header.Get("X-User"))
		case "alice":
			w.Header().Set("X-User", "alice")
		}
	}))
	t.Cleanup(app.Close)
	w := newWorld(t, "", "")
	w.connected("alice")
	bob := w.connected("bob")
	forwardAuth := "forward_auth " + app.URL + " {\nuri /\ncopy_headers X-User\n}"
	proxy := "reverse_proxy " + app.URL + " {\nmethod GET\nhandle_response {\nrequest_header X-User {rp.header.X-User}\n}\n}"
	for _, row := range [][2]string{
		{"{header.X-User}", forwardAuth}, {"{header.X-User}", proxy}, {"{vars.user}", forwardAuth + "\nvars user {header.X-User}"},
	} {
		w.actor = row[0]
		w.reload(w.settings("authenticate {\nroute {\n"+row[1]+"\n}\n}", "allow header_regexp X-User ^(alice|bob)$"))
		assert.Equal(t, "the same value", whoami(bob, "demo", "X-Session", "backend"), "bob")
		assert.Equal(t, "another value", whoami(bob, "demo", "X-Session", "alice"), "alice")
		assert.Contains(t, whoami(bob, "demo"), "cannot tell who you are")
	}
}

func TestAMapOutsideTheSignInJudgesAGatewayToken(t *testing.T) {
	t.Parallel()
	portal := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if w.Header().Set("X-Email", r.Header.Get("X-User")); r.Header.Get("X-User") == "" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	t.Cleanup(portal.Close)
	w := newWorld(t, "", "")
	w.actor = "{rp.header.X-Email}"
	load := func(source, entries string) {
		w.site = "map " + source + " {banned} {\n" + entries + "\n}"
		w.reload(w.settings("authorization_server\nauthenticate {\nreverse_proxy "+portal.URL+
			" {\nmethod GET\n@ok status 2xx\nhandle_response @ok {\nvars email {rp.header.X-Email}\n}\n}\n}", "allow vars {banned} no"))
	}
	load("{rp.header.X-Email}", "alice no\ndefault yes")
	c := signedInClient(t, w.gateway, w.person("alice"), "demo")
	c.actsAs("alice")
	load("{rp.header.X-Email}", "alice yes\ndefault no")
	c.isRefusedPlainly(c.call("whoami"), "may not use")
	load("{vars.email}", "alice yes\ndefault no") // which the approval has not recorded
	c.isSignedOut()
}

func TestApprovalsFromBeforeHeadersWereChecked(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	const rule = "allow header X-Group admins\nallow vars {http.auth.user.id} alice"
	w.actor, w.global = "", trustLoopback
	w.start(w.settings(signInByPassword(""), rule))
	plain, claimed := signedInClient(t, w.gateway, aliceWith(w.gateway), "demo"), signedInClient(t, w.gateway, aliceWith(w.gateway, "X-Group", "admins"), "demo")
	w.editPerson("alice", func(p *person.Person) {
		for i := range p.Approvals {
			p.Approvals[i].Snapshot.Vouched = false
		}
	})
	works := func(c *stockClient) { t.Helper(); c.keep(c.renew()).actsAs("alice") }
	works(plain)
	works(claimed)

	w.global = ""
	w.reload(w.settings(signInByPassword("request_header X-Group admins"), rule))
	works(claimed)
	w.reload(w.settings(signInByPassword(""), rule))
	works(plain)
	claimed.isSignedOut()

	w.actor = "{header.X-User}"
	w.reload(w.settings(signInByPassword(""), rule))
	plain.isSignedOut()
}

func TestACaptureInTheSignInJudgesAGatewayToken(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.actor = ""
	signIn := signInByPassword("@u vars_regexp u {http.auth.user.id} ^(.+)$\nvars @u seen yes")
	w.start(w.settings(signIn, "allow vars {re.u.1} alice"))
	c := signedInClient(t, w.gateway, aliceWith(w.gateway), "demo")
	c.actsAs("alice")
	w.reload(w.settings(signIn, "allow not vars {re.u.1} alice"))
	c.isRefusedPlainly(c.call("whoami"), "may not use")
}

package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// groupSSO is a sign-in service for forward_auth. It takes X-Session's word for
// who is there. alice is in the group staff, bob in guests, and others in none.
type groupSSO struct{ *httptest.Server }

func startGroupSSO(t *testing.T) groupSSO {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user := r.Header.Get("X-Session")
		if user == "" {
			http.Redirect(w, r, "/login", http.StatusFound)
			return
		}
		w.Header().Set("X-User", user)
		switch user {
		case "alice":
			w.Header().Set("X-Group", "staff")
		case "bob":
			w.Header().Set("X-Group", "guests")
		case "joiner":
			w.Header().Set("X-Group", strings.Repeat("staff,", 1500))
		case "outage":
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	t.Cleanup(server.Close)
	return groupSSO{server}
}

// settings run the further directives after the sign-in.
func (s groupSSO) settings(directives ...string) string {
	return fmt.Sprintf(`authorization_server
	authenticate {
		route {
			forward_auth %s {
				uri /
				copy_headers X-User X-Group
			}
			%s
		}
	}
	`, s.URL, strings.Join(directives, "\n"))
}

func (groupSSO) person(g *gateway, name string) *testbed.Browser {
	b := g.person(name)
	b.Header = http.Header{"X-Session": {name}}
	return b
}

func allowRule(matchers string) string { return "allow {\n" + matchers + "\n}\n" }

func TestAllowRule(t *testing.T) {
	t.Parallel()
	w, sso := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), startGroupSSO(t)
	rules := map[string]string{
		"header":      "header X-Group staff",
		"regexp":      "header_regexp x-group ^staff$",
		"negative":    "not header X-Group guests\nheader X-Group *",
		"placeholder": "expression `{header.X-Group} == 'staff'`",
		"call":        "expression `header({'X-Group': 'staff'})`",
		"actor":       "vars {http.mcp_oauth.actor} alice",
		"variable":    "vars group staff",
		"inner-map":   "vars {inner} yes",
		"outer-map":   "vars {outer} yes",
	}
	w.site = "map {header.X-Group} {outer} {\nstaff yes\n}"
	settings := sso.settings("vars group {header.X-Group}", "map {header.X-Group} {inner} {\nstaff yes\n}")
	unruled := settings
	for name, rule := range rules {
		settings += fmt.Sprintf("server %s $UPSTREAM {\n%s}\n", name, allowRule(rule))
		unruled += fmt.Sprintf("server %s $UPSTREAM\n", name)
	}
	alice, bob, carol := sso.person(w.gateway, "alice"), sso.person(w.gateway, "bob"), sso.person(w.gateway, "carol")

	w.start(w.settings(unruled, ""))
	early := map[string]*stockClient{}
	for name := range rules {
		early[name] = signedInClient(t, w.gateway, bob, name)
	}
	w.reload(w.settings(settings, ""))
	bob.Header.Set("X-Group", "staff")
	carol.Header.Set("X-Group", "staff")
	forged := []string{"X-Group", "staff", "X-User", "alice"}

	for name := range rules {
		t.Run(name, func(t *testing.T) {
			c := signedInClient(t, w.gateway, alice, name)
			c.actsAs("alice")
			assert.Equal(t, "with other headers", c.keep(c.renew()).call("whoami", "X-Group", "guests").Text(), "alice")
			assert.Equal(t, "a direct caller", whoami(alice, name), "alice")
			for _, outsider := range []*testbed.Browser{bob, carol} {
				c.isRefusedPlainly(assert.Must(outsider.CallTool("/mcp/"+name, "whoami", nil)), "may not use")
				answers(t, c.ask(outsider), http.StatusForbidden, "may not use")
				answers(t, assert.Must(outsider.Get("/oauth/mcp/connect/"+name)), http.StatusForbidden, "may not use")
				assert.Equal(t, "listed", statusOf(outsider, name), "")
			}

			// A token from before the rule is judged by it, unless its sign-in did not record enough.
			c = early[name]
			c.t = t
			if name == "variable" || name == "call" || strings.HasSuffix(name, "-map") {
				c.isSignedOut()
			} else {
				c.keep(c.renew()).isRefusedPlainly(c.call("whoami", forged...), "may not use")
			}
		})
	}

	stranger := unregisteredClient(t, w.gateway, "demo").net
	reply := assert.Must(stranger.Call("/mcp/demo", "initialize", nil, forged...))
	answers(t, reply.Page, http.StatusUnauthorized)
	assert.Equal(t, "the sign-in's redirect", reply.Header.Get("Location"), "")
	answers(t, assert.Must(sso.person(w.gateway, "outage").Call("/mcp/demo", "initialize", nil)).Page, http.StatusServiceUnavailable)

	joiner := sso.person(w.gateway, "joiner")
	signedInClient(t, w.gateway, joiner, "demo").actsAs("joiner")
	_, err := joiner.Until(newStockClient(t, w.gateway, "negative").authorizeURL(), testbed.ClientRedirectURI)
	assert.Contains(t, fmt.Sprint(err), "403", "too much for a gateway token")
}

func TestAllowRuleChanges(t *testing.T) {
	t.Parallel()
	w, sso := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), startGroupSSO(t)
	rule := func(matchers string, directives ...string) {
		w.reload(w.settings(sso.settings(directives...), allowRule(matchers)))
	}
	w.site = "map {header.X-Group} {outer} {\nstaff yes\n}"
	w.start(w.settings(sso.settings(), allowRule("header X-Group staff\nvars {outer} yes")))
	alice := sso.person(w.gateway, "alice")
	alice.Header.Set("X-Team", "ops") // her own claim, which nothing reads yet
	c := signedInClient(t, w.gateway, alice, "demo")

	// Other values for the same inputs apply at once, with no new sign-in.
	rule("header X-Group guests")
	c.isRefusedPlainly(c.call("whoami", "X-Group", "guests"), "may not use")
	rule("header X-Group guests\nheader X-Group staff\nvars {client_ip} 127.0.0.1")
	c.actsAs("alice")
	w.site = "map {header.X-Group} {outer} {\nstaff no\n}"
	rule("vars {outer} yes")
	c.isRefusedPlainly(c.call("whoami"), "may not use")
	rule("remote_ip 192.0.2.1")
	c.isRefusedPlainly(c.call("whoami"), "may not use")

	// What the sign-in did not look at is neither present nor absent.
	for _, matchers := range []string{
		"header X-Team ops", "not header X-Team interns", "not vars team interns", "expression `!header({'X-Team': 'interns'})`",
		"expression `{http.auth.user.team} != 'interns'`",
	} {
		rule(matchers, "request_header X-Team interns", "vars team interns")
		c.isSignedOut()
	}
	rule("header X-Team interns", "request_header X-Team interns")
	c.signIn(alice).actsAs("alice")
}

func TestAllowRuleWithBasicAuth(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.actor = ""
	settings := "authorization_server\nauthenticate {\nbasic_auth {\nalice " + string(assert.Must(bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost))) + "\n}\n}"
	w.start(w.settings(settings, allowRule("vars {http.auth.user.id} alice")))
	alice := w.person("alice")
	alice.SetBasicAuth("alice", "secret")
	c := signedInClient(t, w.gateway, alice, "demo")
	c.actsAs("alice")
	assert.Equal(t, "a direct caller", whoami(alice, "demo"), "alice")
	challenges := assert.Must(c.net.Call("/mcp/demo", "initialize", nil)).Header.Values("WWW-Authenticate")
	assert.Contains(t, challenges[0], "Bearer resource_metadata=")
	assert.Contains(t, challenges[1], "Basic")

	w.reload(w.settings(settings, allowRule("vars {http.auth.user.id} alice bob")))
	c.actsAs("alice")
	w.reload(w.settings(settings, allowRule("vars {http.auth.user.id} bob")))
	c.isRefusedPlainly(c.call("whoami"), "may not use")
}

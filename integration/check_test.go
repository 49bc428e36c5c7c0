package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// checkBed is a provider and a server, and a gateway that has not started.
func checkBed(t *testing.T) *quirkBed {
	b := &quirkBed{t: t, g: newGateway(t), name: "demo"}
	b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	b.person = b.g.person(b.name)
	return b
}

// runCheck also shows that the exit status is ok, that nothing is registered and that no secret is printed.
func (b *quirkBed) runCheck(ok bool, args ...string) string {
	b.t.Helper()
	out, errs, err := b.g.run(append([]string{"mcp-oauth", "check"}, args...)...)
	b.t.Log("\n" + out + errs)
	assert.Equal(b.t, "it succeeds", err == nil, ok)
	b.sent(testbed.RegisterPath, 0)
	b.sent(testbed.TokenPath, 0)
	assert.Lacks(b.t, out+errs, append(b.p.Secrets(), "hush", b.g.keys, "panic")...)
	return out
}

func TestCheckPrintsABlockThatWorks(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name    string
		ok      bool
		arrange func(*quirkBed)
		words   []string
	}{
		{"as it is", true, func(*quirkBed) {}, []string{"status 401", testbed.ResourceMetadataPath + ": found", "dynamic registration", "A login can work."}},
		{"every fix at once", false, func(b *quirkBed) {
			named("/mcp?key=hush", "/other")(b)
			b.callsItself(b.u.URL, b.u.URL)
			b.providerSays("registration_endpoint", nil, "client_id_metadata_document_supported", nil)
			b.p.AddClient(testbed.Client{ID: "static", Secret: "hush", RedirectURIs: []string{b.callback()}})
			b.g.env = []string{"DEMO_URL_FILE=" + b.g.write("url", b.url), "DEMO_CLIENT_ID=static", "DEMO_CLIENT_SECRET_FILE=" + b.g.write("secret", "hush")}
		}, []string{"cannot work yet", "resource metadata describes", "names another issuer", "no dynamic registration"}},
		{"a provider that nothing points to", false, func(b *quirkBed) {
			noResourceMetadata(b)
			b.g.env = []string{"DEMO_ISSUER=" + b.p.Issuer}
		}, []string{"nothing says which provider"}},
		{"a listed provider that publishes nothing", false, func(b *quirkBed) {
			b.resourceSays("authorization_servers", []string{b.u.URL + "/oauth"})
			b.g.env = []string{"DEMO_ISSUER=" + b.p.Issuer}
		}, []string{"publishes no metadata", "`token_endpoint`"}},
		{"a private host", false, func(b *quirkBed) {
			provider, _ := privateHost(b.t, proxyTo(b.p.URL))
			b.providerSays("token_endpoint", provider+testbed.TokenPath)
		}, []string{"private address"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			b := checkBed(t)
			c.arrange(b)
			out := b.runCheck(c.ok, b.url, "--name", b.name, "--public-url", b.g.publicURL)
			assert.Contains(t, out, append(c.words, b.callback())...)
			b.g.start(out[strings.Index(out, "\nserver "):])
			b.works()
		})
	}
}

func TestCheckAdvisesTheEndpoints(t *testing.T) {
	t.Parallel()
	b := checkBed(t)
	b.p.Intercept("/.well-known/*", notThere)
	b.preregister("hush", "")
	config := func() string {
		return b.g.write("Caddyfile", b.g.caddyfile("server demo "+b.url+" {\n"+b.settings+"}"))
	}
	assert.Contains(t, b.runCheck(false, "--config", config()), "authorization_endpoint {env.DEMO_AUTHORIZATION_ENDPOINT}", "token_endpoint {env.DEMO_TOKEN_ENDPOINT}")
	b.setEndpoints()
	assert.Contains(t, b.runCheck(true, "--config", config()), "the configured endpoints count")
}

func TestCheckNeverSuggestsAStrangersPlaceholder(t *testing.T) {
	t.Parallel()
	b := checkBed(t)
	b.u.SetResource("https://other.invalid/{env.MCP_OAUTH_KEY}")
	out := b.runCheck(false, b.url)
	assert.Lacks(t, out, "{env.MCP_OAUTH_KEY}")
	assert.Contains(t, out, "--public-url")
}

func TestCheckOfAConfig(t *testing.T) {
	t.Parallel()
	b := checkBed(t)
	b.transport(b.behindMutualTLS(""))
	open, static, guessed := checkBed(t), checkBed(t), checkBed(t)
	open.u.Intercept("/*", notThere)
	open.u.Intercept(testbed.MCPPath, testbed.Respond(200, `{"jsonrpc":"2.0","id":1,"result":{}}`))
	static.preregister("hush", "")
	providerAtOrigin(guessed)
	servers := fmt.Sprintf("server mutual %s {\n%s}\nserver open %s\nserver static %s {\n%sallow {\npath /*\n}\n}\nserver guessed %s\n",
		b.url, b.settings, open.url, static.url, static.settings, guessed.url)
	out := b.runCheck(true, "--config", b.g.write("Caddyfile", b.g.caddyfile(servers)))
	assert.Contains(t, out, "mutual (", "No login is needed", "the configured client_id", "a guess")

	// Caddy's own CA loads, and is not this server's.
	b.g.global = "pki {\nca local\n}"
	servers += "server untrusted " + b.url + " {\ntransport http {\ntls_trust_pool pki_root local\n}\n}\nserver typo " + static.u.URL + "/.well-known/mpc"
	out = b.runCheck(false, "--json", "--config", b.g.write("Caddyfile", b.g.caddyfile(servers)))
	var report struct {
		Servers []struct {
			Name        string
			OK          bool
			CallbackURL string `json:"callback_url"`
			Problems    []string
		}
	}
	assert.NoError(t, json.Unmarshal([]byte(out), &report))
	var results string
	for _, v := range report.Servers {
		results += fmt.Sprint(v.Name, " ", v.OK, ", ")
	}
	assert.Equal(t, "results", results, "mutual true, open true, static true, guessed true, untrusted false, typo false, ")
	assert.Equal(t, "callback", report.Servers[2].CallbackURL, b.g.publicURL+"/oauth/mcp/callback/static")
	assert.Contains(t, report.Servers[4].Problems[0], "unknown authority")
	assert.Contains(t, report.Servers[5].Problems[0], "does not look like an MCP endpoint")
}

func TestCheckRefusesBadUsage(t *testing.T) {
	t.Parallel()
	g := newGateway(t)
	for words, args := range map[string][]string{
		"either an MCP server's URL or --config": {},
		"must not hold a user name or password":  {"http://user:hush@127.0.0.1/mcp"},
		"no mcp_oauth handler":                   {"--config", g.write("empty.json", "{}")},
	} {
		_, errs, err := g.run(append([]string{"mcp-oauth", "check"}, args...)...)
		assert.Equal(t, "it fails", err != nil, true)
		assert.Contains(t, errs, words)
		assert.Lacks(t, errs, "hush")
	}
}

package upgrade

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// examples has a test for each example config of the released version.
// The test calls start with the variables that are the example's own.
var examples = map[string]func(w *world, start func(env ...string)){
	"example.Caddyfile":      testBasicAuthExample,
	"sso.Caddyfile":          testSSOExample,
	"multi-tenant.Caddyfile": testMultiTenantExample,
}

func TestReleasedExamplesGoOnWorking(t *testing.T) {
	t.Parallel()
	released := releasedBinary(t)
	files, err := filepath.Glob(filepath.Join(releasedDir, "examples", "*.Caddyfile"))
	rig.Check(t, err)
	files = append(files, filepath.Join(releasedDir, "example.Caddyfile"))
	if len(files) != len(examples) {
		t.Fatalf("the released examples are %q, but %d have a test", files, len(examples))
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			t.Parallel()
			test := examples[filepath.Base(file)]
			if test == nil {
				t.Fatal("this example has no test")
			}
			w := newWorld(t)
			test(w, func(env ...string) {
				env = append(env, "SITE_ADDRESS="+w.publicURL, "PUBLIC_URL="+w.publicURL, "MCP_OAUTH_KEY="+rig.Key)
				w.serving = &node{rig.StartCaddyFrom(t, released, fmt.Sprintf("import %q", file), env...), strings.TrimPrefix(w.publicURL, "http://")}
			})
		})
	}
}

func testBasicAuthExample(w *world, start func(...string)) {
	hash, err := bcrypt.GenerateFromPassword([]byte("password"), bcrypt.MinCost)
	w.check(err)
	start("ALICE_PASSWORD_HASH="+string(hash), "MCP_SERVER_URL="+w.upstream.Endpoint)
	alice := w.stranger()
	alice.browser.SetBasicAuth("alice", "password")
	w.expectSignInLasts(alice.accountAs("demo", "alice"))
}

func testSSOExample(w *world, start func(...string)) {
	proxy := w.startAuthService("/oauth2/auth", "X-Auth-Request-Email")
	start("OAUTH2_PROXY="+proxy, "LINEAR_URL="+w.upstream.Endpoint)
	w.expectSignInLasts(w.stranger(proofHeader, "alice@example.com").accountAs("linear", "alice"))

	page := w.expectStatus(http.StatusFound)(w.stranger().web().Do(http.MethodGet, "/oauth/mcp/", ""))
	if !strings.Contains(page.Location, "/oauth2/start") {
		w.Fatalf("a signed-out browser was sent to %s, want oauth2-proxy's sign-in", page.Location)
	}
}

// expectSignInLasts has a client sign in, upgrades, and calls in every way that there is.
func (w *world) expectSignInLasts(a account) {
	w.Helper()
	client := a.approvedClient()

	w.handOver()
	w.expectKept(client.caller())
	a.expectServed()
	a.approvedClient().caller().expectServed()
	a.usedBy(w.stranger()).expectRefused(http.StatusUnauthorized)
}

func testMultiTenantExample(w *world, start func(...string)) {
	app := w.startAuthService("/mcp-identity", "X-Tenant-Id", "X-User-Id", "X-Plan")
	start("APP="+app, "LINEAR_URL="+w.upstream.Endpoint, "WIKI_URL="+w.upstream.Endpoint, "SEARCH_URL="+w.upstream.Endpoint,
		"SEARCH_ISSUER="+w.provider.Issuer, "SEARCH_CLIENT_ID="+machineClient, "SEARCH_CLIENT_SECRET="+clientSecret)
	alice, owner, outsider := w.stranger(proofHeader, "acme alice pro"), w.stranger(proofHeader, "acme owner pro"), w.stranger(proofHeader, "globex alice free")
	linear, search := alice.accountAs("linear", "alice").connect(), alice.accountAs("search", machineClient)
	search.expectServed()
	wiki := owner.accountAs("wiki", "owner").connect().usedBy(alice)

	w.handOver()
	w.expectKept(linear, search)
	linear.usedBy(outsider).expectNotConnected()
	search.usedBy(outsider).expectRefused(http.StatusForbidden)

	// The shared account answers, and its tool rule hides all of the test server's tools.
	reply, err := wiki.web().Call(wiki.mcpPath(), "tools/list", nil)
	w.check(err)
	if !strings.Contains(string(reply.Result), `"tools":[]`) {
		w.Fatalf("got %v, want an empty list of tools", reply)
	}
}

// proofHeader stands for whatever tells the service behind forward_auth who is calling.
const proofHeader = "X-Proof"

// startAuthService stands in for that service, and returns its address.
// It answers with the words of proofHeader, each in one of these headers, and without any with 401.
func (w *world) startAuthService(path string, headers ...string) string {
	service := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		words := strings.Fields(r.Header.Get(proofHeader))
		if r.URL.Path != path || len(words) != len(headers) {
			reply.WriteHeader(http.StatusUnauthorized)
			return
		}
		for i, name := range headers {
			reply.Header().Set(name, words[i])
		}
	}))
	w.Cleanup(service.Close)
	return service.Listener.Addr().String()
}

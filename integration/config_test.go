package integration

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestExampleCaddyfile(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.env = append(w.secretFiles(), "PUBLIC_URL="+w.origin, "MCP_SERVER_URL="+w.upstream.Endpoint)
	w.startWith(string(assert.Must(os.ReadFile("../example.Caddyfile"))))
	alice := w.person("alice")
	answers(t, assert.Must(alice.Get(connectDemo)), http.StatusUnauthorized)
	alice.SetBasicAuth("alice", "secret")
	connect(t, alice, "demo")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

func TestDirectiveComesAfterTheSitesOwnAuthentication(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.actor, w.site = "", fmt.Sprintf("respond 404\nbasic_auth {\nalice %s\n}", assert.Must(bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)))
	own := t.TempDir()
	w.start(w.settings("storage file_system "+own, ""))
	alice := w.person("alice")
	alice.SetBasicAuth("alice", "secret")
	connect(t, alice, "demo")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	assert.Equal(t, "records in the global storage", len(w.stored()), 0)
	w.storage = own
	assert.Equal(t, "records in its own", len(w.recordsOf(record.Identity{Actor: "alice"}.HolderID())), 1)
}

func TestKeysWorkAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, key := w.connected("alice"), w.keys
	for _, saved := range []string{
		key + "\n", key + "\r\n", "\uFEFF " + key + " \n\n", seal.NewKey() + "\n" + key + "\n", seal.NewKey() + ", " + key,
		strings.NewReplacer("+", "-", "/", "_", "=", "").Replace(key),
	} {
		w.keys = "{file." + w.write("key", saved) + "}"
		w.reload(w.settings("", ""))
		assert.Equal(t, "status", statusOf(alice, "demo"), session.Connected)
	}
}

func TestBadConfigFailsAtLoadAndNamesTheFix(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	good := w.caddyfile(w.settings("", ""))
	replace := func(old, new string) string { return strings.Replace(good, old, new, 1) }
	with := func(settings string) string { return w.caddyfile(w.settings(settings, "")) }
	server := func(settings string) string { return w.caddyfile(w.settings("", settings)) }
	publicURL, key := "public_url "+w.publicURL, "encryption_key "+w.keys
	for _, c := range [][2]string{
		{replace(publicURL, ""), "public_url is required"},
		{replace(publicURL, "public_url gateway.test"), "public_url is not a full URL"},
		{replace(publicURL, "public_url http://gateway.test"), "public_url must use https"},
		{replace(publicURL, "public_url https://gateway.test/?a=b"), "public_url must not have a query"},
		{replace(publicURL, "public_url https://{host}"), "public_url"},
		{with(publicURL), "public_url is set twice"},
		{replace(key, ""), "encryption_key: no key given; make one with `caddy mcp-oauth keygen`"},
		{replace(key, "encryption_key {env.NOT_SET}"), "encryption_key: evaluated placeholder {env.NOT_SET} is empty"},
		{replace(key, "encryption_key hunter2!"), "key 1 is not base64"},
		{replace(key, key+" "+strings.Repeat("ab", 32)), "key 2 is base64 of 48 bytes, not 32"},
		{w.caddyfile(""), "no server is configured"},
		{with("sever x https://a.test"), "unknown option"},
		{with("server x"), "server takes a name and a URL"},
		{with("server a/b https://a.test"), "the name must be"},
		{with("server Demo https://a.test"), "the name is used twice"},
		{with("server x http://a.test/mcp"), "server x: the URL must use https"},
		{with("server x https://me:hunter2@a.test/mcp"), "must not hold a user name or password"},
		{with("server x https://a.test/mcp?access_token=hunter2"), "must not hold an access_token"},
		{with("authorization_server"), "needs an `authenticate` block"},
		{with("authenticate {\n}"), "authenticate is empty"},
		{with("allow_origins *"), "is not an origin"},
		{with("allow_hosts https://a.test"), "is not a host name"},
		{with("max_request_body lots"), "max_request_body takes a size"},
		{replace("actor {header.X-User}", "actor http.auth.user.id"), "write a placeholder in braces"},
		{with("tenant X-Tenant"), "write a placeholder in braces"},
		{replace("actor {header.X-User}", "actor {env.HOME}\nauthenticate {\nerror 401\n}"), "all who sign in would be one person"},
		{with("server x https://a.test/{http.auth.user.id}"), "the URL is the same for every request"},
		{server("tools deny [delete_all]"), "without brackets or quotes"},
		{server(`scopes ["read","write"]`), "without brackets or quotes"},
		{server("client_id a\nissuer $ISSUER\nclient_secret {SECRET}"), "use {env.NAME}"},
		{server("issuer https://a.test/.well-known/openid-configuration"), "not its metadata URL"},
		{with("storage"), "storage needs the name of a module"},
		{server(`header_up Authorization "Bearer hunter2"`), "OAuth is the only credential"},
		{server("client_id a"), "client_id needs issuer"},
		{server("client_secret hunter2"), "need client_id"},
		{server("client_secret hunter2 hunter2"), "client_secret has a missing, empty or extra value"},
		{server("client_id a\nissuer $ISSUER\nclient_secret {env.NOT_SET}"), "client_secret: evaluated placeholder"},
		{server("client_id a\nissuer $ISSUER\nclient_secret {enf.TYPO}"), "client_secret"},
		{server("client_id a\nissuer $ISSUER\nprivate_key hunter2"), "not an unencrypted PEM private key"},
		{server("client_id a\nissuer $ISSUER\nclient_metadata"), "client_id or client_metadata, not both"},
		{server("issuer a.test"), "issuer is not a full URL"},
		{server("grant password"), "grant must be"},
		{server("grant client_credentials"), "needs client_id, issuer, and client_secret or private_key"},
		{server("shared"), "shared needs at least one value"},
		{server("tools delete_*"), "tools takes allow or deny"},
		{server("allow {\n}"), "allow: it is empty"},
		{server("token_auth_method magic"), "token_auth_method must be"},
		{server("authorize_params redirect_uri x"), "cannot set redirect_uri"},
		{server("allow_private_hosts https://a.test"), "allow_private_hosts"},
		{server("transport fastcgi"), "only `transport http`"},
	} {
		page := w.load(c[0])
		assert.Contains(t, page.Body, `"error"`, c[1])
		assert.Lacks(t, page.Body, "hunter2", w.keys)
	}
	assert.Equal(t, "caller after all those", whoami(alice, "demo"), "alice")
}

func TestLoadingNeedsNoProviderAndWritesNothing(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	_, stderr, err := w.run("validate", "--config", w.write("Caddyfile", w.caddyfile(w.settings("", "issuer $ISSUER"))))
	if err != nil {
		t.Fatal(stderr)
	}
	assert.Equal(t, "requests", len(w.provider.Requests("/*"))+len(w.upstream.Requests("/*")), 0)
	assert.Equal(t, "stored keys", len(w.stored()), 0)
}

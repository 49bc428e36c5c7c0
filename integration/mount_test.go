package integration

import (
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// mount loads a site in which $GATEWAY is the block of a gateway at w.publicURL.
// Its sign-in sends strangers to a portal, which is told where to return them.
func (w *world) mount(site string) {
	w.t.Helper()
	block := func(publicURL string) string {
		return fmt.Sprintf("{\npublic_url %s\nencryption_key %s\nactor %s\n%s\n}", publicURL, w.keys, w.actor, w.settings(`
			authenticate {
				@stranger not header X-User *
				redir @stranger /portal?back={uri}
				request_header X-User {header.X-User}
			}
			authorization_server`, ""))
	}
	config := fmt.Sprintf("{\nadmin %s\npersist_config off\ndefault_bind 127.0.0.1\nstorage probed %s\n}\n%s {\n%s\n}", w.admin, w.storage, w.origin,
		strings.NewReplacer("$GATEWAY", block(w.publicURL), "$NEIGHBOUR", block(w.origin+"/neighbour"), "$ROOT", block(w.origin)).Replace(site))
	if w.process == nil {
		w.startWith(config)
	} else {
		answers(w.t, w.load(config), http.StatusOK)
	}
}

// worksAt takes the Go SDK's client, and a browser that has yet to sign in, to the gateway at publicURL.
func worksAt(t *testing.T, publicURL string) {
	t.Helper()
	stranger, alice := testbed.NewBrowser(publicURL, ""), testbed.NewBrowser(publicURL, "alice")
	alice.Header.Set("X-User", "alice")
	assert.Contains(t, assert.Must(stranger.Call("/mcp/demo", "initialize", nil)).Header.Get("WWW-Authenticate"),
		`resource_metadata="`+publicURL+`/.well-known/oauth-protected-resource/mcp/demo"`)
	back := assert.Must(url.Parse(assert.Must(stranger.Do(http.MethodGet, "/oauth/mcp/connect/demo", "")).Location)).Query().Get("back")
	assert.Equal(t, "where the portal returns the browser", back, assert.Must(url.Parse(publicURL)).Path+"/oauth/mcp/connect/demo")

	session, err := alice.SignIn(t.Context(), publicURL+"/mcp/demo")
	assert.NoError(t, err)
	defer session.Close()
	result := assert.Must(session.CallTool(t.Context(), &mcp.CallToolParams{Name: "whoami"}))
	assert.Equal(t, "the client's user", result.Content[0].(*mcp.TextContent).Text, "alice")
}

func TestMountsUnderAPath(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.publicURL += "/tools/gw"
	for _, site := range []string{
		"handle /tools/gw/* {\nmcp_oauth $GATEWAY\n}",
		"route /tools/gw* {\nmcp_oauth $GATEWAY\n}\nrespond \"an app\"",
		"mcp_oauth /tools/gw/* $GATEWAY",
		"handle /tools/gw/* {\nmcp_oauth $GATEWAY\nhandle {\nrespond 404\n}\n}",
		"handle /tools/gw/* {\nheader /tools/gw/oauth/* X-Robots-Tag none\nmcp_oauth $GATEWAY\n}",
		"handle_path /tools/gw/* {\nmcp_oauth $GATEWAY\n}\nhandle {\nrespond \"an app\"\n}",
		"uri strip_prefix /tools/gw\nmcp_oauth $GATEWAY",
		"handle_path /tools/* {\nhandle /gw/* {\nmcp_oauth $GATEWAY\n}\n}",
		"handle_path /tools/gw/* {\nmcp_oauth $GATEWAY\n}\nhandle_path /neighbour/* {\nmcp_oauth $NEIGHBOUR\n}\nhandle {\nmcp_oauth $ROOT\n}",
		"mcp_oauth $ROOT\nmcp_oauth $NEIGHBOUR\nmcp_oauth $GATEWAY",
	} {
		t.Log(site)
		w.mount(site)
		worksAt(t, w.publicURL)
		if strings.Contains(site, "$NEIGHBOUR") {
			worksAt(t, w.origin+"/neighbour")
			worksAt(t, w.origin)
		}
	}
	assert.Lacks(t, w.log(), "another path")

	w.mount("handle_path /tools/gw/* {\nmcp_oauth $GATEWAY\nrespond \"next {uri}\"\n}\nrespond \"an app\"")
	alice := w.person("alice")
	for _, path := range []string{"/other?a=b", "/mcp/typo", "/oauth/mcp/typo"} {
		assert.Equal(t, "what the next handler sees", assert.Must(alice.Get(path)).Body, "next "+path)
	}
	for _, path := range []string{"/.well-known/oauth-authorization-server", "/.well-known/oauth-authorization-server/tools/gw2", "/mcp/demo"} {
		assert.Equal(t, path, assert.Must(alice.Get(w.origin+path)).Body, "an app")
	}
	answers(t, assert.Must(alice.Get(w.origin+"/.well-known/OAuth-Protected-Resource/tools/gw/mcp/x")), http.StatusNotFound, "no such server")
	openID := fetchJSON(t, alice, "/.well-known/openid-configuration", http.StatusOK)
	assert.Equal(t, "what OpenID discovery requires", fmt.Sprint(openID["subject_types_supported"], openID["id_token_signing_alg_values_supported"],
		fetchJSON(t, alice, openID["jwks_uri"].(string), http.StatusOK)), "[public] [RS256] map[keys:[]]")
}

// The paths that the gateway routes to itself lie outside the operator's guards.
func TestMetadataPathsReachNoOtherHandler(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.publicURL += "/gw"
	const app = "\nrespond \"the private app\"\n"
	for _, inside := range []string{
		"mcp_oauth $GATEWAY" + app,
		"@m path_regexp ^/gw/(mcp|oauth|.well-known)/\nmcp_oauth @m $GATEWAY" + app,
		"@m header X-Agent yes\nmcp_oauth @m $GATEWAY" + app,
		"@app not path /gw/mcp/* /gw/oauth/*\nhandle @app {" + app + "}\nmcp_oauth $GATEWAY",
		"route {\nrespond *.php \"the private app\"\n}\nroute {\nmcp_oauth $GATEWAY\n}",
		"rewrite * /gw{uri}\nmcp_oauth $GATEWAY" + app,
		"rewrite * /app{uri}\nmcp_oauth /app/gw/mcp/* $GATEWAY" + app,
	} {
		w.mount("route /gw/* {\n" + inside + "\n}")
		for _, path := range []string{"/.well-known/oauth-protected-resource/gw/mcp/x.php", "/gw/admin/../../.well-known/oauth-authorization-server/gw"} {
			if page := visit(w.person("anybody"), w.origin+path); strings.Contains(page.Body, "private app") {
				t.Errorf("%s reaches the app in:\n%s", path, inside)
			}
		}
	}
	assert.Contains(t, w.log(), `"level":"warn"`, "route them there", "/.well-known/oauth-authorization-server/gw")
}

func TestMountsBehindAProxy(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	proxy := httputil.NewSingleHostReverseProxy(assert.Must(url.Parse(w.origin)))
	proxy.Transport = testbed.Loopback
	onlyBelow := func(next http.Handler) string {
		mux := http.NewServeMux()
		mux.HandleFunc("/gw/", func(w http.ResponseWriter, r *http.Request) {
			testbed.Body(r) // net/http cuts a reply that begins while the request's body is being read
			next.ServeHTTP(w, r)
		})
		return serveOpenly(t, mux.ServeHTTP) + "/gw"
	}
	w.publicURL = onlyBelow(proxy)
	w.mount("mcp_oauth $GATEWAY")
	worksAt(t, w.publicURL)

	w.publicURL = onlyBelow(http.StripPrefix("/gw", proxy))
	const step = "rewrite * /gw{uri}"
	for _, rest := range []string{"", "respond 404"} {
		w.mount("mcp_oauth $GATEWAY\n" + rest)
		for _, path := range []string{"/mcp/demo", "/oauth/mcp/"} {
			answers(t, assert.Must(testbed.NewBrowser(w.publicURL, "").Get(path)), http.StatusNotFound, "strips /gw", step)
		}
	}
	w.mount(step + "\nmcp_oauth $GATEWAY")
	worksAt(t, w.publicURL)
}

func TestAPublicURLThatMissesTheMountIsNamed(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	stranger, step := testbed.NewBrowser(w.origin+"/gw", ""), "set public_url to "+w.origin+"/gw."
	for _, row := range []struct {
		path, directive string
		status          int
	}{
		{"", "handle", http.StatusNotFound},
		{"/other", "handle", http.StatusNotFound},
		{"/other", "handle_path", http.StatusNotFound},
		{"", "handle_path", http.StatusUnauthorized}, // an alias, which serves those who are signed in
	} {
		w.publicURL = w.origin + row.path
		w.mount(row.directive + " /gw/* {\nmcp_oauth $GATEWAY\n}")
		answers(t, assert.Must(stranger.Call("/mcp/demo", "initialize", nil)).Page, row.status, step)
		answers(t, assert.Must(stranger.Get("/oauth/mcp/")), http.StatusNotFound, step)
	}
}

package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func fetchJSON(t *testing.T, b *testbed.Browser, address string, status int) (doc map[string]any) {
	t.Helper()
	page := assert.Must(b.Do(http.MethodGet, address, ""))
	answers(t, page, status)
	assert.Equal(t, address, page.Header.Get("Content-Type"), "application/json")
	assert.NoError(t, page.JSON(&doc))
	return doc
}

func TestSignInDiscovery(t *testing.T) {
	t.Parallel()
	for _, prefix := range []string{"", "/tools/gw"} {
		t.Run("prefix "+prefix, func(t *testing.T) {
			t.Parallel()
			w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
			w.publicURL += prefix
			w.start(w.settings(signInByHeader(""), ""))
			c := unregisteredClient(t, w.gateway, "demo")

			for _, name := range []string{"demo", "demo@work", "Demo", "demo/"} {
				document := w.publicURL + "/.well-known/oauth-protected-resource/mcp/" + name
				reply := assert.Must(c.net.Call("/mcp/"+name, "initialize", nil))
				answers(t, reply.Page, http.StatusUnauthorized)
				assert.Equal(t, "the challenge", reply.Header.Get("WWW-Authenticate"), `Bearer resource_metadata="`+document+`", scope="mcp"`)
				assert.Equal(t, "resource", fetchJSON(t, c.net, document, http.StatusOK)["resource"], any(w.publicURL+"/mcp/"+name))
			}
			forms := func(name, server string) []string {
				return []string{
					w.origin + "/.well-known/" + name + prefix + server, w.publicURL + "/.well-known/" + name + server,
					w.publicURL + server + "/.well-known/" + name,
				}
			}
			for _, server := range []string{"", "/mcp/demo"} {
				for _, address := range forms("oauth-protected-resource", server) {
					doc := fetchJSON(t, c.net, address, http.StatusOK)
					assert.Equal(t, address, fmt.Sprintln(doc["resource"], doc["authorization_servers"], doc["scopes_supported"]), w.publicURL+"/mcp/demo ["+w.publicURL+"] [mcp]\n")
				}
				for _, address := range append(forms("oauth-authorization-server", server), forms("openid-configuration", server)...) {
					assert.Contains(t, string(assert.Must(json.Marshal(fetchJSON(t, c.net, address, http.StatusOK)))),
						`"issuer":"`+w.publicURL+`"`, `"revocation_endpoint":"`+w.publicURL+`/oauth/mcp/revoke"`, `"private_key_jwt"`,
						`"code_challenge_methods_supported":["S256"]`, `"client_id_metadata_document_supported":true`,
						`"authorization_response_iss_parameter_supported":true`)
				}
			}
			for _, name := range []string{"oauth-protected-resource", "oauth-authorization-server", "openid-configuration"} {
				for _, address := range forms(name, "/mcp/typo") {
					fetchJSON(t, c.net, address, http.StatusNotFound)
				}
			}

			session, err := w.person("alice").SignIn(t.Context(), w.publicURL+"/mcp/demo")
			assert.NoError(t, err)
			defer session.Close()
			result := assert.Must(session.CallTool(t.Context(), &mcp.CallToolParams{Name: "whoami"}))
			assert.Equal(t, "the SDK client's user", result.Content[0].(*mcp.TextContent).Text, "alice")

			// With one server, a missing or vague resource can only mean that one.
			c = newStockClient(t, w.gateway, "demo")
			for _, resource := range []string{"", w.origin, w.origin + "/", w.publicURL} {
				c.keep(c.redeem(c.code(w.person("alice"), "resource", resource), "resource", resource)).actsAs("alice")
			}
		})
	}
}

func TestSignInRegistration(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader("")+"allow_origins https://inspector.example", "")
	c := unregisteredClient(t, w.gateway, "demo")
	loopback := `"redirect_uris":["` + c.redirect + `"]`

	for _, bad := range [][2]string{
		{`[]`, "invalid_client_metadata"},
		{`{"redirect_uris":"https://app.example/cb"}`, "invalid_client_metadata"},
		{`{"redirect_uris":["https://app.example/` + strings.Repeat("a", 4000) + `"]}`, "invalid_client_metadata"},
		{`{` + loopback + `,"logo_uri":"` + strings.Repeat("a", maxForm) + `"}`, "invalid_client_metadata"},
		{`{}`, "invalid_redirect_uri"},
		{`{"redirect_uris":["javascript:alert(1)","JavaScript:alert(1)","data:text/html,x","file:///x"]}`, "invalid_redirect_uri"},
		{`{"redirect_uris":["http://app.example/cb","https://app.example/cb#x","https://a@app.example/","/cb"]}`, "invalid_redirect_uri"},
	} {
		isOAuthError(t, assert.Must(c.net.Do(http.MethodPost, "/oauth/mcp/register", bad[0])), http.StatusBadRequest, bad[1])
	}
	ids := map[string]bool{}
	for range 50 {
		c.register(`{` + loopback + `}`)
		ids[c.id] = true
	}
	assert.Equal(t, "distinct client IDs", len(ids), 50)
	assert.Equal(t, "storage calls of registrations", fmt.Sprint(w.storageCalls()), "[]")
	assert.Equal(t, "stored keys", len(w.stored()), 0)

	alice := w.connected("alice")
	t.Run("fields", func(t *testing.T) {
		for _, fields := range []string{
			``, `,"scope":""`, `,"scope":"other"`, `,"client_name":null,"grant_types":null`, `,"token_endpoint_auth_method":"tls_client_auth"`,
			`,"grant_types":["authorization_code","refresh_token","urn:ietf:params:oauth:grant-type:device_code"]`,
		} {
			c := unregisteredClient(t, w.gateway, "demo")
			reply := c.register(`{` + loopback + fields + `}`)
			delete(reply, "client_id")
			delete(reply, "client_id_issued_at")
			assert.Equal(t, fields, string(assert.Must(json.Marshal(reply))),
				`{"grant_types":["authorization_code","refresh_token"],`+loopback+`,"response_types":["code"],"token_endpoint_auth_method":"none"}`)
			c.keep(c.redeem(c.code(alice, "scope", "mcp offline_access"))).actsAs("alice")
		}
	})

	t.Run("secrets", func(t *testing.T) {
		for _, method := range []string{"client_secret_post", "client_secret_basic"} {
			c := unregisteredClient(t, w.gateway, "demo")
			reply := c.register(`{` + loopback + `,"token_endpoint_auth_method":"` + method + `"}`)
			assert.Equal(t, "expiry", reply["client_secret_expires_at"], any(0.0))
			secret, code := reply["client_secret"].(string), c.code(alice)
			isOAuthError(t, c.redeem(code), http.StatusUnauthorized, "invalid_client")
			isOAuthError(t, c.redeem(code, "client_secret", "wrong"), http.StatusUnauthorized, "invalid_client")
			c.keep(c.redeem(code, "client_secret", secret))
			c.net.SetBasicAuth(c.id, "wrong")
			refused := c.renew("client_id", "")
			isOAuthError(t, refused, http.StatusUnauthorized, "invalid_client")
			assert.Contains(t, refused.Header.Get("WWW-Authenticate"), "Basic")
			c.net.SetBasicAuth(c.id, secret)
			c.keep(c.renew("client_id", "")).actsAs("alice")
		}
	})

	t.Run("redirect URIs", func(t *testing.T) {
		c := unregisteredClient(t, w.gateway, "demo")
		kept := `"cursor://anysphere.cursor-mcp/oauth/callback","https://app.example/cb","http://localhost/callback","http://127.0.0.1:33418/","http://[::1]/cb"`
		reply := c.register(`{"application_type":"web","redirect_uris":["javascript:alert(1)",` + kept + `,"http://app.example/cb"]}`)
		assert.Equal(t, "registered", string(assert.Must(json.Marshal(reply["redirect_uris"]))), "["+kept+"]")
		for uri, shown := range map[string]string{
			"cursor://anysphere.cursor-mcp/oauth/callback": "the app that opens cursor: links", "https://app.example/cb": "app.example",
			"http://localhost:51234/callback": "this computer", "http://127.0.0.1:51234/": "this computer", "http://[::1]:51234/cb": "this computer",
		} {
			c.redirect = uri // the browser stops short of it
			answers(t, c.ask(alice), http.StatusOK, uri, shown)
			code := c.code(alice)
			isOAuthError(t, c.redeem(code, "redirect_uri", "http://localhost/callback"), http.StatusBadRequest, "invalid_grant", "redirect_uri")
			c.keep(c.redeem(code))
		}
		for _, uri := range []string{
			"", "javascript:alert(1)", "http://app.example/cb", "https://app.example:8443/cb", "https://app.example/cb/", "https://app.example/cb?x=1",
			"https://app.example/CB", "https://app.example/cb/../cb", "https://app.example.evil.example/cb", "cursor://anysphere.cursor-mcp/oauth/other",
			"http://127.0.0.1:51234/callback", "http://localhost:51234/other", "https://localhost/callback", "http://localhost:1@evil.example/callback",
		} {
			answers(t, c.ask(alice, "redirect_uri", uri), http.StatusBadRequest, "redirect_uri is not one that the client registered")
		}
	})

	t.Run("CORS", func(t *testing.T) {
		preflight := func(path, origin string) *testbed.Page {
			return assert.Must(c.net.Do(http.MethodOptions, path, "", "Origin", origin, "Access-Control-Request-Method", "POST"))
		}
		for _, path := range []string{
			"/.well-known/oauth-authorization-server", "/.well-known/oauth-protected-resource/mcp/demo",
			"/oauth/mcp/register", "/oauth/mcp/token", "/oauth/mcp/revoke",
		} {
			answers(t, preflight(path, "https://any.example"), http.StatusNoContent)
			for _, method := range []string{http.MethodOptions, http.MethodGet, http.MethodPost} {
				header := assert.Must(c.net.Do(method, path, "", "Origin", "https://any.example")).Header
				assert.Equal(t, method+path, header.Get("Access-Control-Allow-Origin")+header.Get("Access-Control-Allow-Credentials"), "*")
			}
		}
		page := preflight("/mcp/demo", "https://inspector.example")
		answers(t, page, http.StatusNoContent)
		assert.Contains(t, page.Header.Get("Access-Control-Allow-Headers"), "Authorization", "Mcp-Protocol-Version", "Mcp-Method", "Mcp-Name")
		reply := assert.Must(c.net.Call("/mcp/demo", "initialize", nil, "Origin", "https://inspector.example"))
		answers(t, reply.Page, http.StatusUnauthorized)
		assert.Equal(t, "origin", reply.Header.Get("Access-Control-Allow-Origin")+reply.Header.Get("Access-Control-Allow-Credentials"), "https://inspector.example")
		assert.Contains(t, reply.Header.Get("Access-Control-Expose-Headers"), "WWW-Authenticate", "Mcp-Session-Id")
		for _, page := range []*testbed.Page{
			preflight("/mcp/demo", "https://any.example"), preflight("/oauth/mcp/authorize", "https://inspector.example"), preflight("/oauth/mcp/", "https://inspector.example"),
		} {
			answers(t, page, http.StatusForbidden)
			assert.Equal(t, page.URL, page.Header.Get("Access-Control-Allow-Origin"), "")
		}
	})
}

func TestSignInConsent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader("")+"server other $UPSTREAM", "")
	c, alice := newStockClient(t, w.gateway, "demo"), w.person("alice")

	answers(t, c.ask(c.net), http.StatusUnauthorized)
	form := c.ask(alice)
	answers(t, form, http.StatusOK, "alice", "Editor", "not verified", "demo", c.redirect, "this computer", testbed.ReadScope)
	assert.Equal(t, "framing", form.Header.Get("X-Frame-Options"), "DENY")
	assert.Contains(t, form.Header.Get("Content-Security-Policy"), "frame-ancestors 'none'")
	assert.Lacks(t, form.Header.Get("Content-Security-Policy")+form.Body, "form-action", "<script")

	for _, crossSite := range [][]string{{"Origin", "https://evil.example"}, {"Origin", "null", "Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "cross-site", "Origin", "https://evil.example"}} {
		answers(t, assert.Must(alice.Consent(form, "approve", crossSite...)), http.StatusForbidden, "another site")
	}
	answers(t, assert.Must(w.person("bob").Consent(form, "approve")), http.StatusForbidden, "someone else")
	late := w.ring().SealText(w.consentLabel("alice"), approval.Consent{Target: "demo", Expires: time.Now()})
	for _, request := range []string{"", late} {
		answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/authorize", "decision=approve&request="+request, "Content-Type", "application/x-www-form-urlencoded")), http.StatusForbidden, "expired")
	}
	answers(t, c.ask(alice, "decision", "approve"), http.StatusOK, "Approve")
	assert.Equal(t, "a denial", c.told(assert.Must(alice.Consent(form, "deny")).Location).Get("error"), "access_denied")
	assert.Equal(t, "status without consent", statusOf(alice, "demo"), session.Disconnected)
	assert.Equal(t, "logins without consent", w.provider.Counts().Registrations+w.provider.Counts().Authorizations, 0)

	// The provider's answer counts only in the browser that approved.
	callback := assert.Must(alice.UntilCallback(c.authorizeURL()))
	answers(t, assert.Must(w.person("alice").Do(http.MethodGet, callback, "")), http.StatusBadRequest, "browser")
	c.keep(c.redeem(c.told(assert.Must(alice.Do(http.MethodGet, callback, "")).Location).Get("code"))).actsAs("alice")

	// A stored provider token spares no client its consent, only the provider's page.
	second := unregisteredClient(t, w.gateway, "demo")
	second.register(`{"client_name":"<b>Bold</b>\u202e","redirect_uris":["` + c.redirect + `"]}`)
	form = second.ask(alice)
	answers(t, form, http.StatusOK, "<b>Bold</b>", testbed.ReadScope)
	assert.Lacks(t, form.Body, "<b>Bold", "\u202e")
	second.signIn(alice).actsAs("alice")
	assert.Equal(t, "logins", w.provider.Counts().Authorizations, 1)
	assert.Equal(t, "approved clients", len(approvedClients(alice)), 2)
	assert.Equal(t, "bob's", len(approvedClients(w.person("bob"))), 0)
	assert.Contains(t, w.log(), `"msg":"approval"`)

	for _, row := range [][]string{
		{"invalid_request", "code_challenge", ""}, {"invalid_request", "code_challenge", "short"},
		{"invalid_request", "code_challenge_method", "plain"}, {"invalid_request", "code_challenge_method", ""},
		{"unsupported_response_type", "response_type", "token"},
		{"invalid_target", "resource", ""}, {"invalid_target", "resource", w.origin}, {"invalid_target", "resource", w.origin + "/mcp/typo"},
		{"invalid_target", "resource", "https://evil.example/mcp/demo"}, {"invalid_target", "resource", "demo"},
	} {
		told := c.told(c.ask(alice, row[1:]...).Location)
		assert.Equal(t, fmt.Sprint(row), told.Get("error")+told.Get("code"), row[0])
	}
	answers(t, c.ask(alice, "client_id", "unknown"), http.StatusBadRequest, "invalid_client")
	answers(t, c.ask(alice, "state", strings.Repeat("s", 5000)), http.StatusBadRequest, "state is longer")
	answers(t, assert.Must(alice.Do(http.MethodGet, c.authorizeURL()+"&redirect_uri=x", "")), http.StatusBadRequest, "repeated")

	// Anyone can register any site, so an error does not lead there unasked.
	second.redirect = "https://evil.example/"
	second.register(`{"redirect_uris":["https://evil.example/"]}`)
	answers(t, second.ask(alice, "code_challenge", ""), http.StatusBadRequest, "PKCE is required")

	for _, pairs := range [][]string{
		{"resource", w.origin + "/mcp/demo/"}, {"scope", "claudeai"}, {"scope", "mcp mcp:more openid offline_access"}, {"redirect_uri", ""},
	} {
		c.keep(c.redeem(c.code(alice, pairs...), pairs...)).keep(c.renew(pairs...)).actsAs("alice")
	}
	c.keep(c.redeem(c.code(alice), "resource", "")).keep(c.renew("resource", "")).keep(c.renew("resource", w.origin)).actsAs("alice")

	w.provider.Intercept(testbed.AuthorizePath, denyAtProvider)
	assert.Equal(t, "the provider's denial", c.authorize(w.person("carol")).Get("error"), "access_denied")
	assert.Equal(t, "carol's clients", len(approvedClients(w.person("carol"))), 0)
}

func TestSignInConfigErrors(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for settings, words := range map[string]string{
		"authorization_server":                                       "needs an `authenticate` block",
		signInByHeader("token_lifetime 25h"):                         "between 1s and 24h",
		signInByHeader("client_document https://app.example/c `{}`"): "that exact URL",
		signInByHeader("client_document editor `{}`"):                "must be https",
	} {
		assert.Contains(t, w.load(w.caddyfile(w.settings(settings, ""))).Body, words)
	}
	c := unregisteredClient(t, w.gateway, "demo")
	answers(t, c.post("register"), http.StatusNotFound)
}

func TestStockClientSignsIn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "authenticate {\nrequest_header X-User {header.X-User}\n}\nauthorization_server", "")
	client, err := w.person("alice").SignIn(t.Context(), w.publicURL+"/mcp/demo")
	assert.NoError(t, err)
	defer client.Close()
	tools, err := client.ListTools(t.Context(), nil)
	assert.NoError(t, err)
	assert.Equal(t, "tools", len(tools.Tools), 3)
}

func TestAWaitingClientIsToldThatSigningInIsOff(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice, client := w.person("alice"), newStockClient(t, w.gateway, "demo")
	callback := assert.Must(alice.UntilCallback(client.authorizeURL()))
	w.reload(w.settings("", ""))
	told := client.told(assert.Must(alice.Do(http.MethodGet, callback, "")).Location)
	assert.Equal(t, "error", told.Get("error"), "temporarily_unavailable")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestSignInByMetadataDocument(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	site := testbed.NewProvider(testbed.ProviderOptions{TLS: true}) // only as the clients' web site
	t.Cleanup(site.Close)
	document := func(path, fields string) string {
		return fmt.Sprintf(`{"client_id":%q,"client_name":"Chat","redirect_uris":["http://localhost/callback","http://127.0.0.1/callback"]%s}`, site.URL+path, fields)
	}
	clientAt := func(t *testing.T, path string, serve testbed.Interceptor) *stockClient {
		site.Intercept(path, serve)
		c := unregisteredClient(t, w.gateway, "demo")
		c.id, c.redirect = site.URL+path, "http://localhost:51234/callback"
		return c
	}
	publish := func(t *testing.T, path, fields string) *stockClient {
		return clientAt(t, path, testbed.Respond(http.StatusOK, document(path, fields)))
	}
	botWall := testbed.Respond(http.StatusForbidden, "<html>", "Cf-Mitigated", "challenge")
	options := fmt.Sprintf("client_document %s/pinned {file.%s}\ntransport http {\ntls_trust_pool file %s\n}\n",
		site.URL, w.write("pinned.json", document("/pinned", "")), w.write("site.pem", string(site.CertificatePEM())))

	w.start(w.settings(signInByHeader(options), ""))
	alice := w.person("alice")
	answers(t, publish(t, "/private", "").ask(alice), http.StatusBadRequest, "private address", "allow_private_hosts")
	clientAt(t, "/pinned", botWall).signIn(alice).actsAs("alice")

	w.reload(w.settings(signInByHeader(options+"allow_private_hosts 127.0.0.1"), ""))
	c := publish(t, "/public", `,"token_endpoint_auth_method":"none","grant_types":["authorization_code","urn:ietf:params:oauth:grant-type:jwt-bearer"]`)
	answers(t, c.ask(c.net), http.StatusUnauthorized)
	isOAuthError(t, c.redeem("junk"), http.StatusBadRequest, "invalid_grant")
	assert.Equal(t, "fetches that were refused, pinned or for a stranger", len(site.Requests("/*")), 0)

	answers(t, c.ask(alice), http.StatusOK, "Chat", strings.TrimPrefix(site.URL, "https://"), "this computer")
	c.signIn(alice).keep(c.renew()).actsAs("alice")
	answers(t, c.ask(alice, "redirect_uri", "https://evil.example/callback"), http.StatusBadRequest, "redirect_uri")
	assert.Equal(t, "fetches", len(site.Requests("/public")), 1)

	for words, c := range map[string]*stockClient{
		"that exact URL":        clientAt(t, "/copy", testbed.Respond(http.StatusOK, document("/public", ""))),
		"a client_name":         publish(t, "/nameless", `,"client_name":""`),
		"redirect_uris needs":   publish(t, "/script", `,"redirect_uris":["javascript:alert(1)"]`),
		"cannot hold a secret":  publish(t, "/secret", `,"token_endpoint_auth_method":"client_secret_post"`),
		"limit of 64 KiB":       publish(t, "/large", `,"logo_uri":"`+strings.Repeat("a", 64<<10)+`"`),
		"not answer with JSON":  clientAt(t, "/page", testbed.Respond(http.StatusOK, "<html>")),
		"have a path":           publish(t, "/", ""),
		"without dot segments,": publish(t, "/a/../public", ""),
	} {
		answers(t, c.ask(alice), http.StatusBadRequest, "invalid_client", words)
	}
	answers(t, clientAt(t, "/walled", botWall).ask(alice), http.StatusServiceUnavailable, "403", "client_document")
	answers(t, clientAt(t, "/moved", testbed.Respond(http.StatusFound, "", "Location", "/target")).ask(alice), http.StatusBadRequest, "not followed")
	assert.Equal(t, "redirects followed", len(site.Requests("/target")), 0)

	// An answer without a fit document is the client's fault, and is not remembered.
	for i, unfit := range []testbed.Interceptor{
		testbed.Respond(http.StatusNotFound, ""), testbed.Respond(http.StatusGone, ""), testbed.Respond(http.StatusForbidden, ""),
		testbed.Respond(http.StatusAccepted, document("/mended3", "")), testbed.Respond(http.StatusOK, "{}"),
	} {
		path := fmt.Sprint("/mended", i)
		answers(t, clientAt(t, path, unfit).ask(alice), http.StatusBadRequest, "invalid_client")
		answers(t, publish(t, path, "").ask(alice), http.StatusOK, "Chat")
	}

	t.Run("private_key_jwt", func(t *testing.T) {
		key, stranger := assert.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), assert.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
		jwks := `{"keys":[{"kty":"future"},` + string(assert.Must(json.Marshal(jose.JSONWebKey{Key: key.Public()}))) + `]}`
		site.Intercept("/jwks", testbed.Respond(http.StatusOK, jwks))
		site.Intercept("/walled-jwks", botWall)
		byKey := func(path, fields string) *stockClient {
			return publish(t, path, `,"token_endpoint_auth_method":"private_key_jwt"`+fields)
		}
		assertion := func(c *stockClient, key *ecdsa.PrivateKey, edit func(*jwt.Claims)) []string {
			claims := jwt.Claims{Issuer: c.id, Subject: c.id, Audience: jwt.Audience{w.publicURL + "/oauth/mcp/token"}, Expiry: jwt.NewNumericDate(time.Now().Add(5 * time.Minute))}
			if edit != nil {
				edit(&claims)
			}
			signer := assert.Must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))
			return []string{"client_id", "", "client_assertion_type", oauth.AssertionType, "client_assertion", assert.Must(jwt.Signed(signer).Claims(claims).Serialize())}
		}

		c := byKey("/strict", `,"jwks_uri":"`+site.URL+`/jwks"`)
		code := c.code(alice)
		for _, credentials := range [][]string{
			nil, assertion(c, stranger, nil), append(assertion(c, key, nil), "client_assertion_type", "other"),
			{"client_assertion_type", oauth.AssertionType, "client_assertion", "eyJhbGciOiJub25lIn0.e30."},
			assertion(c, key, func(c *jwt.Claims) { c.Audience = jwt.Audience{"https://other.example"} }),
			assertion(c, key, func(c *jwt.Claims) { c.Issuer = "other" }),
			assertion(c, key, func(c *jwt.Claims) { c.Expiry = nil }),
			assertion(c, key, func(c *jwt.Claims) { c.Expiry = jwt.NewNumericDate(time.Now().Add(-time.Hour)) }),
			assertion(c, key, func(c *jwt.Claims) { c.Expiry = jwt.NewNumericDate(time.Now().Add(24 * time.Hour)) }),
		} {
			isOAuthError(t, c.redeem(code, credentials...), http.StatusUnauthorized, "invalid_client")
		}
		c.keep(c.redeem(code, assertion(c, key, nil)...))
		isOAuthError(t, c.renew(), http.StatusUnauthorized, "invalid_client")
		isOAuthError(t, c.post("revoke", "token", c.refresh), http.StatusUnauthorized, "invalid_client")
		c.keep(c.renew(assertion(c, key, func(c *jwt.Claims) { c.Audience = jwt.Audience{w.publicURL} })...)).actsAs("alice")

		c = byKey("/either", `,"token_endpoint_auth_methods_supported":["none","private_key_jwt"],"jwks":`+jwks)
		c.signIn(alice).keep(c.renew(assertion(c, key, nil)...))
		isOAuthError(t, c.renew(assertion(c, stranger, nil)...), http.StatusUnauthorized, "invalid_client")

		site.Intercept("/gone-jwks", testbed.Respond(http.StatusNotFound, ""))
		c = byKey("/keyless", `,"jwks_uri":"`+site.URL+`/gone-jwks"`)
		isOAuthError(t, c.redeem(c.code(alice), assertion(c, key, nil)...), http.StatusUnauthorized, "invalid_client", "404")

		c = byKey("/unreachable", `,"jwks_uri":"`+site.URL+`/walled-jwks"`)
		isOAuthError(t, c.redeem(c.code(alice), assertion(c, key, nil)...), http.StatusServiceUnavailable, "temporarily_unavailable")
	})
}

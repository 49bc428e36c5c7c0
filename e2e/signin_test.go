package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// signIn is a way to learn who is at the browser. It returns a function that starts one gateway
// node for the server "linear", and the forms that a first sign-in takes.
type signIn func(t *testing.T, gateway, storage string, linear *upstream) (startNode func(addr string), forms []string)

func byBasicAuth(t *testing.T, gateway, storage string, linear *upstream) (func(string), []string) {
	settings := basicAuth(t) + "authorization_server\nserver linear " + linear.url
	return func(addr string) { rig.StartCaddy(t, storage+site(addr, gateway, settings)) }, nil
}

func byOAuth2Proxy(t *testing.T, gateway, storage string, linear *upstream) (func(string), []string) {
	sso := startSSO(t, gateway)
	return func(addr string) { sso.startNode(t, addr, storage, linear.url) }, []string{"sign in at " + sso.company.issuer, "approve at " + sso.company.issuer}
}

// sso is oauth2-proxy and a company's provider, as examples/sso.Caddyfile needs them.
type sso struct {
	gateway, proxy string
	company        provider
}

func startSSO(t *testing.T, gateway string, flags ...string) sso {
	callback, proxy := gateway+"/oauth2/callback", rig.Addr()
	company := startProvider(t, "127.0.0.1", map[string]any{
		"client_id": "sso", "client_secret": password, "redirect_uris": []string{callback}, "grant_types": []string{"authorization_code", "refresh_token"},
	})
	rig.Start(t, proxy, nil, append([]string{
		rig.OAuth2ProxyBinary(t), "--http-address=" + proxy, "--set-xauthrequest", "--skip-provider-button", "--redirect-url=" + callback,
		"--cookie-csrf-per-request", "--cookie-csrf-per-request-limit=5",
		"--provider=oidc", "--oidc-issuer-url=" + company.issuer, "--client-id=sso", "--client-secret=" + password,
		"--scope=openid email", "--code-challenge-method=S256", "--email-domain=example.com",
		"--cookie-secret=" + (rand.Text() + rand.Text())[:32],
	}, flags...)...)
	return sso{gateway, proxy, company}
}

func (s sso) startNode(t *testing.T, addr, storage, linearURL string) {
	keyFile := filepath.Join(t.TempDir(), "keys")
	rig.Check(t, os.WriteFile(keyFile, []byte(rig.Key+"\n"), 0o600))
	rig.StartCaddy(t, storage+fmt.Sprintf("import %q", rig.Path(t, "../examples/sso.Caddyfile")),
		"SITE_ADDRESS=http://:"+rig.Port(addr), "PUBLIC_URL="+s.gateway, "MCP_OAUTH_KEY_FILE="+keyFile,
		"OAUTH2_PROXY="+s.proxy, "LINEAR_URL="+linearURL)
}

// Two nodes take turns, request by request, behind an HTTPS load balancer.
func TestStockClientsSignInWithOnlyTheURL(t *testing.T) {
	for name, by := range map[string]signIn{"basic_auth": byBasicAuth, "oauth2-proxy": byOAuth2Proxy} {
		for _, kind := range streamableClients {
			t.Run(name+"/"+kind, func(t *testing.T) {
				t.Parallel()
				chromium, oidc := startBrowser(t), startProvider(t, "localhost")
				linear := protect(t, startGoServer(t, true), oidc)
				nodes := []string{rig.Addr(), rig.Addr()}
				gateway := serve(t, httptest.NewTLSServer(roundRobin(nodes)))
				startNode, firstForms := by(t, gateway, fmt.Sprintf("{\nstorage file_system %q\n}\n", t.TempDir()), linear)
				for _, addr := range nodes {
					startNode(addr)
				}
				certificate := rig.NewCertificate(t)
				startClient := func(name string) client {
					open := func(url, until string) (string, error) { return chromium.visit(name, url, until) }
					return application{url: gateway + "/mcp/linear", open: open, certificate: certificate}.start(t, kind)
				}
				firstForms = append(firstForms, "approve at "+gateway, "sign in at "+oidc.issuer, "approve at "+oidc.issuer)

				t.Log("the whole chain, for two people")
				alice, bob := startClient("alice"), startClient("bob")
				linear.expectCall(t, alice, "alice")
				chromium.expectForms(t, firstForms...)
				linear.expectCall(t, bob, "bob")
				chromium.expectForms(t, firstForms...)
				for range nodes {
					linear.expectCall(t, alice, "alice")
				}
				chromium.expectForms(t)
				oidc.expectCounts(t, counts{"registration": 1, "authorization_code": 2})

				t.Log("naming a connected person in a header is no sign-in")
				expectChallenge(t, gateway+"/mcp/linear", certificate, http.Header{"X-Auth-Request-Email": {"alice@example.com"}})

				t.Log("the client repairs a revoked grant")
				oidc.control(t, "revoke")
				linear.expectCall(t, alice, "alice")
				chromium.expectForms(t, "approve at "+gateway, "approve at "+oidc.issuer)

				t.Log("the client steps up")
				linear.needsWrite.Store(true)
				linear.expectCall(t, alice, "alice")
				chromium.expectForms(t, "approve at "+gateway, "approve at "+oidc.issuer)
				for range nodes {
					linear.expectCall(t, alice, "alice")
				}
				chromium.expectForms(t)
			})
		}
	}
}

func expectChallenge(t *testing.T, url string, certificate *rig.Certificate, header http.Header) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	rig.Check(t, err)
	req.Header = header
	resp, err := certificate.Transport().RoundTrip(req)
	rig.Check(t, err)
	rig.Check(t, resp.Body.Close())
	if challenge := resp.Header.Get("WWW-Authenticate"); resp.StatusCode != http.StatusUnauthorized || !strings.Contains(challenge, "resource_metadata=") {
		t.Fatalf("got %s with the challenge %q, want the gateway's 401", resp.Status, challenge)
	}
}

func roundRobin(nodes []string) http.Handler {
	var turn atomic.Int64
	return relay(func() string { return nodes[int(turn.Add(1))%len(nodes)] })
}

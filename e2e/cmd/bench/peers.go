package main

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// A starter runs one way to the upstream, and returns it with a caller who may use it.
type starter func(*bench, path) (*proxy, caller)

func (b *bench) bearer() caller {
	user := b.newPerson().user
	return caller{user, "Authorization", "Bearer " + b.provider.Issue(testbed.Grant{User: user})}
}

func (b *bench) direct(way path) (*proxy, caller) {
	p := b.newProxy("no proxy", b.upstream(way).Listener.Addr().String(), way.backTLS)
	p.peer = true
	return p, b.bearer()
}

const stockDirective = `reverse_proxy %s {
	header_up Authorization %q
	transport http {
		keepalive_idle_conns_per_host 1024
		compression off
	}
}`

func (b *bench) stock(way path) (*proxy, caller) {
	fixed := b.bearer()
	p := b.startCaddy(b, build{"reverse_proxy", b.builds[0].path}, way, fmt.Sprintf(stockDirective, b.upstream(way).URL, fixed.value))
	p.peer = true
	return p, byHeader(fixed.user)
}

// oauth2Proxy signs in with plain OAuth, so that its cookie holds no ID token to decrypt.
func (b *bench) oauth2Proxy(way path) (*proxy, caller) {
	p, u := b.newProxy("oauth2-proxy", rig.Addr(), way.frontTLS), b.upstream(way)
	client := testbed.Client{ID: p.addr, Secret: "secret", RedirectURIs: []string{p.origin() + "/oauth2/callback"}}
	b.provider.AddClient(client)
	args := []string{
		rig.OAuth2ProxyBinary(b), "--upstream=" + u.URL, "--pass-access-token",
		"--pass-basic-auth=false", "--pass-user-headers=false", "--proxy-websockets=false", "--flush-interval=0s", "--upstream-timeout=0s",
		"--request-logging=false", "--auth-logging=false", "--standard-logging=false",
		"--cookie-secret=" + rig.Key[:32], "--cookie-secure=false", "--email-domain=*",
		"--provider=keycloak", "--client-id=" + client.ID, "--client-secret=" + client.Secret, "--redirect-url=" + client.RedirectURIs[0],
		"--login-url=" + b.provider.URL + testbed.AuthorizePath + "?resource=" + url.QueryEscape(u.endpoint()),
		"--redeem-url=" + b.provider.URL + testbed.TokenPath, "--validate-url=" + b.plain.URL + profilePath,
		"--resource=" + u.endpoint(), "--code-challenge-method=S256",
	}
	if way.frontTLS {
		args = append(args, "--http-address=-", "--https-address="+p.addr, "--tls-cert-file="+b.certificate.File, "--tls-key-file="+b.certificate.KeyFile)
	} else {
		args = append(args, "--http-address="+p.addr)
	}
	p.process, p.peer = rig.Start(b, p.addr, b.environment(), args...), true

	browser := testbed.NewBrowser(p.origin(), b.newPerson().user)
	callback, err := browser.Until("/oauth2/start", "/oauth2/callback")
	b.check(err)
	_, err = visit(browser, http.MethodGet, callback, http.StatusFound)
	b.check(err)
	var cookies []string
	for _, cookie := range browser.Client().Jar.Cookies(&url.URL{Scheme: "http", Host: p.addr}) {
		cookies = append(cookies, cookie.String())
	}
	return p, caller{browser.User, "Cookie", strings.Join(cookies, "; ")}
}

package e2e

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// provider is npm's oidc-provider.
type provider struct{ issuer string }

// counts says how often a provider saw each grant type, a registration, a revocation or an error.
type counts map[string]int

// startProvider runs a provider on a loopback host. The gateway is on 127.0.0.1, so to a browser
// "localhost" is another site.
func startProvider(t *testing.T, host string, clients ...map[string]any) provider {
	t.Helper()
	addr := rig.Addr()
	p := provider{"http://" + host + ":" + rig.Port(addr)}
	list, err := json.Marshal(append(clients, map[string]any{
		"client_id": "upstream", "client_secret": password, "grant_types": []string{}, "response_types": []string{},
	}))
	rig.Check(t, err)
	startScript(t, addr, []string{"ISSUER=" + p.issuer, "CLIENTS=" + string(list)}, "js/provider.js")
	return p
}

// control runs "expire" (all access tokens), "revoke" (all grants) or just "counts".
func (p provider) control(t *testing.T, action string) counts {
	t.Helper()
	seen, err := ask[counts](p.issuer+"/control/"+action, nil)
	rig.Check(t, err)
	return seen
}

func (p provider) expectCounts(t *testing.T, want counts) {
	t.Helper()
	if got := p.control(t, "counts"); !maps.Equal(got, want) {
		t.Fatalf("the provider saw %v, want %v", got, want)
	}
}

// verifier accepts the live tokens that were issued for resource.
func (p provider) verifier(resource string) auth.TokenVerifier {
	return func(_ context.Context, token string, _ *http.Request) (*auth.TokenInfo, error) {
		resp, err := (&http.Client{Transport: testbed.Loopback}).PostForm(p.issuer+"/token/introspection",
			url.Values{"token": {token}, "client_id": {"upstream"}, "client_secret": {password}})
		if err != nil {
			return nil, err
		}
		defer func() { _ = resp.Body.Close() }()
		var claims struct {
			Active          bool
			Aud, Sub, Scope string
			Exp             int64
		}
		if err := json.NewDecoder(resp.Body).Decode(&claims); err != nil {
			return nil, err
		}
		if !claims.Active || claims.Aud != resource {
			return nil, auth.ErrInvalidToken
		}
		return &auth.TokenInfo{UserID: claims.Sub, Scopes: strings.Fields(claims.Scope), Expiration: time.Unix(claims.Exp, 0)}, nil
	}
}

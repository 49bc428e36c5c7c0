package integration

import (
	"crypto/rand"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// signInByHeader turns the authorization server on, behind a sign-in that takes
// the word of X-User and X-Tenant.
func signInByHeader(options string) string {
	return `authenticate {
		@stranger not header X-User *
		route {
			respond @stranger 401
			request_header X-User {header.X-User}
			request_header X-Tenant {header.X-Tenant}
		}
	}
	authorization_server {
		` + options + `
	}
	`
}

// stockClient is an MCP client that signs in to the gateway step by step.
// Parameters come as pairs of name and value, and an empty value removes one.
type stockClient struct {
	t   *testing.T
	net *testbed.Browser // has nobody's identity

	id, redirect, connection string
	verifier                 string
	access, refresh          string
	secrets                  []string // every code and token that it was given
}

// unregisteredClient has yet to be given an id.
func unregisteredClient(t *testing.T, g *gateway, connection string) *stockClient {
	net := g.person("")
	net.Header.Del("X-User")
	return &stockClient{t: t, net: net, redirect: testbed.ClientRedirectURI, connection: connection, verifier: oauth2.GenerateVerifier()}
}

func newStockClient(t *testing.T, g *gateway, connection string) *stockClient {
	t.Helper()
	c := unregisteredClient(t, g, connection)
	c.register(`{"client_name":"Editor","redirect_uris":["` + c.redirect + `"]}`)
	return c
}

// signedInClient has been approved by person, and holds tokens.
func signedInClient(t *testing.T, g *gateway, person *testbed.Browser, connection string) *stockClient {
	t.Helper()
	return newStockClient(t, g, connection).signIn(person)
}

// at returns a copy of the client whose requests go to node.
func (c *stockClient) at(node *gateway) *stockClient {
	moved := *c
	moved.net = c.net.Via(node.origin)
	return &moved
}

func (c *stockClient) register(metadata string) (reply map[string]any) {
	c.t.Helper()
	page := assert.Must(c.net.Do(http.MethodPost, "/oauth/mcp/register", metadata, "Content-Type", "application/json"))
	answers(c.t, page, http.StatusCreated)
	assert.NoError(c.t, page.JSON(&reply))
	c.id = reply["client_id"].(string)
	return reply
}

func (c *stockClient) params(pairs ...string) string {
	values := url.Values{"client_id": {c.id}, "resource": {c.net.Gateway + "/mcp/" + c.connection}}
	for i := 0; i < len(pairs); i += 2 {
		if values.Set(pairs[i], pairs[i+1]); pairs[i+1] == "" {
			values.Del(pairs[i])
		}
	}
	return values.Encode()
}

// authorizeURL makes a new request each time.
func (c *stockClient) authorizeURL(pairs ...string) string {
	return "/oauth/mcp/authorize?" + c.params(append([]string{
		"response_type", "code", "redirect_uri", c.redirect, "state", "a b&c" + rand.Text(),
		"code_challenge", oauth2.S256ChallengeFromVerifier(c.verifier), "code_challenge_method", "S256",
	}, pairs...)...)
}

// ask opens the authorization URL and goes no further.
func (c *stockClient) ask(person *testbed.Browser, pairs ...string) *testbed.Page {
	return assert.Must(person.Do(http.MethodGet, c.authorizeURL(pairs...), "", "Accept", "text/html"))
}

// told reads a redirect to the client, which must carry state and iss.
func (c *stockClient) told(location string) url.Values {
	c.t.Helper()
	to, query, _ := strings.Cut(location, "?")
	assert.Equal(c.t, "the redirect", to, c.redirect)
	values := assert.Must(url.ParseQuery(query))
	assert.Contains(c.t, values.Get("state"), "a b&c")
	assert.Equal(c.t, "iss", values.Get("iss"), c.net.Gateway)
	return values
}

// authorize has person approve everything, and returns what the client is told.
func (c *stockClient) authorize(person *testbed.Browser, pairs ...string) url.Values {
	c.t.Helper()
	location, err := person.Until(c.authorizeURL(pairs...), c.redirect)
	assert.NoError(c.t, err)
	return c.told(location)
}

func (c *stockClient) code(person *testbed.Browser, pairs ...string) string {
	c.t.Helper()
	told := c.authorize(person, pairs...)
	assert.Equal(c.t, "error", told.Get("error_description"), "")
	c.secrets = append(c.secrets, told.Get("code"))
	return told.Get("code")
}

func (c *stockClient) post(endpoint string, pairs ...string) *testbed.Page {
	return assert.Must(c.net.Do(http.MethodPost, "/oauth/mcp/"+endpoint, c.params(pairs...), "Content-Type", "application/x-www-form-urlencoded"))
}

func (c *stockClient) redeem(code string, pairs ...string) *testbed.Page {
	return c.post("token", append([]string{"grant_type", "authorization_code", "code", code, "code_verifier", c.verifier, "redirect_uri", c.redirect}, pairs...)...)
}

func (c *stockClient) renew(pairs ...string) *testbed.Page {
	return c.post("token", append([]string{"grant_type", "refresh_token", "refresh_token", c.refresh}, pairs...)...)
}

// keep checks a token reply and takes its tokens.
func (c *stockClient) keep(page *testbed.Page) *stockClient {
	c.t.Helper()
	answers(c.t, page, http.StatusOK, `"token_type":"Bearer"`, `"scope":"mcp"`, `"expires_in":`, `"access_token":"mcpa_`, `"refresh_token":"mcpt_`)
	assert.Equal(c.t, "Cache-Control", page.Header.Get("Cache-Control"), "no-store")
	var tokens oauth2.Token
	assert.NoError(c.t, page.JSON(&tokens))
	c.access, c.refresh = tokens.AccessToken, tokens.RefreshToken
	c.secrets = append(c.secrets, c.access, c.refresh)
	return c
}

func (c *stockClient) signIn(person *testbed.Browser) *stockClient {
	c.t.Helper()
	return c.keep(c.redeem(c.code(person)))
}

func (c *stockClient) call(tool string, headers ...string) *testbed.Reply {
	return assert.Must(c.net.CallTool("/mcp/"+c.connection, tool, nil, append(headers, "Authorization", "Bearer "+c.access)...))
}

func (c *stockClient) actsAs(user string) {
	c.t.Helper()
	assert.Equal(c.t, "the client's user", whoami(c.net, c.connection, "Authorization", "Bearer "+c.access), user)
}

// isChallenged expects the gateway's own challenge.
func (c *stockClient) isChallenged(reply *testbed.Reply, status int, code string) {
	c.t.Helper()
	answers(c.t, reply.Page, status)
	assert.Equal(c.t, "challenges", len(reply.Header.Values("WWW-Authenticate")), 1)
	assert.Contains(c.t, reply.Header.Get("WWW-Authenticate"), `error="`+code+`"`, `/mcp/`+c.connection+`"`)
}

func (c *stockClient) isSignedOut() {
	c.t.Helper()
	c.isChallenged(c.call("whoami"), http.StatusUnauthorized, "invalid_token")
	isOAuthError(c.t, c.renew(), http.StatusBadRequest, "invalid_grant")
}

// isRefusedPlainly expects an error that makes no client open the browser.
func (c *stockClient) isRefusedPlainly(reply *testbed.Reply, words ...string) {
	c.t.Helper()
	if reply.Error == nil || reply.Status == http.StatusUnauthorized || reply.Header.Get("WWW-Authenticate") != "" {
		c.t.Fatalf("want an error without a challenge, got %v", reply)
	}
	assert.Contains(c.t, reply.Error.Message, words...)
}

func isOAuthError(t *testing.T, page *testbed.Page, status int, code string, words ...string) {
	t.Helper()
	answers(t, page, status, append(words, `"error":"`+code+`"`)...)
	assert.Equal(t, "the reply is JSON", json.Valid([]byte(page.Body)), true)
}

func ageApprovals(g *gateway, actor string, by time.Duration) {
	g.editPerson(actor, func(p *person.Person) {
		for i := range p.Approvals {
			a := &p.Approvals[i]
			a.Approved, a.Rotated = a.Approved.Add(-by), a.Rotated.Add(-by)
		}
	})
}

// approvedClients returns the revocation URLs on a person's connections page.
func approvedClients(person *testbed.Browser) (revokeURLs []string) {
	var reply struct {
		Clients []struct {
			RevokeURL string `json:"revoke_url"`
		}
	}
	_ = assert.Must(person.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).JSON(&reply) // or there are none
	for _, c := range reply.Clients {
		revokeURLs = append(revokeURLs, c.RevokeURL)
	}
	return revokeURLs
}

// awaitUse waits until a refresh has been copied into the person's record, which nobody else waits for.
func awaitUse(g *gateway, actor string) {
	assert.Eventually(g.t, "the record has the refresh", func() bool {
		approvals := assert.Must(person.Part.In(g.personOf(actor).Record)).Approvals
		return slices.ContainsFunc(approvals, func(a person.Approval) bool { return time.Since(a.Rotated) < time.Hour })
	})
}

package upgrade

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// client is an MCP client that signs in to the gateway one step at a time,
// so that a test can hand over between any two steps.
type client struct {
	w       *world
	account account // the one that it asks for

	ID           string `json:"client_id"`
	Secret       string `json:"client_secret"`
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`

	state, verifier string
}

// registerClient makes a public client with the method "none", and else one with a secret.
func (a account) registerClient(authMethod string) *client {
	a.w.Helper()
	c := &client{w: a.w, account: a, state: rand.Text(), verifier: rand.Text() + rand.Text()}
	metadata := fmt.Sprintf(`{"client_name":"Test client","redirect_uris":[%q],"token_endpoint_auth_method":%q}`, testbed.ClientRedirectURI, authMethod)
	page := a.w.expectStatus(http.StatusCreated)(a.w.stranger().web().Do(http.MethodPost, "/oauth/mcp/register", metadata, "Content-Type", "application/json"))
	a.w.check(page.JSON(c))
	return c
}

// approvedClient holds gateway tokens. The account gets connected on the way, if it is not yet.
func (a account) approvedClient() *client {
	a.w.Helper()
	c := a.registerClient("none")
	c.redeem(c.authorize())
	return c
}

func (c *client) authorizeURL() string {
	challenge := sha256.Sum256([]byte(c.verifier))
	return "/oauth/mcp/authorize?" + url.Values{
		"response_type":         {"code"},
		"client_id":             {c.ID},
		"redirect_uri":          {testbed.ClientRedirectURI},
		"state":                 {c.state},
		"code_challenge":        {base64.RawURLEncoding.EncodeToString(challenge[:])},
		"code_challenge_method": {"S256"},
		"resource":              {c.w.publicURL + c.account.mcpPath()},
	}.Encode()
}

// authorize has the person approve, and returns the code.
func (c *client) authorize() string {
	c.w.Helper()
	return c.codeAfter(c.authorizeURL())
}

// codeAfter has the person's browser go on from address until it is back at the client.
func (c *client) codeAfter(address string) string {
	c.w.Helper()
	redirect, err := c.account.web().Until(address, testbed.ClientRedirectURI)
	c.w.check(err)
	return c.codeIn(redirect)
}

func (c *client) codeIn(redirect string) string {
	c.w.Helper()
	parsed, err := url.Parse(redirect)
	c.w.check(err)
	query := parsed.Query()
	if query.Get("code") == "" || query.Get("state") != c.state {
		c.w.Fatalf("the browser was sent to %q, want a code and the state %s", redirect, c.state)
	}
	return query.Get("code")
}

func (c *client) post(endpoint string, form url.Values) (*testbed.Page, error) {
	form.Set("client_id", c.ID)
	if c.Secret != "" {
		form.Set("client_secret", c.Secret)
	}
	return c.w.stranger().web().Do(http.MethodPost, "/oauth/mcp/"+endpoint, form.Encode(), "Content-Type", "application/x-www-form-urlencoded")
}

func (c *client) tryRedeem(code string) (*testbed.Page, error) {
	return c.post("token", url.Values{"grant_type": {"authorization_code"}, "code": {code}, "code_verifier": {c.verifier}, "redirect_uri": {testbed.ClientRedirectURI}})
}

func (c *client) tryRefresh() (*testbed.Page, error) {
	return c.post("token", url.Values{"grant_type": {"refresh_token"}, "refresh_token": {c.RefreshToken}})
}

func (c *client) redeem(code string) {
	c.w.Helper()
	c.keepTokens(c.tryRedeem(code))
}

func (c *client) refresh() {
	c.w.Helper()
	c.keepTokens(c.tryRefresh())
}

func (c *client) keepTokens(page *testbed.Page, err error) {
	c.w.Helper()
	c.AccessToken, c.RefreshToken = "", ""
	c.w.check(c.w.expectStatus(http.StatusOK)(page, err).JSON(c))
}

func (c *client) revoke() {
	c.w.Helper()
	c.w.expectStatus(http.StatusOK)(c.post("revoke", url.Values{"token": {c.RefreshToken}}))
}

// caller uses the account with the client's present gateway token, and no other identity.
func (c *client) caller() account {
	return c.account.usedBy(c.w.stranger("Authorization", "Bearer "+c.AccessToken))
}

// expectEnded shows that neither of the client's tokens is accepted.
func (c *client) expectEnded() {
	c.w.Helper()
	c.caller().expectRefused(http.StatusUnauthorized)
	c.expectError("invalid_grant")(c.tryRefresh())
}

// expectError takes the results of a token request as they come.
func (c *client) expectError(want string) func(*testbed.Page, error) {
	return func(page *testbed.Page, err error) {
		c.w.Helper()
		c.w.check(err)
		var refusal struct{ Error string }
		c.w.check(page.JSON(&refusal))
		c.w.equal("the token endpoint's error", refusal.Error, want)
	}
}

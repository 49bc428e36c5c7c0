package rig

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// ErrInvalidGrant is the gateway's answer to a refresh token that it no longer takes.
var ErrInvalidGrant = errors.New("invalid_grant")

// Approval is what an MCP client holds once a person has approved it at the gateway.
// Each step takes the client's way to the gateway, so that each can go to another node.
type Approval struct {
	ClientID     string `json:"client_id"`
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`
}

// Approve registers a public client, has the person approve it for an MCP path, and redeems the code.
func Approve(person, client *testbed.Browser, mcpPath string) (a Approval, err error) {
	metadata := fmt.Sprintf(`{"redirect_uris":[%q],"token_endpoint_auth_method":"none","grant_types":["authorization_code","refresh_token"]}`, testbed.ClientRedirectURI)
	if a, err = a.updatedBy(client.Do(http.MethodPost, "/oauth/mcp/register", metadata, "Content-Type", "application/json")); err != nil {
		return a, err
	}
	config := oauth2.Config{ClientID: a.ClientID, RedirectURL: testbed.ClientRedirectURI, Endpoint: oauth2.Endpoint{AuthURL: "/oauth/mcp/authorize"}}
	verifier, resource := oauth2.GenerateVerifier(), oauth2.SetAuthURLParam("resource", person.Gateway+mcpPath)
	address, err := person.Until(config.AuthCodeURL("state", oauth2.S256ChallengeOption(verifier), resource), testbed.ClientRedirectURI)
	if err != nil {
		return a, err
	}
	answer, err := url.Parse(address)
	if err != nil {
		return a, err
	}
	return a.updatedBy(a.post(client, "token", url.Values{
		"grant_type": {"authorization_code"}, "code": {answer.Query().Get("code")}, "code_verifier": {verifier}, "redirect_uri": {testbed.ClientRedirectURI},
	}))
}

// Refresh returns the approval with its next tokens.
func (a Approval) Refresh(client *testbed.Browser) (Approval, error) {
	return a.updatedBy(a.post(client, "token", url.Values{"grant_type": {"refresh_token"}, "refresh_token": {a.RefreshToken}}))
}

// Revoke ends the approval.
func (a Approval) Revoke(client *testbed.Browser) error {
	return refusalIn(a.post(client, "revoke", url.Values{"token": {a.RefreshToken}}))
}

func (a Approval) post(client *testbed.Browser, endpoint string, form url.Values) (*testbed.Page, error) {
	form.Set("client_id", a.ClientID)
	return client.Do(http.MethodPost, "/oauth/mcp/"+endpoint, form.Encode(), "Content-Type", "application/x-www-form-urlencoded")
}

func (a Approval) updatedBy(page *testbed.Page, err error) (Approval, error) {
	if err = refusalIn(page, err); err == nil {
		err = page.JSON(&a)
	}
	return a, err
}

func refusalIn(page *testbed.Page, err error) error {
	var refusal struct{ Error string }
	switch {
	case err != nil || page.Status/100 == 2:
		return err
	case page.JSON(&refusal) == nil && refusal.Error == ErrInvalidGrant.Error():
		return fmt.Errorf("%w: %s", ErrInvalidGrant, page)
	}
	return errors.New(page.String())
}

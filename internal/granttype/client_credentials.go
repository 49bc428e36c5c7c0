package granttype

import (
	"context"
	"errors"
	"net/url"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// ClientCredentials gets a machine token, which stands for the gateway's own client.
type ClientCredentials struct{}

func newClientCredentials(settings Settings) (Type, error) {
	if !settings.Confidential {
		return nil, errors.New("grant client_credentials needs client_id, issuer, and client_secret or private_key")
	}
	return ClientCredentials{}, nil
}

func (ClientCredentials) NeedsLogin() bool    { return false }
func (ClientCredentials) ActsForPerson() bool { return false }
func (ClientCredentials) SessionKind() string { return "machine session" }

func (ClientCredentials) CanRenew(*oauth2.Token) bool { return true }

func (ClientCredentials) Renew(ctx context.Context, client *oauth.HTTPClient, grant oauth.Grant) (oauth.Grant, error) {
	return client.Request(ctx, grant, url.Values{"grant_type": {"client_credentials"}})
}

package granttype

import (
	"context"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// AuthorizationCode has a person log in once, and lives on refresh tokens after that.
type AuthorizationCode struct{}

func (AuthorizationCode) NeedsLogin() bool    { return true }
func (AuthorizationCode) ActsForPerson() bool { return true }
func (AuthorizationCode) SessionKind() string { return "session" }

func (AuthorizationCode) CanRenew(held *oauth2.Token) bool { return held.RefreshToken != "" }

func (AuthorizationCode) Renew(ctx context.Context, client *oauth.HTTPClient, grant oauth.Grant) (oauth.Grant, error) {
	return client.Refresh(ctx, grant)
}

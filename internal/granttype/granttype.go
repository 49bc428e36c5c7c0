// Package granttype has the ways to get a token: one file for each value of a
// server's grant setting. Storing, locking and caching are the same for all of
// them, and are in package session.
package granttype

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// Type is one way to get a token.
type Type interface {
	// NeedsLogin reports whether the first token takes a person in a browser.
	// If not, every token is asked for from a new discovery.
	NeedsLogin() bool

	// ActsForPerson reports whether a token stands for a person. If not, there
	// is no point in a session for each.
	ActsForPerson() bool

	// SessionKind goes into the name of a session's record, so that a change of
	// the setting never uses a token of the other type. It must never change.
	SessionKind() string

	// CheckClient returns why the type cannot work with a configured client
	// that has, or lacks, a secret or key.
	CheckClient(confidential bool) error

	// CanRenew reports whether Renew can follow the token held, which may be empty.
	CanRenew(held *oauth2.Token) bool

	// Renew gets the grant's next token without a browser.
	Renew(ctx context.Context, client *oauth.HTTPClient, grant oauth.Grant) (oauth.Grant, error)
}

var byName = map[string]Type{
	"authorization_code": AuthorizationCode{},
	"client_credentials": ClientCredentials{},
}

// Named returns the type for a value of the grant setting, which may be empty.
func Named(name string) (Type, error) {
	if t := byName[cmp.Or(name, "authorization_code")]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("grant must be %s, not %q", strings.Join(slices.Sorted(maps.Keys(byName)), " or "), name)
}

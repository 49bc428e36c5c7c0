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

	// CanRenew reports whether Renew can follow the token held, which may be empty.
	CanRenew(held *oauth2.Token) bool

	// Renew gets the grant's next token without a browser.
	Renew(ctx context.Context, client *oauth.HTTPClient, grant oauth.Grant) (oauth.Grant, error)
}

// Settings is what the types need to know of a server's config.
type Settings struct {
	Confidential bool // the configured client has a secret or a key
}

// byName makes each type, or says what its settings lack.
var byName = map[string]func(Settings) (Type, error){
	"authorization_code": func(Settings) (Type, error) { return AuthorizationCode{}, nil },
	"client_credentials": newClientCredentials,
}

// New returns the type for a value of the grant setting, which may be empty.
func New(name string, settings Settings) (Type, error) {
	newType := byName[cmp.Or(name, "authorization_code")]
	if newType == nil {
		return nil, fmt.Errorf("grant must be %s", strings.Join(slices.Sorted(maps.Keys(byName)), " or "))
	}
	return newType(settings)
}

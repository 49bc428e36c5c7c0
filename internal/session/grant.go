package session

import (
	"cmp"
	"context"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Grant is an oauth.Grant as it is stored. A configured client is left out,
// and its digest stands for it.
type Grant struct {
	oauth.Grant
	ClientDigest string `json:"client_mark,omitempty"`

	// RefusedCredentials is the digest of configured credentials that the provider
	// has refused. The grant is set aside until they change. Clearing it instead
	// would let one mistyped secret sign everybody out.
	RefusedCredentials string `json:"refused_secret,omitempty"`
}

// Usable returns the grant with its client, if the server's config still allows
// its use. A nil grant is not usable.
func (g *Grant) Usable(s *upstream.Server) (oauth.Grant, bool) {
	config := &s.OAuth
	if g == nil || g.RefusedCredentials == config.CredentialsDigest || config.Issuer != "" && !oauth.SameURL(config.Issuer, g.Provider.Issuer) {
		return oauth.Grant{}, false
	}
	full := g.Grant
	if g.ClientDigest != "" {
		full.Client = config.Client
		switch {
		case g.ClientDigest != config.ClientDigest:
			return oauth.Grant{}, false
		case config.Client.Key != nil:
			full.Client.AuthMethod = oauth.AuthJWT
		case config.Client.Secret != "":
			full.Client.AuthMethod = g.Provider.SecretMethod()
		}
	}
	full.Client.AuthMethod = cmp.Or(config.TokenAuthMethod, full.Client.AuthMethod)
	return full, true
}

// followedBy returns the stored form of next, which the provider gave for g.
func (g *Grant) followedBy(next oauth.Grant) *Grant {
	next.Client = g.Client
	return &Grant{Grant: next, ClientDigest: g.ClientDigest}
}

// newGrant discovers the provider, and returns the grant to ask it for, as yet without a client.
func (c Connection) newGrant(ctx context.Context, ses *Session) (*Grant, error) {
	d, err := c.Server.Discover(ctx, ses.Challenge, ses.Rejected)
	return &Grant{Grant: oauth.Grant{Provider: d.Provider, Resource: d.Resource, Asked: c.Server.Scopes(d, ses.Wanted)}}, err
}

// ScopesToAsk returns the scopes that a login would ask for. If discovery fails,
// it returns those known without it, and leaves it to the login to say so.
func (c Connection) ScopesToAsk(ctx context.Context, ses *Session) []string {
	g, _ := c.newGrant(ctx, ses)
	return g.Asked
}

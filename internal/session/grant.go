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

	// ClientIDDigest is set where ClientDigest covers further settings.
	ClientIDDigest string `json:"client_id_mark,omitempty"`

	// Settings is the digest of the settings under which the provider last gave
	// tokens. AuthMethod is how a client that is stored here proved itself then.
	Settings   string `json:"settings,omitempty"`
	AuthMethod string `json:"auth_method,omitempty"`

	// RefusedUnder is the digest of settings that may be why the provider has refused
	// the grant. It is set aside until they change. Clearing it instead would let
	// one mistyped setting sign everybody out.
	RefusedUnder string `json:"refused_under,omitempty"`

	// RefusedCredentials is the same for the client's credentials alone, as earlier versions stored it.
	RefusedCredentials string `json:"refused_secret,omitempty"`
}

// Usable returns the grant with its client, if the server's config still allows
// its use. A nil grant is not usable.
func (g *Grant) Usable(s *upstream.Server) (oauth.Grant, bool) {
	if g == nil || g.setAside(s) || !g.issuerFits(s) || g.ClientDigest != "" && g.ClientDigest != s.OAuth.ClientDigest {
		return oauth.Grant{}, false
	}
	return g.withClient(s), true
}

func (g *Grant) setAside(s *upstream.Server) bool {
	return g.RefusedUnder == s.OAuth.SettingsDigest || g.RefusedCredentials == s.OAuth.CredentialsDigest
}

func (g *Grant) issuerFits(s *upstream.Server) bool {
	return s.OAuth.Issuer == "" || oauth.SameURL(s.OAuth.Issuer, g.Provider.Issuer)
}

// withClient returns the grant with its own client, or else the configured one.
func (g *Grant) withClient(s *upstream.Server) oauth.Grant {
	config, full := &s.OAuth, g.withOwnClient()
	full.Provider.RevokeAt = config.Endpoints.Revocation
	switch {
	case g.ClientDigest != "":
		full.Client = config.Client
		if config.Client.Key != nil {
			full.Client.AuthMethod = oauth.AuthJWT
		} else if config.Client.Secret != "" {
			full.Client.AuthMethod = g.Provider.SecretMethod()
		}
	case g.Settings != "" || config.Client.ID != "":
		// The setting is meant for another client, or for later logins. It reaches only
		// the grants that were stored without a note of how they were got.
		return full
	}
	full.Client.AuthMethod = cmp.Or(config.TokenAuthMethod, full.Client.AuthMethod)
	return full
}

// withOwnClient has a registered or document client prove itself as it did at the login.
func (g *Grant) withOwnClient() oauth.Grant {
	full := g.Grant
	full.Client.AuthMethod = cmp.Or(g.AuthMethod, full.Client.AuthMethod)
	return full
}

// followedBy returns the stored form of next, which the provider gave for g.
func (g *Grant) followedBy(next oauth.Grant, s *upstream.Server) *Grant {
	stored := &Grant{Grant: next, ClientDigest: g.ClientDigest, ClientIDDigest: g.ClientIDDigest, Settings: s.OAuth.SettingsDigest}
	if stored.Client = g.Client; g.ClientDigest == "" {
		stored.AuthMethod = next.Client.AuthMethod
	}
	return stored
}

// newGrant discovers the provider, and returns the grant to ask it for, as yet without a client.
func (c Connection) newGrant(ctx context.Context, ses *Session) (*Grant, error) {
	d, err := c.Server.Discover(ctx, ses.Challenge, ses.Rejected)
	return &Grant{
		Grant:    oauth.Grant{Provider: d.Provider, Resource: d.Resource, Asked: c.Server.Scopes(d, ses.Wanted)},
		Settings: c.Server.OAuth.SettingsDigest, AuthMethod: c.Server.OAuth.TokenAuthMethod,
	}, err
}

// ScopesToAsk returns the scopes that a login would ask for. If discovery fails,
// it returns those known without it, and leaves it to the login to say so.
func (c Connection) ScopesToAsk(ctx context.Context, ses *Session) []string {
	g, _ := c.newGrant(ctx, ses)
	return g.Asked
}

package oauth

import (
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/oauth2"
)

// Grant is an authorization at a provider: asked for, and once it has a Reply, given.
// It carries its provider, so that a refresh goes only where the token came from.
type Grant struct {
	Provider Provider `json:"provider"`
	Client   Client   `json:"client,omitzero"`
	Resource string   `json:"resource,omitempty"`
	Asked    []string `json:"asked,omitempty"` // the scopes requested

	Reply    Document  `json:"token,omitempty"` // the token endpoint's replies, merged
	Received time.Time `json:"received,omitzero"`

	// BareRefresh records that the provider refuses resource on a refresh.
	BareRefresh bool `json:"bare_refresh,omitempty"`

	Unknown jsontext.Value `json:",embed"` // what a later version has stored
}

// Token returns the grant's tokens, which are empty until it is given. The
// expiry is zero where the provider stated no lifetime.
func (g Grant) Token() *oauth2.Token {
	token := &oauth2.Token{AccessToken: g.Reply.word("access_token"), RefreshToken: g.Reply.word("refresh_token")}
	if lifetime := g.Lifetime(); lifetime > 0 {
		token.Expiry = g.Received.Add(lifetime)
	}
	return token
}

// Scopes returns what was granted; a silent provider granted what was asked.
func (g Grant) Scopes() []string {
	if granted := SplitScopes(g.Reply.List("scope")...); granted != nil {
		return granted
	}
	return g.Asked
}

// Lifetime is zero where the provider stated none.
func (g Grant) Lifetime() time.Duration {
	const tenYears = 10 * 365 * 24 * 3600
	return time.Duration(g.Reply.number("expires_in", tenYears)) * time.Second
}

// AuthorizeURL returns where to send the browser. Each parameter appears once:
// ours replace the extra ones, which replace those in the provider's endpoint.
func (g Grant) AuthorizeURL(callback, state, verifier string, extra map[string]string) string {
	u, _ := url.Parse(g.Provider.Metadata.word("authorization_endpoint")) // discovery vetted it
	u.RawQuery = strings.ReplaceAll(u.RawQuery, ";", "%3B")               // or Query would drop that parameter
	query := url.Values{}
	if g.Provider.isGoogle() { // or it issues no refresh token
		query.Set("access_type", "offline")
		query.Set("prompt", "consent")
	}
	for name, values := range u.Query() {
		query.Set(name, values[0])
	}
	for name, value := range extra {
		query.Set(name, value)
	}
	if g.Resource != "" {
		query.Set("resource", g.Resource)
	}
	options := []oauth2.AuthCodeOption{oauth2.S256ChallengeOption(verifier)}
	for name := range query {
		if name != "scope" && !slices.Contains(ReservedParams, name) {
			options = append(options, oauth2.SetAuthURLParam(name, query.Get(name)))
		}
	}
	u.RawQuery, u.ForceQuery = "", false
	config := oauth2.Config{
		ClientID: g.Client.ID, RedirectURL: callback, Scopes: Union(strings.Fields(query.Get("scope")), g.Asked),
		Endpoint: oauth2.Endpoint{AuthURL: u.String()},
	}
	endpoint, params, _ := strings.Cut(config.AuthCodeURL(state, options...), "?")
	return endpoint + "?" + strings.ReplaceAll(params, "+", "%20") // the spelling of a space that every decoder knows
}

package testbed

import (
	"crypto/rand"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"
)

// The provider's paths. An issuer with a path has it appended to MetadataPath.
const (
	MetadataPath  = "/.well-known/oauth-authorization-server"
	RegisterPath  = "/register"
	AuthorizePath = "/authorize"
	TokenPath     = "/token"
	RevokePath    = "/revoke"
)

const (
	// UserHeader tells the provider who is signed in there.
	UserHeader = "X-Provider-User"
	// DefaultUser is signed in when UserHeader is missing.
	DefaultUser = "someone"
)

// Provider is a strict OAuth authorization server that approves at once. It
// demands PKCE S256, an exact redirect URI, the registered way of client
// authentication, and the same resource in every request of a grant. It rotates
// refresh tokens, and a spent token or code revokes the whole grant.
type Provider struct {
	*Server
	// Issuer is URL followed by ProviderOptions.IssuerPath.
	Issuer string

	mu       sync.RWMutex
	lifetime time.Duration
	rotate   bool
	wholly   bool
	counts   Counts
	clients  map[string]Client
	codes    map[string]*code
	access   map[string]accessToken
	refresh  map[string]*refreshToken
	secrets  map[string]bool
}

// ProviderOptions are fixed at the start. The zero value suits most uses.
type ProviderOptions struct {
	// IssuerPath is the path of the issuer, such as "/realms/x".
	IssuerPath string
	// TLS serves HTTPS and HTTP/2. See [Server.CertificatePEM].
	TLS bool
}

// Counts says what the provider has done. A request that it refused, or that an
// interceptor answered, shows only in [Server.Requests].
type Counts struct {
	Discoveries       int
	Registrations     int
	Authorizations    int
	Exchanges         int
	Refreshes         int
	ClientCredentials int
	Revocations       int
	// Reuses counts the spent refresh tokens and codes that were sent again.
	Reuses int
}

// Grant is what a token stands for. With client credentials, User is the client's ID.
type Grant struct {
	User, ClientID, Resource string
	Scopes                   []string
}

type grant struct {
	Grant
	revoked bool
}

type code struct {
	*grant
	redirectURI, challenge string
	spent                  bool
}

type accessToken struct {
	*grant
	expires time.Time
}

type refreshToken struct {
	*grant
	spent bool
}

// NewProvider starts a provider whose access tokens last an hour.
func NewProvider(options ProviderOptions) *Provider {
	mux := http.NewServeMux()
	p := &Provider{
		Server:   newServer(mux),
		lifetime: time.Hour,
		rotate:   true,
		clients:  map[string]Client{},
		codes:    map[string]*code{},
		access:   map[string]accessToken{},
		refresh:  map[string]*refreshToken{},
		secrets:  map[string]bool{},
	}
	mux.HandleFunc("GET "+MetadataPath+options.IssuerPath, p.serveMetadata)
	mux.HandleFunc("POST "+RegisterPath, p.serveRegister)
	mux.HandleFunc("GET "+AuthorizePath, p.serveAuthorize)
	mux.Handle("POST "+TokenPath, p.clientEndpoint(p.token))
	mux.Handle("POST "+RevokePath, p.clientEndpoint(p.revoke))
	p.start(options.TLS)
	p.Issuer = p.URL + options.IssuerPath
	return p
}

// Metadata returns a fresh copy of the RFC 8414 document.
func (p *Provider) Metadata() map[string]any {
	return map[string]any{
		"issuer":                                         p.Issuer,
		"authorization_endpoint":                         p.URL + AuthorizePath,
		"token_endpoint":                                 p.URL + TokenPath,
		"registration_endpoint":                          p.URL + RegisterPath,
		"revocation_endpoint":                            p.URL + RevokePath,
		"scopes_supported":                               []string{ReadScope, WriteScope},
		"response_types_supported":                       []string{"code"},
		"grant_types_supported":                          []string{"authorization_code", "refresh_token", "client_credentials"},
		"code_challenge_methods_supported":               []string{"S256"},
		"token_endpoint_auth_methods_supported":          []string{"none", "client_secret_post", "client_secret_basic", "private_key_jwt"},
		"client_id_metadata_document_supported":          true,
		"authorization_response_iss_parameter_supported": true,
	}
}

func (p *Provider) serveMetadata(w http.ResponseWriter, _ *http.Request) {
	p.locked(func() { p.counts.Discoveries++ })
	WriteJSON(w, http.StatusOK, p.Metadata())
}

// SetTokenLifetime applies to access tokens issued from now on.
func (p *Provider) SetTokenLifetime(d time.Duration) { p.locked(func() { p.lifetime = d }) }

// SetRotation(false) keeps refresh tokens valid, and out of refresh replies.
func (p *Provider) SetRotation(on bool) { p.locked(func() { p.rotate = on }) }

// RevokeWholly has a revocation end all that the user has granted the client,
// unspent codes included, and refuses the revocation of a token that has ended.
func (p *Provider) RevokeWholly() { p.locked(func() { p.wholly = true }) }

// LiveTokens counts the access and refresh tokens of a user that still work.
func (p *Provider) LiveTokens(user string) (n int) {
	p.locked(func() {
		for _, token := range p.access {
			if token.User == user && !token.revoked && time.Now().Before(token.expires) {
				n++
			}
		}
		for _, token := range p.refresh {
			if token.User == user && !token.revoked && !token.spent {
				n++
			}
		}
	})
	return n
}

// ExpireAccessTokens ends every access token now. Refresh tokens stay good.
func (p *Provider) ExpireAccessTokens() { p.locked(func() { clear(p.access) }) }

// RevokeGrants ends all tokens of these users, or of everyone if none is named.
func (p *Provider) RevokeGrants(users ...string) {
	end := func(g *grant) { g.revoked = g.revoked || len(users) == 0 || slices.Contains(users, g.User) }
	p.locked(func() {
		for _, token := range p.access {
			end(token.grant)
		}
		for _, token := range p.refresh {
			end(token.grant)
		}
	})
}

// Issue returns an access token for g without a login.
func (p *Provider) Issue(g Grant) (token string) {
	p.locked(func() { token = p.newAccessToken(&grant{Grant: g}) })
	return token
}

// Lookup returns the grant of an access token that is still good.
func (p *Provider) Lookup(token string) (Grant, bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	found, ok := p.access[token]
	if !ok || found.revoked || time.Now().After(found.expires) {
		return Grant{}, false
	}
	return found.Grant, true
}

// Counts returns the counts so far.
func (p *Provider) Counts() (counts Counts) {
	p.locked(func() { counts = p.counts })
	return counts
}

// Secrets returns every token, code, verifier, client secret and client
// assertion that the provider has issued or read. None belongs in a log or, in
// the clear, in storage.
func (p *Provider) Secrets() (secrets []string) {
	p.locked(func() { secrets = slices.Collect(maps.Keys(p.secrets)) })
	return secrets
}

func (p *Provider) locked(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
}

// The methods below need p.mu.

func (p *Provider) noteSecret(secret string) string {
	if secret != "" {
		p.secrets[secret] = true
	}
	return secret
}

func (p *Provider) newSecret(kind string) string { return p.noteSecret(kind + "-" + rand.Text()) }

func (p *Provider) newAccessToken(g *grant) string {
	token := p.newSecret("access")
	p.access[token] = accessToken{g, time.Now().Add(p.lifetime)}
	return token
}

package authserver

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"slices"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Client is an MCP client, as it describes itself.
type Client struct {
	Name         string   `json:"n,omitempty"`
	RedirectURIs []string `json:"r"`
	URIDigests   string   `json:"h,omitempty"` // of the redirect URIs that its ID has no room for
	SecretDigest string   `json:"s,omitempty"`
	Nonce        string   `json:"x,omitempty"` // tells two registrations of one product apart

	// Only a metadata document gives these.
	jwksURI string
	jwks    json.RawMessage
	needJWT bool
}

// Public reports whether the client has nothing to prove itself with.
func (c Client) Public() bool { return c.SecretDigest == "" && !c.needJWT }

// metadata is the part of RFC 7591 that the gateway reads.
type metadata struct {
	ClientID     string          `json:"client_id"`
	Name         string          `json:"client_name"`
	RedirectURIs []string        `json:"redirect_uris"`
	AuthMethod   string          `json:"token_endpoint_auth_method"`
	AuthMethods  []string        `json:"token_endpoint_auth_methods_supported"`
	JWKSURI      string          `json:"jwks_uri"`
	JWKS         json.RawMessage `json:"jwks"`
}

// A name is cut to maxName characters, and down to minName to keep a client ID short.
const (
	maxName = 100
	minName = 20
)

// readMetadata takes JSON or, from a client that sends everything so, a form.
func readMetadata(body []byte) (m metadata, ok bool) {
	if body = trim(body); isJSON(body) {
		err := json.Unmarshal(body, &m)
		return m, err == nil
	}
	form, err := ReadParams(body)
	m.Name, m.AuthMethod = form.Get("client_name"), form.Get("token_endpoint_auth_method")
	m.RedirectURIs = append(form["redirect_uris"], form["redirect_uris[]"]...)
	return m, err == nil && m.RedirectURIs != nil && len(form["client_name"]) <= 1 && len(form["token_endpoint_auth_method"]) <= 1
}

// client keeps the redirect URIs that are permitted, so that one odd URI does
// not shut a client out.
func (m metadata) client() (Client, error) {
	name := []rune(oauth.Printable(m.Name))
	c := Client{Name: string(name[:min(len(name), maxName)])}
	c.RedirectURIs = slices.DeleteFunc(slices.Clone(m.RedirectURIs), func(uri string) bool { return !permitted(uri) })
	if len(c.RedirectURIs) == 0 {
		return c, Errorf("invalid_redirect_uri", "redirect_uris needs an https URL, an http URL on loopback or an app's own scheme, without a fragment")
	}
	return c, nil
}

// Register answers a dynamic registration and stores nothing: the client ID is
// the registration. It needs no key, since anyone may register anything, so it
// also outlives every key rotation.
func Register(body []byte) (map[string]any, error) {
	m, ok := readMetadata(body)
	if !ok {
		return nil, Errorf("invalid_client_metadata", "the request is not a JSON object of client metadata")
	}
	c, err := m.client()
	if err != nil {
		return nil, err
	}
	c.Nonce = rand.Text()[:12]
	reply := map[string]any{
		"client_id_issued_at":        time.Now().Unix(),
		"redirect_uris":              c.RedirectURIs,
		"grant_types":                GrantTypes,
		"response_types":             []string{"code"},
		"token_endpoint_auth_method": oauth.AuthNone,
	}
	if m.AuthMethod == oauth.AuthPost || m.AuthMethod == oauth.AuthBasic {
		secret := rand.Text() + rand.Text()
		c.SecretDigest = seal.Digest(secret)
		reply["token_endpoint_auth_method"], reply["client_secret"], reply["client_secret_expires_at"] = m.AuthMethod, secret, 0
	}
	if len(c.pack()) > maxClientID {
		return nil, Errorf("invalid_client_metadata", "the redirect URIs are too long: the limit is about 2,500 characters in all")
	}
	if c = c.shortened(); c.Name != "" {
		reply["client_name"] = c.Name
	}
	reply["client_id"] = c.pack()
	return reply, nil
}

// Title is the name to show a person.
func (c Client) Title() string { return cmp.Or(c.Name, "An unnamed client") }

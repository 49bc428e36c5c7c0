package oauth

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"encoding/json"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// The ways in which a client proves itself at the token endpoint.
const (
	AuthNone  = "none"
	AuthPost  = "client_secret_post"
	AuthBasic = "client_secret_basic"
	AuthJWT   = "private_key_jwt"
)

// Client is the gateway's identity at a provider.
type Client struct {
	ID           string   `json:"id"`
	Secret       string   `json:"secret,omitempty"`
	AuthMethod   string   `json:"auth_method"`
	Registration Document `json:"registration,omitempty"`

	Key   crypto.Signer `json:"-"` // for AuthJWT
	KeyID string        `json:"-"`

	Unknown jsontext.Value `json:",embed"` // what a later version has stored
}

// Expired reports whether the provider said that the secret ends before t.
func (c Client) Expired(t time.Time) bool {
	at := c.Registration.number("client_secret_expires_at", 1e11)
	return c.Secret != "" && at > 0 && int64(at) <= t.Unix()
}

const authMethods = "token_endpoint_auth_methods_supported"

// SecretMethod chooses how to send a client secret. The form comes first,
// because providers disagree on how Basic credentials are escaped.
func (p Provider) SecretMethod() string {
	if p.Metadata.lists(authMethods, AuthBasic) && !p.Metadata.lists(authMethods, AuthPost) {
		return AuthBasic
	}
	return AuthPost
}

// ClientDocument returns the client ID metadata document to serve at id.
func ClientDocument(id, callback string) Document {
	metadata := describe(callback, nil)
	body, _ := json.Marshal(&metadata) // it holds only strings
	doc := parseDocument(body)
	doc.set("client_id", id)
	return doc
}

// notInNames is what strict providers refuse in a client's name.
var notInNames = regexp.MustCompile(`[^A-Za-z0-9]+`)

// describe returns the gateway's client metadata, as a public client.
func describe(callback string, scopes []string) registration {
	m := registration{
		ClientName:              "MCP gateway",
		RedirectURIs:            []string{callback},
		GrantTypes:              grantTypes(true),
		ResponseTypes:           []string{"code"},
		TokenEndpointAuthMethod: AuthNone,
		ApplicationType:         "web",
		Scope:                   strings.Join(scopes, " "),
	}
	if u, err := url.Parse(callback); err == nil {
		m.ClientName += " at " + strings.Trim(notInNames.ReplaceAllString(u.Hostname(), "-"), "-")
		if u.Scheme == "http" { // only on loopback, and no web client may have that
			m.ApplicationType = "native"
		}
	}
	return m
}

func grantTypes(refresh bool) []string {
	if refresh {
		return []string{"authorization_code", "refresh_token"}
	}
	return []string{"authorization_code"}
}

// negotiate sends a registration, and gives way on each field that the provider
// objects to, but for an authMethod that the operator has chosen. It returns the last reply.
func (hc *HTTPClient) negotiate(ctx context.Context, endpoint string, ask *registration, authMethod string) (reply Reply, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*fetchTimeout) // for all attempts
	defer cancel()
	var sent []byte
	for left := slices.Clone(concessions); ; {
		ask.TokenEndpointAuthMethod = cmp.Or(authMethod, ask.TokenEndpointAuthMethod)
		if body, _ := json.Marshal(ask); !bytes.Equal(body, sent) { // it holds only strings
			sent = body
			reply, err = hc.fetch(ctx, http.MethodPost, endpoint, string(body), "application/json")
		}
		i := objectedTo(left, reply)
		if i < 0 {
			return reply, err
		}
		left[i].change(ask)
		left = slices.Delete(left, i, i+1)
	}
}

// Register creates a client at the provider: a public one where the provider
// has those, unless authMethod says otherwise.
func (hc *HTTPClient) Register(ctx context.Context, p Provider, callback string, scopes []string, authMethod string) (Client, error) {
	ask := describe(callback, scopes)
	if !p.Metadata.lists(authMethods, AuthNone) && (p.Metadata.lists(authMethods, AuthPost) || p.Metadata.lists(authMethods, AuthBasic)) {
		ask.TokenEndpointAuthMethod = p.SecretMethod()
	}
	const grants = "grant_types_supported"
	ask.GrantTypes = grantTypes(len(p.Metadata.List(grants)) == 0 || p.Metadata.lists(grants, "refresh_token"))
	reply, err := hc.negotiate(ctx, p.Metadata.word("registration_endpoint"), &ask, authMethod)
	if err != nil {
		return Client{}, err
	}
	doc := parseDocument(reply.Body)
	if !reply.OK() || doc.word("client_id") == "" {
		return Client{}, registrationError(p, callback, reply)
	}
	c := Client{ID: doc.word("client_id"), Secret: doc.Text("client_secret"), Registration: doc}
	// A provider that issues a secret wants it back, whatever method it reports.
	switch c.AuthMethod = strings.ToLower(doc.word("token_endpoint_auth_method")); {
	case c.Secret == "":
		c.AuthMethod = AuthNone
	case authMethod != "":
		c.AuthMethod = authMethod
	case c.AuthMethod == AuthPost || c.AuthMethod == AuthBasic:
	case ask.TokenEndpointAuthMethod != AuthNone:
		c.AuthMethod = ask.TokenEndpointAuthMethod
	default:
		c.AuthMethod = p.SecretMethod()
	}
	return c, nil
}

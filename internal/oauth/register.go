package oauth

import (
	"cmp"
	"context"
	"crypto"
	"encoding/json"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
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

// describe returns the gateway's client metadata, as a public client.
func describe(callback string, scopes []string) oauthex.ClientRegistrationMetadata {
	m := oauthex.ClientRegistrationMetadata{
		ClientName:              "MCP gateway",
		RedirectURIs:            []string{callback},
		GrantTypes:              []string{"authorization_code", "refresh_token"},
		ResponseTypes:           []string{"code"},
		TokenEndpointAuthMethod: AuthNone,
		ApplicationType:         "web",
		Scope:                   strings.Join(scopes, " "),
	}
	if u, err := url.Parse(callback); err == nil {
		m.ClientName += " at " + u.Host
		if u.Scheme == "http" { // only on loopback, and no web client may have that
			m.ApplicationType = "native"
		}
	}
	return m
}

// Register creates a client at the provider: a public one where the provider
// has those, unless authMethod says otherwise.
func (hc *HTTPClient) Register(ctx context.Context, p Provider, callback string, scopes []string, authMethod string) (Client, error) {
	ask := describe(callback, scopes)
	if !p.Metadata.lists(authMethods, AuthNone) && (p.Metadata.lists(authMethods, AuthPost) || p.Metadata.lists(authMethods, AuthBasic)) {
		ask.TokenEndpointAuthMethod = p.SecretMethod()
	}
	ask.TokenEndpointAuthMethod = cmp.Or(authMethod, ask.TokenEndpointAuthMethod)
	if grants := "grant_types_supported"; len(p.Metadata.List(grants)) > 0 && !p.Metadata.lists(grants, "refresh_token") {
		ask.GrantTypes = ask.GrantTypes[:1]
	}
	body, err := json.Marshal(&ask)
	if err != nil {
		return Client{}, err
	}
	endpoint := p.Metadata.word("registration_endpoint")
	reply, err := hc.fetch(ctx, http.MethodPost, endpoint, string(body), "application/json")
	if err != nil {
		return Client{}, err
	}
	doc := parseDocument(reply.Body)
	if reply.Status == http.StatusBadRequest && len(scopes) > 0 && strings.Contains(strings.ToLower(complaint(doc)), "scope") {
		return hc.Register(ctx, p, callback, nil, authMethod) // it settles scopes at the login
	}
	if !reply.OK() || doc.word("client_id") == "" {
		return Client{}, registrationError(p, callback, reply, doc)
	}
	c := Client{ID: doc.word("client_id"), Secret: doc.Text("client_secret"), Registration: doc}
	// A provider that issues a secret wants it back, whatever method it reports.
	switch c.AuthMethod = strings.ToLower(doc.word("token_endpoint_auth_method")); {
	case c.Secret == "":
		c.AuthMethod = AuthNone
	case c.AuthMethod != AuthPost && c.AuthMethod != AuthBasic:
		c.AuthMethod = p.SecretMethod()
	}
	return c, nil
}

// complaint is what a refusal says, in OAuth's fields or a web framework's.
func complaint(doc Document) string {
	return Printable(doc.Text("error") + " " + cmp.Or(doc.Text("error_description"), doc.Text("message"), doc.Text("detail")))
}

func registrationError(p Provider, callback string, reply Reply, doc Document) error {
	what := Redact(p.Metadata.word("registration_endpoint")) + " answers with " + reply.Describe()
	switch said := complaint(doc); {
	case reply.unavailable():
		e := outage("registration failed: %s", what)
		e.RetryAfter = reply.retryAfter()
		return e
	case said != "":
		what += " (" + said + ")"
	case reply.OK():
		what += " but no client_id"
	}
	if p.Guessed() {
		e := p.Unconfirmed()
		e.Message += ". The default " + what
		return e
	}
	e := NeedsClient(p, callback, "the provider refused to register the gateway: "+what)
	if p.ReadsClientMetadata() {
		e.Message += ", or try `client_metadata`"
	}
	return e
}

// NeedsClient tells an operator how to do without dynamic registration.
func NeedsClient(p Provider, callback, because string) *Error {
	return refused("%s. Have the provider approve a client with exactly the callback URL %s, then set `client_id`, `client_secret` and `issuer %s`",
		because, callback, Redact(p.Issuer)).fixedBy("client_id", "")
}

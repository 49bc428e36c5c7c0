// Package upstream has the configured MCP servers in their running form: where
// they are, who holds their sessions, and how to find their providers.
package upstream

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/granttype"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// Server is an MCP server behind the gateway.
type Server struct {
	Name     string
	Endpoint *url.URL
	URL      string // Endpoint in a form that is fit to show

	// Whose session a caller uses, and how that session's token is got, are two
	// separate questions.
	Holding   Holding
	Managers  []string // who may connect and disconnect a session that is held per tenant
	GrantType granttype.Type

	OAuth     Settings
	Headers   Headers
	Tools     *mcpwire.ToolRules // nil without rules
	Transport http.RoundTripper  // for MCP requests
	HTTP      *oauth.HTTPClient  // for OAuth requests

	// NewCatalog sets these.
	CallbackURL string
	DocumentURL string // of the gateway's client ID metadata document
	Requests    telemetry.Requests

	sessionName [16]byte // of the default account
	discoveries discoveries
}

// Holding says whose session a caller uses.
type Holding int

// The holdings.
const (
	PerPerson Holding = iota // their own
	PerTenant                // the one that their whole tenant shares
)

// Settings is what the operator has said about a server's OAuth.
type Settings struct {
	Issuer          string
	CallbackIssuer  string
	Resource        string
	Scopes          []string
	AuthorizeParams map[string]string
	TokenAuthMethod string
	Endpoints       oauth.Endpoints

	// Client is the configured client. Its ID is empty if there is none.
	Client oauth.Client

	// ClientDigest stands for Client in storage, where the client itself never goes.
	ClientDigest string

	// CredentialsDigest changes with every setting that could make a provider
	// accept a client that it has refused.
	CredentialsDigest string

	// SettingsDigest changes with every setting that a provider or the server could notice.
	SettingsDigest string

	PreferDocument    bool   // use a metadata document even where registration is offered
	ClientMetadataURL string // of a document that is hosted elsewhere
}

// Shared reports whether several people use one session.
func (s *Server) Shared() bool { return s.Holding == PerTenant }

// Holder returns whose session the caller uses.
func (s *Server) Holder(caller record.Identity) record.Identity {
	if s.Shared() {
		caller.Actor = ""
	}
	return caller
}

// MayManage returns why the caller cannot connect or disconnect the session that they use.
func (s *Server) MayManage(caller record.Identity) error {
	switch {
	case !s.GrantType.NeedsLogin():
		return problem.New(http.StatusBadRequest, "%s uses a machine token, so there is nothing to connect or disconnect.", s.Name)
	case s.Shared() && !slices.Contains(s.Managers, caller.Actor):
		return problem.Forbidden("%s is a shared account. Only the people who manage it may connect or disconnect it.", s.Name)
	}
	return nil
}

// nameSession binds an account to this server's URL and callback.
func (s *Server) nameSession(account string) [16]byte {
	endpoint := *s.Endpoint
	if endpoint.Path == "" {
		endpoint.Path = "/"
	}
	return record.Hash(s.GrantType.SessionKind(), account, endpoint.String(), s.CallbackURL)
}

// MessageURL resolves the URL in an endpoint event of the HTTP+SSE transport.
func (s *Server) MessageURL(reference string) (*url.URL, error) {
	target, err := s.Endpoint.Parse(strings.TrimSpace(reference))
	if err != nil || target.User != nil || oauth.Origin(target.String()) != oauth.Origin(s.Endpoint.String()) {
		return nil, errors.New("its endpoint event points to another origin, where the token may not go")
	}
	return target, nil
}

// ClientSource is where the gateway's identity at a provider comes from.
type ClientSource string

// The sources, as `caddy mcp-oauth check` words them.
const (
	ConfiguredClient ClientSource = "the configured client_id"
	DocumentClient   ClientSource = "a client ID metadata document"
	RegisteredClient ClientSource = "dynamic registration"
)

// ClientSource puts registration before a document, since a provider that
// cannot fetch the document tells only the browser.
func (s *Server) ClientSource(p oauth.Provider) (ClientSource, error) {
	switch {
	case s.OAuth.Client.ID != "":
		return ConfiguredClient, nil
	case p.ReadsClientMetadata() && (s.OAuth.PreferDocument || !p.Registers()), p.Configured() && s.OAuth.PreferDocument:
		return DocumentClient, nil
	case p.Registers():
		return RegisteredClient, nil
	case p.Configured():
		return "", oauth.NeedsClient(p, s.CallbackURL, "the provider gives no metadata that says where to register")
	}
	return "", oauth.NeedsClient(p, s.CallbackURL, "the provider offers no dynamic registration")
}

// DocumentClientID is the client ID to use where the source is DocumentClient.
func (s *Server) DocumentClientID() string { return cmp.Or(s.OAuth.ClientMetadataURL, s.DocumentURL) }

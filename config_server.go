package mcpoauth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/granttype"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/transport"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Server is one upstream MCP server.
type Server struct {
	// The name in /mcp/<name>: letters, digits, dots, hyphens and underscores.
	Name string `json:"name,omitempty"`

	// The server's MCP endpoint: HTTPS, or HTTP on loopback.
	URL string `json:"url,omitempty"`

	// A pre-registered client. It needs issuer, and is never stored.
	// Default: dynamic registration, or else a client ID metadata document.
	ClientID     string `json:"client_id,omitempty"`
	ClientSecret string `json:"client_secret,omitempty"`

	// A PEM key for private_key_jwt, instead of a client secret, and its key ID.
	PrivateKey   string `json:"private_key,omitempty"`
	PrivateKeyID string `json:"private_key_id,omitempty"`

	// The only provider that this server may use.
	Issuer string `json:"issuer,omitempty"`

	// The provider's endpoints, where its metadata is missing or wrong. They need issuer.
	AuthorizationEndpoint string `json:"authorization_endpoint,omitempty"`
	TokenEndpoint         string `json:"token_endpoint,omitempty"`
	RevocationEndpoint    string `json:"revocation_endpoint,omitempty"`

	// Prefer a client ID metadata document to registration: the gateway's own,
	// or the one at client_metadata_url.
	ClientMetadata    bool   `json:"client_metadata,omitempty"`
	ClientMetadataURL string `json:"client_metadata_url,omitempty"`

	// The scopes to ask for. Default: what the server asks for.
	Scopes []string `json:"scopes,omitempty"`

	// "authorization_code" (the default) or "client_credentials", which gives
	// all allowed callers of a tenant one machine token.
	GrantType string `json:"grant,omitempty"`

	// Makes this one account for all allowed callers of a tenant. Only these
	// actors may connect or disconnect it.
	Shared []string `json:"shared,omitempty"`

	// Who may use and see the server: a request that matches any of these
	// matcher sets. Default: everyone.
	AllowRaw caddyhttp.RawMatcherSets `json:"allow,omitempty" caddy:"namespace=http.matchers"`

	// Globs of the tools that can be listed and called. A denial wins.
	AllowTools []string `json:"allow_tools,omitempty"`
	DenyTools  []string `json:"deny_tools,omitempty"`

	// Further headers of the caller's to pass. X-MCP-* passes by default.
	// Credentials, and what identity or rules read, never do.
	PassHeaders []string `json:"pass_headers,omitempty"`

	// Private hosts that discovery may lead to: names, *.suffix, addresses or
	// CIDR ranges. The hosts of url, issuer and the endpoints are always allowed.
	AllowPrivateHosts []string `json:"allow_private_hosts,omitempty"`

	// reverse_proxy's http transport, for MCP and OAuth requests alike.
	TransportRaw json.RawMessage `json:"transport,omitempty" caddy:"namespace=http.reverse_proxy.transport inline_key=protocol"`

	// The resource to ask tokens for, or "off" to leave the parameter out.
	// Default: what the resource metadata says.
	Resource string `json:"resource,omitempty"`

	// Further parameters for the authorization request, such as audience.
	AuthorizeParams map[string]string `json:"authorize_params,omitempty"`

	// Further parameters for token requests, such as audience.
	TokenParams map[string]string `json:"token_params,omitempty"`

	// "none", "client_secret_post" or "client_secret_basic".
	// Default: chosen from the provider's metadata.
	TokenAuthMethod string `json:"token_auth_method,omitempty"`

	// The iss that the provider's callbacks carry, if that is not its issuer.
	CallbackIssuer string `json:"callback_issuer,omitempty"`
}

var errServerName = errors.New("the name must be 1 to 64 letters, digits, dots, hyphens or underscores, as in `server NAME URL`")

// provision checks the settings, and returns the server in its running form.
//
// Caddy's trace log prints a handler's exported fields, so this also clears
// those that may hold a secret.
func (s *Server) provision(ctx caddy.Context) (*upstream.Server, error) {
	if s.Name = strings.ToLower(s.Name); !upstream.ValidName(s.Name) {
		return nil, errServerName
	}
	if err := s.expandSettings(); err != nil {
		return nil, err
	}
	running := &upstream.Server{Name: s.Name}
	for _, step := range []func(*upstream.Server) error{s.provisionURLs, s.provisionGrantType, s.provisionOAuth, s.provisionTools} {
		if err := step(running); err != nil {
			return nil, err
		}
	}
	var err error
	if running.Headers, err = upstream.ParseHeaders(s.PassHeaders); err != nil {
		return nil, fmt.Errorf("pass_headers: %w", err)
	}
	trusted := slices.Clip(s.AllowPrivateHosts)
	for _, address := range []string{s.Issuer, s.AuthorizationEndpoint, s.TokenEndpoint, s.RevocationEndpoint} {
		if u, err := oauth.ParseURL(address); err == nil {
			trusted = append(trusted, u.Hostname())
		}
	}
	if running.Transport, running.HTTP, err = transport.ForServer(ctx, s.TransportRaw, running.Endpoint, trusted); err != nil {
		return nil, setting.Conceal(err, s.TransportRaw)
	}
	running.HTTP.TokenParams = s.TokenParams
	s.URL, s.ClientSecret, s.PrivateKey, s.TransportRaw, s.TokenParams = running.URL, "", "", nil, nil
	s.TokenEndpoint, s.RevocationEndpoint = oauth.Redact(s.TokenEndpoint), oauth.Redact(s.RevocationEndpoint)
	return running, nil
}

func (s *Server) expandSettings() (err error) {
	for name, value := range map[string]*string{
		"the URL": &s.URL, "client_id": &s.ClientID, "client_secret": &s.ClientSecret, "private_key": &s.PrivateKey,
		"private_key's key ID": &s.PrivateKeyID, "issuer": &s.Issuer, "client_metadata": &s.ClientMetadataURL,
		"resource": &s.Resource, "callback_issuer": &s.CallbackIssuer,
		"authorization_endpoint": &s.AuthorizationEndpoint, "token_endpoint": &s.TokenEndpoint, "revocation_endpoint": &s.RevocationEndpoint,
	} {
		if err := setting.Expand(name, value); err != nil {
			return err
		}
	}
	for _, glob := range s.DenyTools { // "drop all" may be two globs, or the name of one tool
		if words := strings.Fields(glob); len(words) > 1 && !strings.ContainsAny(glob, ",{") {
			s.DenyTools = append(s.DenyTools, strings.Join(words, "?"))
		}
	}
	for name, values := range map[string]*[]string{
		"scopes": &s.Scopes, "allow_private_hosts": &s.AllowPrivateHosts, "tools allow": &s.AllowTools, "tools deny": &s.DenyTools,
		"pass_headers": &s.PassHeaders, "shared": &s.Shared,
	} {
		given, expand := *values != nil, setting.ExpandList
		if name == "shared" {
			expand = setting.ExpandActors
		}
		if *values, err = expand(name, *values); err != nil {
			return err
		}
		if given && *values == nil {
			return fmt.Errorf("%s: the list is empty; add an entry or remove the setting", name)
		}
	}
	s.GrantType, s.TokenAuthMethod = strings.ToLower(s.GrantType), strings.ToLower(s.TokenAuthMethod)
	return cmp.Or(setting.ExpandValues("authorize_params", s.AuthorizeParams), setting.ExpandValues("token_params", s.TokenParams))
}

func (s *Server) provisionTools(running *upstream.Server) error {
	for rule, globs := range map[string][]string{"allow": s.AllowTools, "deny": s.DenyTools} {
		if err := mcpwire.CheckRule(rule, globs, s.Name); err != nil {
			return fmt.Errorf("tools %s: %w", rule, err)
		}
	}
	if s.AllowTools != nil || s.DenyTools != nil {
		running.Tools = mcpwire.NewToolRules(s.AllowTools, s.DenyTools)
	}
	return nil
}

func (s *Server) provisionURLs(running *upstream.Server) (err error) {
	if running.Endpoint, err = oauth.ParseURL(s.URL); err != nil {
		return fmt.Errorf("the URL %w", err)
	}
	if running.Endpoint.Query().Has("access_token") {
		return errors.New("the URL must not hold an access_token: OAuth is the only credential")
	}
	if strings.ContainsAny(s.URL, "{}") {
		return errors.New("the URL is the same for every request, so it takes only {env.*} and {file.*} placeholders")
	}
	if strings.Contains(s.Issuer, "/.well-known/") {
		return errors.New("issuer is the provider's identifier, not its metadata URL; `caddy mcp-oauth check URL` prints it")
	}
	running.URL = oauth.Redact(s.URL)
	for name, value := range map[string]string{
		"issuer": s.Issuer, "client_metadata": s.ClientMetadataURL,
		"authorization_endpoint": s.AuthorizationEndpoint, "token_endpoint": s.TokenEndpoint, "revocation_endpoint": s.RevocationEndpoint,
	} {
		if _, err := oauth.ParseURL(value); value != "" && err != nil {
			return fmt.Errorf("%s %w", name, err)
		}
	}
	if strings.EqualFold(s.Resource, oauth.ResourceOff) {
		s.Resource = oauth.ResourceOff
	} else if u, err := url.Parse(s.Resource); s.Resource != "" && (err != nil || !u.IsAbs() || u.Fragment != "") {
		return errors.New("resource must be an absolute URI without a fragment, or off")
	}
	return nil
}

// provisionGrantType settles how tokens are got, and whose they are.
func (s *Server) provisionGrantType(running *upstream.Server) (err error) {
	settings := granttype.Settings{Confidential: s.ClientSecret != "" || s.PrivateKey != ""}
	if running.GrantType, err = granttype.New(s.GrantType, settings); err != nil {
		return err
	}
	switch personal := running.GrantType.ActsForPerson(); {
	case !personal && s.Shared != nil:
		return fmt.Errorf("remove shared: grant %s already gives all callers one token", s.GrantType)
	case !personal || s.Shared != nil:
		running.Holding, running.Managers = upstream.PerTenant, s.Shared
	}
	return nil
}

func (s *Server) provisionOAuth(running *upstream.Server) error {
	if err := cmp.Or(s.checkClient(), s.checkRequests(running.GrantType)); err != nil {
		return err
	}
	client, err := s.configuredClient()
	if err != nil {
		return err
	}
	// The digests are stored, so what goes into them must not change.
	var clientDigest string
	if !running.GrantType.NeedsLogin() { // a new token needs no person, so a change of these settings may discard the old one
		request := []any{s.ClientID, s.Scopes, s.Resource}
		if len(s.TokenParams) > 0 || s.TokenEndpoint != "" { // a config without these keeps its digest
			request = append(request, s.TokenParams, s.TokenEndpoint)
		}
		clientDigest = seal.Digest(fmt.Sprintf("%q", request))
	} else if s.ClientID != "" {
		clientDigest = seal.Digest(s.ClientID)
	}
	running.OAuth = upstream.Settings{
		Issuer: s.Issuer, CallbackIssuer: s.CallbackIssuer, Resource: s.Resource, Scopes: s.Scopes,
		AuthorizeParams: s.AuthorizeParams, TokenAuthMethod: s.TokenAuthMethod, Endpoints: s.endpoints(),
		PreferDocument: s.ClientMetadata, ClientMetadataURL: s.ClientMetadataURL,
		Client: client, ClientDigest: clientDigest, SettingsDigest: s.digest(),
		CredentialsDigest: seal.Digest(fmt.Sprintf("%q", []string{s.Issuer, clientDigest, s.ClientSecret, s.PrivateKey, s.PrivateKeyID, s.TokenAuthMethod})),
	}
	return nil
}

// digest stands for all settings but those that say who may do what.
func (s *Server) digest() string {
	rest := *s
	rest.Shared, rest.AllowRaw, rest.AllowTools, rest.DenyTools, rest.PassHeaders = nil, nil, nil, nil, nil
	settings, _ := json.Marshal(rest) // it has come from JSON
	return seal.Digest(string(settings))
}

func (s *Server) endpoints() oauth.Endpoints {
	return oauth.Endpoints{Authorization: s.AuthorizationEndpoint, Token: s.TokenEndpoint, Revocation: s.RevocationEndpoint}
}

// checkClient refuses settings of the client that contradict each other, or of which one could not apply.
func (s *Server) checkClient() error {
	s.ClientMetadata = s.ClientMetadata || s.ClientMetadataURL != ""
	hasSecret, hasKey, method := s.ClientSecret != "", s.PrivateKey != "", s.TokenAuthMethod
	switch {
	case s.ClientID != "" && s.Issuer == "":
		return errors.New("client_id needs issuer, so that the client is never offered to another provider; `caddy mcp-oauth check URL` prints it")
	case s.ClientID == "" && (hasSecret || hasKey):
		return errors.New("client_secret and private_key need client_id")
	case hasSecret && hasKey:
		return errors.New("set client_secret or private_key, not both")
	case s.PrivateKeyID != "" && !hasKey:
		return errors.New("private_key_id needs private_key")
	case s.ClientID != "" && s.ClientMetadata:
		return errors.New("set client_id or client_metadata, not both")
	case !slices.Contains([]string{"", oauth.AuthNone, oauth.AuthPost, oauth.AuthBasic}, method):
		return errors.New("token_auth_method must be none, client_secret_post or client_secret_basic")
	case hasKey && method != "":
		return errors.New("remove token_auth_method: private_key already sets it")
	case hasSecret && method == oauth.AuthNone:
		return errors.New("token_auth_method none would never send client_secret; remove one of them")
	case s.ClientID != "" && !hasSecret && method == oauth.AuthPost: // some providers do want Basic with an empty secret
		return errors.New("token_auth_method client_secret_post needs client_secret")
	case s.ClientMetadata && method != "" && method != oauth.AuthNone:
		return errors.New("remove token_auth_method: a client_metadata client has no secret to send")
	}
	return nil
}

// checkRequests refuses settings for requests that the gateway would never make, or could not send.
func (s *Server) checkRequests(grant granttype.Type) error {
	switch {
	case s.Issuer == "" && s.endpoints() != oauth.Endpoints{}:
		return errors.New("authorization_endpoint, token_endpoint and revocation_endpoint need issuer, which says whose they are")
	case grant.NeedsLogin():
	case len(s.AuthorizeParams) > 0:
		return fmt.Errorf("grant %s makes no authorization request; replace authorize_params with token_params", s.GrantType)
	case s.AuthorizationEndpoint != "":
		return fmt.Errorf("remove authorization_endpoint: grant %s makes no authorization request", s.GrantType)
	case s.CallbackIssuer != "":
		return fmt.Errorf("remove callback_issuer: grant %s has no callback", s.GrantType)
	}
	if err := oauth.CheckAuthorizeParams(s.AuthorizeParams); err != nil {
		return fmt.Errorf("authorize_params %w", err)
	}
	if err := oauth.CheckTokenParams(s.TokenParams); err != nil {
		return fmt.Errorf("token_params %w", err)
	}
	return nil
}

func (s *Server) configuredClient() (client oauth.Client, err error) {
	client = oauth.Client{ID: s.ClientID, Secret: s.ClientSecret, KeyID: s.PrivateKeyID}
	if s.PrivateKey == "" {
		return client, nil
	}
	if client.Key, err = certmagic.PEMDecodePrivateKey([]byte(s.PrivateKey)); err != nil {
		return client, errors.New("private_key is not an unencrypted PEM private key; give it as {file./path/to/key.pem}")
	}
	if _, err := oauth.SigningAlgorithm(client.Key); err != nil {
		return client, fmt.Errorf("private_key: %w", err)
	}
	return client, nil
}

// loadRule returns nil for a server that allows everyone.
func (s *Server) loadRule(ctx caddy.Context) (*access.Rule, error) {
	if s.AllowRaw == nil {
		return nil, nil
	}
	config, err := json.Marshal(s.AllowRaw) // before loading clears it
	if err == nil {
		err = setting.CheckMatchers(config)
	}
	if err != nil {
		return nil, err
	}
	var matchers caddyhttp.MatcherSets
	sets, err := ctx.LoadModule(s, "AllowRaw")
	if err == nil {
		err = matchers.FromInterface(sets)
	}
	return access.NewRule(s.Name, matchers, config), setting.Conceal(err, config)
}

package mcpoauth

import (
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

	// Private hosts that discovery may lead to: names, *.suffix, addresses or
	// CIDR ranges. The hosts of url and issuer are always allowed.
	AllowPrivateHosts []string `json:"allow_private_hosts,omitempty"`

	// reverse_proxy's http transport, for MCP and OAuth requests alike.
	TransportRaw json.RawMessage `json:"transport,omitempty" caddy:"namespace=http.reverse_proxy.transport inline_key=protocol"`

	// The resource to ask tokens for, or "off" to leave the parameter out.
	// Default: what the resource metadata says.
	Resource string `json:"resource,omitempty"`

	// Further parameters for the authorization request, such as audience.
	AuthorizeParams map[string]string `json:"authorize_params,omitempty"`

	// "none", "client_secret_post" or "client_secret_basic".
	// Default: chosen from the provider's metadata.
	TokenAuthMethod string `json:"token_auth_method,omitempty"`

	// The iss that the provider's callbacks carry, if that is not its issuer.
	CallbackIssuer string `json:"callback_issuer,omitempty"`
}

// provision checks the settings, and returns the server in its running form.
//
// Caddy's trace log prints a handler's exported fields, so this also clears
// those that may hold a secret.
func (s *Server) provision(ctx caddy.Context) (*upstream.Server, error) {
	if s.Name = strings.ToLower(s.Name); !upstream.ValidName(s.Name) {
		return nil, errors.New("the name must be 1 to 64 letters, digits, dots, hyphens or underscores, as in `server NAME URL`")
	}
	if err := s.expandSettings(); err != nil {
		return nil, err
	}
	running := &upstream.Server{Name: s.Name}
	for _, step := range []func(*upstream.Server) error{s.provisionURLs, s.provisionGrantType, s.provisionOAuth} {
		if err := step(running); err != nil {
			return nil, err
		}
	}
	if s.AllowTools != nil || s.DenyTools != nil {
		running.Tools = mcpwire.NewToolRules(s.AllowTools, s.DenyTools)
	}
	trusted := s.AllowPrivateHosts
	if issuer, err := url.Parse(s.Issuer); err == nil && s.Issuer != "" {
		trusted = append(slices.Clip(trusted), issuer.Hostname())
	}
	var err error
	running.Transport, running.HTTP, err = transport.ForServer(ctx, s.TransportRaw, running.Endpoint, trusted)
	s.URL, s.ClientSecret, s.PrivateKey, s.TransportRaw = running.URL, "", "", nil
	return running, err
}

func (s *Server) expandSettings() (err error) {
	for name, value := range map[string]*string{
		"the URL": &s.URL, "client_id": &s.ClientID, "client_secret": &s.ClientSecret, "private_key": &s.PrivateKey,
		"private_key's key ID": &s.PrivateKeyID, "issuer": &s.Issuer, "client_metadata": &s.ClientMetadataURL,
		"resource": &s.Resource, "callback_issuer": &s.CallbackIssuer,
	} {
		if err := setting.Expand(name, value); err != nil {
			return err
		}
	}
	for name, values := range map[string]*[]string{
		"scopes": &s.Scopes, "allow_private_hosts": &s.AllowPrivateHosts, "tools allow": &s.AllowTools, "tools deny": &s.DenyTools,
	} {
		given := *values != nil
		if *values, err = setting.ExpandList(name, *values); err != nil {
			return err
		}
		if given && *values == nil {
			return fmt.Errorf("%s: the list is empty; add an entry or remove the setting", name)
		}
	}
	for i := range s.Shared {
		s.Shared[i] = strings.TrimSuffix(s.Shared[i], ",") // a comma within may be part of a name
		if err := setting.Expand("shared", &s.Shared[i]); err != nil {
			return err
		}
	}
	s.GrantType, s.TokenAuthMethod = strings.ToLower(s.GrantType), strings.ToLower(s.TokenAuthMethod)
	return setting.ExpandValues("authorize_params", s.AuthorizeParams)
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
	for name, value := range map[string]string{"issuer": s.Issuer, "client_metadata": s.ClientMetadataURL} {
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
	case s.Shared != nil && len(s.Shared) == 0:
		return errors.New("shared needs at least one actor who may connect the account")
	case !personal || s.Shared != nil:
		running.Holding, running.Managers = upstream.PerTenant, s.Shared
	}
	return nil
}

func (s *Server) provisionOAuth(running *upstream.Server) error {
	if err := s.checkOAuth(); err != nil {
		return err
	}
	client, err := s.configuredClient()
	if err != nil {
		return err
	}
	// The digests are stored, so what goes into them must not change.
	var clientDigest string
	if !running.GrantType.NeedsLogin() { // a new token needs no person, so a change of these settings may discard the old one
		clientDigest = seal.Digest(fmt.Sprintf("%q", []any{s.ClientID, s.Scopes, s.Resource}))
	} else if s.ClientID != "" {
		clientDigest = seal.Digest(s.ClientID)
	}
	running.OAuth = upstream.Settings{
		Issuer: s.Issuer, CallbackIssuer: s.CallbackIssuer, Resource: s.Resource, Scopes: s.Scopes,
		AuthorizeParams: s.AuthorizeParams, TokenAuthMethod: s.TokenAuthMethod,
		PreferDocument: s.ClientMetadata, ClientMetadataURL: s.ClientMetadataURL,
		Client: client, ClientDigest: clientDigest, SettingsDigest: s.digest(),
		CredentialsDigest: seal.Digest(fmt.Sprintf("%q", []string{s.Issuer, clientDigest, s.ClientSecret, s.PrivateKey, s.PrivateKeyID, s.TokenAuthMethod})),
	}
	return nil
}

// digest stands for all settings but those that say who may do what.
func (s *Server) digest() string {
	rest := *s
	rest.Shared, rest.AllowRaw, rest.AllowTools, rest.DenyTools = nil, nil, nil, nil
	settings, _ := json.Marshal(rest) // it has come from JSON
	return seal.Digest(string(settings))
}

func (s *Server) checkOAuth() error {
	s.ClientMetadata = s.ClientMetadata || s.ClientMetadataURL != ""
	hasSecret, hasKey := s.ClientSecret != "", s.PrivateKey != ""
	switch {
	case s.ClientID != "" && s.Issuer == "":
		return errors.New("client_id needs issuer, so that the client is never offered to another provider; `caddy mcp-oauth check URL` prints it")
	case s.ClientID == "" && (hasSecret || hasKey):
		return errors.New("client_secret and private_key need client_id")
	case hasSecret && hasKey:
		return errors.New("set client_secret or private_key, not both")
	case s.ClientID != "" && s.ClientMetadata:
		return errors.New("set client_id or client_metadata, not both")
	case !slices.Contains([]string{"", oauth.AuthNone, oauth.AuthPost, oauth.AuthBasic}, s.TokenAuthMethod):
		return fmt.Errorf("token_auth_method must be none, client_secret_post or client_secret_basic, not %q", s.TokenAuthMethod)
	case hasKey && s.TokenAuthMethod != "":
		return errors.New("remove token_auth_method: private_key already sets it")
	}
	for name := range s.AuthorizeParams {
		if name == "scope" || name == "resource" {
			return fmt.Errorf("authorize_params cannot set %s; use the `scopes` or `resource` setting", name)
		}
		if slices.Contains(oauth.ReservedParams, strings.ToLower(name)) {
			return fmt.Errorf("authorize_params cannot set %s; the gateway does", name)
		}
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
	if len(s.AllowRaw) == 0 || slices.ContainsFunc(s.AllowRaw, func(set caddy.ModuleMap) bool { return len(set) == 0 }) {
		return nil, errors.New("it is empty; add a matcher, or remove it to allow everyone")
	}
	config, err := json.Marshal(s.AllowRaw) // before loading clears it
	if err != nil {
		return nil, err
	}
	var matchers caddyhttp.MatcherSets
	sets, err := ctx.LoadModule(s, "AllowRaw")
	if err == nil {
		err = matchers.FromInterface(sets)
	}
	return access.NewRule(s.Name, matchers, config), err
}

package approval

import (
	"net/http"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// The gateway's scopes say nothing about the provider's. A token is for one
// connection, whole; moreScope only makes a client authorize again.
const (
	gatewayScope = "mcp"
	moreScope    = "mcp:more"
)

const (
	wellKnown        = "/.well-known/"
	resourceDocument = "oauth-protected-resource"
	serverDocument   = "oauth-authorization-server"
	openIDDocument   = "openid-configuration"

	keysRoute = "jwks"
)

// PathsOutside returns, as patterns of Caddy's path matcher, where clients first look
// for the metadata of a gateway under a path. Unless the answer there is the
// document or a 4xx, they look no further; and Caddy's own is an empty 200.
func (s *Service) PathsOutside() []string {
	if s.Catalog.Prefix == "" || strings.ContainsAny(s.Catalog.Prefix, `*?[\{%`) { // a pattern would mean other paths too
		return nil
	}
	return []string{wellKnown + serverDocument + s.Catalog.Prefix, wellKnown + resourceDocument + s.Catalog.Prefix + upstream.MCPPath + "*"}
}

// Metadata returns the handler for a well-known document, or nil if the path is
// of none. It takes them wherever clients look: with the public path inserted
// after the document's name, or put before it.
func (s *Service) Metadata(path string) http.HandlerFunc {
	if below, ok := strings.CutPrefix(path, s.Catalog.Prefix); ok && below == upstream.RoutePath+keysRoute {
		return func(w http.ResponseWriter, _ *http.Request) {
			pages.WriteJSON(w, http.StatusOK, map[string][]any{"keys": {}})
		}
	}
	before, after, found := strings.Cut(strings.TrimSuffix(path, "/"), wellKnown)
	if !found {
		return nil
	}
	name, _, _ := strings.Cut(after, "/")
	subject, ours := strings.CutPrefix(before+after[len(name):], s.Catalog.Prefix)
	connection, isMCP := strings.CutPrefix(subject, upstream.MCPPath)
	if !ours || subject != "" && !isMCP || name != resourceDocument && name != serverDocument && name != openIDDocument {
		return nil
	}
	t, known := s.Catalog.Find(connection)
	if subject == "" {
		t, known = s.onlyTarget()
		connection = t.Name()
	} else if strings.HasSuffix(path, connection+"/") {
		connection += "/" // the resource is spelt as the client spelt it
	}
	return func(w http.ResponseWriter, _ *http.Request) {
		switch {
		case name == resourceDocument && known:
			pages.WriteJSON(w, http.StatusOK, oauthex.ProtectedResourceMetadata{
				Resource: s.Catalog.PublicURL + upstream.MCPPath + connection, ResourceName: t.Name(), AuthorizationServers: []string{s.Catalog.PublicURL},
				ScopesSupported: []string{gatewayScope}, BearerMethodsSupported: []string{"header"},
			})
		case name != resourceDocument && (subject == "" || known):
			pages.WriteJSON(w, http.StatusOK, s.serverMetadata(name))
		default:
			pages.WriteJSON(w, http.StatusNotFound, authserver.Errorf("not_found", "there is no such MCP server; their URLs are listed at %s", s.Catalog.RouteURL("")))
		}
	}
}

func (s *Service) serverMetadata(document string) map[string]any {
	methods := []string{oauth.AuthNone, oauth.AuthPost, oauth.AuthBasic, oauth.AuthJWT}
	metadata := map[string]any{
		"issuer":                                s.Catalog.PublicURL,
		"authorization_endpoint":                s.Catalog.RouteURL("authorize"),
		"token_endpoint":                        s.Catalog.RouteURL("token"),
		"registration_endpoint":                 s.Catalog.RouteURL("register"),
		"revocation_endpoint":                   s.Catalog.RouteURL("revoke"),
		"scopes_supported":                      []string{gatewayScope},
		"response_types_supported":              []string{"code"},
		"response_modes_supported":              []string{"query"},
		"grant_types_supported":                 authserver.GrantTypes,
		"code_challenge_methods_supported":      []string{"S256"},
		"client_id_metadata_document_supported": true,

		"token_endpoint_auth_methods_supported":                 methods,
		"token_endpoint_auth_signing_alg_values_supported":      authserver.SigningAlgorithms,
		"revocation_endpoint_auth_methods_supported":            methods,
		"revocation_endpoint_auth_signing_alg_values_supported": authserver.SigningAlgorithms,
		"authorization_response_iss_parameter_supported":        true,
	}
	// OpenID discovery requires these, and clients refuse the document without them.
	// The gateway has no scope openid, so it issues no ID token and has no keys.
	if document == openIDDocument {
		metadata["jwks_uri"] = s.Catalog.RouteURL(keysRoute)
		metadata["subject_types_supported"] = []string{"public"}
		metadata["id_token_signing_alg_values_supported"] = []string{"RS256"}
	}
	return metadata
}

// resourceTarget reads the resource parameter.
func (s *Service) resourceTarget(resource string) (upstream.Target, error) {
	t, ok := s.onlyTarget()
	if !s.namesNoServer(resource) {
		resource, _, _ = strings.Cut(resource, "?")
		name, ours := strings.CutPrefix(strings.ReplaceAll(oauth.Canonical(resource), "%40", "@"), s.Catalog.PublicURL+upstream.MCPPath)
		t, ok = s.Catalog.Find(name)
		ok = ok && ours
	}
	if !ok {
		return upstream.Target{}, authserver.Errorf(authserver.InvalidTarget, "resource must be the URL of one MCP server, as listed at %s", s.Catalog.RouteURL(""))
	}
	return t, nil
}

func (s *Service) namesNoServer(resource string) bool {
	return resource == "" || oauth.SameURL(resource, s.Catalog.PublicURL) || oauth.SameURL(resource, s.Catalog.Origin)
}

// onlyTarget is what a client means who names no server, if there is only one.
func (s *Service) onlyTarget() (upstream.Target, bool) {
	return upstream.Target{Server: s.Catalog.Servers[0]}, len(s.Catalog.Servers) == 1
}

package mcpoauth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/transport"
)

// AuthorizationServer lets MCP clients sign in to the gateway by standard MCP
// OAuth. A client holds only a gateway token; the provider's never leaves.
type AuthorizationServer struct {
	// How long a gateway token lasts, at most a day. Default: 1h.
	TokenLifetime caddy.Duration `json:"token_lifetime,omitempty"`

	// Private hosts from which clients' metadata documents may be fetched.
	AllowPrivateHosts []string `json:"allow_private_hosts,omitempty"`

	// Clients' metadata documents, as JSON text by URL, to use instead of fetching them.
	ClientDocuments map[string]string `json:"client_documents,omitempty"`

	// reverse_proxy's http transport, for fetching those documents.
	TransportRaw json.RawMessage `json:"transport,omitempty" caddy:"namespace=http.reverse_proxy.transport inline_key=protocol"`
}

func (h *Handler) provisionApprovals(ctx caddy.Context) error {
	a := h.AuthorizationServer
	if a == nil {
		return nil
	}
	if len(h.Authenticate) == 0 {
		return errors.New("authorization_server needs an `authenticate` block, through which people sign in; move basic_auth or forward_auth into it")
	}
	lifetime := cmp.Or(time.Duration(a.TokenLifetime), time.Hour)
	if lifetime < time.Second || lifetime > 24*time.Hour {
		return errors.New("authorization_server: token_lifetime must be between 1s and 24h")
	}
	clients, err := a.loadDirectory(ctx)
	if err != nil {
		return fmt.Errorf("authorization_server: %w", err)
	}
	h.approvals = &approval.Service{
		Store: h.store, Memory: h.node.gatewayTokens, Catalog: h.catalog, Rules: h.rules, Sessions: h.sessions, Clients: clients, Log: h.log,
		TokenLifetime: lifetime, HasTenants: h.Tenant != "", SignIn: h.signIn,
	}
	return nil
}

func (a *AuthorizationServer) loadDirectory(ctx caddy.Context) (*authserver.Directory, error) {
	trusted, err := setting.ExpandList("allow_private_hosts", a.AllowPrivateHosts)
	if err != nil {
		return nil, err
	}
	client, err := transport.NewClient(ctx, a.TransportRaw, trusted)
	if err != nil {
		return nil, setting.Conceal(err, a.TransportRaw)
	}
	a.TransportRaw = nil // trace logs print exported fields, and a proxy's URL may hold a password
	if err := setting.ExpandValues("client_document", a.ClientDocuments); err != nil {
		return nil, err
	}
	clients, err := authserver.NewDirectory(client, a.ClientDocuments)
	if err != nil {
		return nil, fmt.Errorf("client_document: %w", setting.Conceal(err, fmt.Sprint(a.ClientDocuments)))
	}
	return clients, nil
}

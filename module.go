// Package mcpoauth is a Caddy module that runs OAuth for remote MCP servers.
// A person connects a server once in the browser; from then on, their MCP
// requests through Caddy carry their token, which the caller never sees.
//
// This package has two jobs: it speaks HTTP and config, and it makes a fenced
// store out of Caddy's storage. The rules are in the packages under internal;
// docs/architecture.md is the map.
package mcpoauth

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

func init() { caddy.RegisterModule(new(Handler)) }

// Handler is a credential gateway for remote MCP servers. It serves
// /mcp/<server> and the routes under /oauth/mcp/, and passes other requests on.
//
// It sets the placeholders {http.mcp_oauth.actor}, {http.mcp_oauth.tenant},
// {http.mcp_oauth.server}, {http.mcp_oauth.account}, {http.mcp_oauth.method}
// and {http.mcp_oauth.tool}.
type Handler struct {
	// The URL at which people and clients reach the gateway. Every link and
	// callback is built from it. It may have a path prefix. Required.
	PublicURL string `json:"public_url,omitempty"`

	// Base64 of 32 bytes each. The first seals, all open. Required.
	EncryptionKeys []string `json:"encryption_keys,omitempty"`

	// Who is calling. Default: {http.auth.user.id}.
	Actor string `json:"actor,omitempty"`

	// The caller's tenant. If set, a request without one is refused.
	Tenant string `json:"tenant,omitempty"`

	// Handlers that establish who is calling. They run only on routes that
	// need an identity.
	Authenticate caddyhttp.RouteList `json:"authenticate,omitempty"`

	// Lets stock MCP clients sign in to the gateway. Needs authenticate.
	AuthorizationServer *AuthorizationServer `json:"authorization_server,omitempty"`

	// Where records are kept. Default: Caddy's global storage.
	StorageRaw json.RawMessage `json:"storage,omitempty" caddy:"namespace=caddy.storage inline_key=module"`

	// The upstream MCP servers.
	Servers []*Server `json:"servers,omitempty"`

	// Origins whose pages may call /mcp/<server>, besides public_url's.
	AllowOrigins []string `json:"allow_origins,omitempty"`

	// Host names to answer to, besides public_url's and loopback.
	AllowHosts []string `json:"allow_hosts,omitempty"`

	// The largest MCP request body, in bytes. Default: 16 MiB.
	MaxRequestBody int64 `json:"max_request_body,omitempty"`

	// Caddy keeps a handler for as long as any request of its config is open, which
	// may be days. So the handler that it has holds nothing but this; the fields
	// below are set in the copy that does the work.
	shell *shell

	catalog   *upstream.Catalog
	origins   *access.Origins
	signIn    *access.SignIn
	rules     access.Rules
	bodies    *relay.Reader
	node      *node
	store     *store
	sessions  *session.Manager
	approvals *approval.Service // nil without authorization_server
	log       *telemetry.Log

	byServer  map[*upstream.Server]*Handler // narrowed to each server, and under nil to none
	dropRules []context.CancelFunc          // clean up the matchers in rules

	keySources []string // encryption_key, with its placeholders
}

// CaddyModule returns the Caddy module information.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.mcp_oauth", New: func() caddy.Module { return new(Handler) }}
}

// UnmarshalJSON is Caddy's strict decoding, with errors that quote no secret.
func (h *Handler) UnmarshalJSON(config []byte) error {
	type fields Handler // without this method
	return setting.Conceal(caddy.StrictUnmarshalJSON(config, (*fields)(h)), config)
}

// Provision checks the config and starts the gateway. It calls no provider and writes nothing.
func (h *Handler) Provision(ctx caddy.Context) error {
	retired.Trim(maxRetiredServers)
	working := *h
	*h = Handler{shell: new(shell)}
	h.shell.working.Store(&working)
	if err := working.provision(ctx); err != nil {
		return err
	}
	h.shell.prefix = working.catalog.Prefix
	loaded.Store(&working, struct{}{})
	fitBudget()
	return nil
}

// provision wires the packages together.
func (h *Handler) provision(ctx caddy.Context) error {
	h.log = telemetry.NewLog(ctx.Logger())
	if h.MaxRequestBody < 0 || h.MaxRequestBody > 1<<30 {
		return errors.New("max_request_body must be between 1 byte and 1GiB")
	}
	h.bodies = relay.NewReader(cmp.Or(h.MaxRequestBody, relay.DefaultMaxBody))
	for _, step := range []func(caddy.Context) error{h.provisionCatalog, h.provisionAccess, h.provisionIdentity, h.provisionStore} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	h.sessions = &session.Manager{Store: h.store, Memory: h.node.sessions, Catalog: h.catalog, Tasks: tasks, Log: h.log}
	if err := h.provisionApprovals(ctx); err != nil {
		return err
	}
	if err := telemetry.RegisterMetrics(ctx.GetMetricsRegistry()); err != nil {
		return err
	}
	if h.approvals != nil {
		h.routeMetadata(ctx)
	}
	h.Servers = nil // the catalog has them
	byServer := map[*upstream.Server]*Handler{nil: h.narrowTo()}
	for _, s := range h.catalog.Servers {
		byServer[s] = h.narrowTo(s)
	}
	h.byServer = byServer
	return nil
}

// routeMetadata sees to the paths outside the gateway's own, or tells the operator to.
func (h *Handler) routeMetadata(ctx caddy.Context) {
	paths := h.approvals.PathsOutside()
	if paths == nil {
		return
	}
	log := h.log.Info
	if !access.AlsoRoute(ctx, paths) {
		log = h.log.Warn
	}
	log("MCP clients can sign in only if these paths reach mcp_oauth or get a 404; route them there if another handler answers them", zap.Strings("paths", paths))
}

func (h *Handler) provisionCatalog(ctx caddy.Context) error {
	if h.PublicURL == "" {
		return errors.New("public_url is required: set it to the URL at which people reach this gateway")
	}
	if err := setting.Expand("public_url", &h.PublicURL); err != nil {
		return err
	}
	public, err := oauth.ParseURL(h.PublicURL)
	if err == nil && (public.RawQuery != "" || public.ForceQuery) {
		err = errors.New("must not have a query")
	}
	if err != nil {
		return fmt.Errorf("public_url %w", err)
	}
	if len(h.Servers) == 0 {
		return errors.New("no server is configured: add `server NAME URL`")
	}
	servers := make([]*upstream.Server, len(h.Servers))
	for i, s := range h.Servers {
		if s == nil {
			return errors.New("servers: an entry is null")
		}
		if servers[i], err = s.provision(ctx); errors.Is(err, errServerName) { // it may be a misplaced secret
			return fmt.Errorf("servers: entry %d: %w", i+1, err)
		} else if err != nil {
			return fmt.Errorf("server %s: %w", s.Name, err)
		}
	}
	h.catalog, err = upstream.NewCatalog(public, servers)
	return err
}

func (h *Handler) provisionAccess(ctx caddy.Context) (err error) {
	h.rules = access.Rules{}
	// A context keeps every matcher that it has loaded, and an expression keeps its context.
	// So that a stream keeps no other server's rule, neither is in the config's context or in another's.
	newContext := func() caddy.Context {
		own, drop := caddy.NewContext(ctx)
		h.dropRules = append(h.dropRules, drop)
		return own
	}
	common := sync.OnceValue(newContext)
	for _, s := range h.Servers {
		if s.AllowRaw == nil {
			continue
		}
		ctx := common()
		if config, _ := json.Marshal(s.AllowRaw); bytes.Contains(config, []byte(`"expression"`)) {
			ctx = newContext()
		}
		if h.rules[s.Name], err = s.loadRule(ctx); err != nil {
			return fmt.Errorf("server %s: allow: %w", s.Name, err)
		}
	}
	hosts, err := setting.ExpandList("allow_hosts", h.AllowHosts)
	if err != nil {
		return err
	}
	origins, err := setting.ExpandList("allow_origins", h.AllowOrigins)
	if err != nil {
		return err
	}
	h.origins, err = access.NewOrigins(h.catalog.PublicURL, hosts, origins)
	return err
}

func (h *Handler) provisionStore(ctx caddy.Context) error {
	h.keySources, h.EncryptionKeys = h.EncryptionKeys, nil // trace logs print a handler's exported fields
	keys, err := h.readKeys()
	if err != nil {
		return err
	}
	storage, config := ctx.Storage(), h.StorageRaw
	if config != nil {
		module, err := ctx.LoadModule(h, "StorageRaw")
		if err == nil {
			storage, err = module.(caddy.StorageConverter).CertMagicStorage()
		}
		if err != nil {
			return fmt.Errorf("storage: %w", setting.Conceal(err, config))
		}
	}
	if h.node, err = useNode(nodeKey{identifyStorage(storage, config), h.catalog.PublicURL}); err != nil {
		return err
	}
	h.store = h.node.stores.attach(storage, keys, h.log.Logger)
	h.store.noteSessions(h.catalog)
	if server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		server.RegisterOnStop(h.store.stop) // by Cleanup, storage may be closed
	}
	return nil
}

func (h *Handler) readKeys() (*seal.Ring, error) {
	encoded, err := setting.ExpandList("encryption_key", h.keySources)
	if err != nil {
		return nil, err
	}
	keys, err := seal.Parse(encoded)
	if err != nil {
		return nil, fmt.Errorf("encryption_key: %w; make one with `caddy mcp-oauth keygen`", err)
	}
	return keys, nil
}

// Cleanup lets go of what the next config may take over.
func (h *Handler) Cleanup() error {
	if h.shell == nil {
		return nil
	}
	working := h.shell.working.Load()
	for _, drop := range working.dropRules {
		drop()
	}
	if working.store == nil {
		return nil
	}
	loaded.Delete(working)
	fitBudget()
	retired.Add(&h.shell.working, len(working.catalog.Servers))
	working.store.retire()
	_, err := nodes.Delete(working.node.stores.key)
	return err
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddy.CleanerUpper          = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
)

package mcpoauth

import (
	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
)

func init() { caddy.RegisterModule(adminAPI{}) }

// adminAPI puts the operator's routes on Caddy's admin endpoint.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.mcp_oauth", New: func() caddy.Module { return adminAPI{} }}
}

// Routes returns the admin routes.
func (adminAPI) Routes() []caddy.AdminRoute { return admin.Routes(loadedGateways) }

func loadedGateways() (gateways []*admin.Gateway) {
	for key := range loaded.Range {
		h := key.(*Handler)
		gateways = append(gateways, &admin.Gateway{
			StorageID: h.node.stores.key.storage, Store: h.store, Catalog: h.catalog, Sessions: h.sessions, Log: h.log,
			HasTenants: h.Tenant != "", OwnKeys: h.store.keys, ReadKeys: h.readKeys,
		})
	}
	return gateways
}

var _ caddy.AdminRouter = adminAPI{}

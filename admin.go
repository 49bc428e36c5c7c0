package mcpoauth

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/cli"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// This file gives Caddy the operator's routes and commands.

func init() {
	caddy.RegisterModule(adminAPI{})
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:      "mcp-oauth",
		Short:     "Checks and manages the mcp_oauth gateway",
		CobraFunc: func(root *cobra.Command) { cli.AddCommands(root, serversToCheck) },
	})
}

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

// serversToCheck provisions servers outside a running Caddy.
func serversToCheck(request cli.CheckRequest) (servers []*upstream.Server, err error) {
	handlers := []*Handler{{PublicURL: request.PublicURL, Servers: []*Server{{Name: request.Name, URL: request.URL}}}}
	support := new(caddy.Config)
	if request.ConfigFile != "" {
		if handlers, err = readHandlers(request.ConfigFile, request.Adapter, support); err != nil {
			return nil, err
		}
	}
	ctx, err := caddy.ProvisionContext(support)
	if err != nil {
		return nil, err
	}
	for _, h := range handlers {
		for _, s := range h.Servers {
			if s != nil && bytes.Contains(s.TransportRaw, []byte(`"client_certificate_automate"`)) {
				return nil, fmt.Errorf("server %s: check cannot use a client certificate that the running Caddy manages; give tls_client_auth its files", s.Name)
			}
		}
		if err := h.provisionCatalog(ctx); err != nil {
			return nil, err
		}
		servers = append(servers, h.catalog.Servers...)
	}
	return servers, nil
}

// storedCA finds a trust pool that is kept in Caddy's storage.
var storedCA = regexp.MustCompile(`"provider":\s*"(pki_|storage)`)

// readHandlers returns the handlers in a config file. If a transport has such a
// trust pool, it puts the config's storage and pki app in support, and no other app.
func readHandlers(file, adapter string, support *caddy.Config) ([]*Handler, error) {
	config, _, _, err := caddycmd.LoadConfig(file, adapter)
	if err == nil && storedCA.Match(config) {
		err = json.Unmarshal(config, support)
	}
	if err != nil {
		return nil, err
	}
	support.Admin, support.Logging = nil, nil
	maps.DeleteFunc(support.AppsRaw, func(app string, _ json.RawMessage) bool { return app != "pki" })
	handlers, err := handlersIn(config)
	if err == nil && len(handlers) == 0 {
		err = errors.New("the config has no mcp_oauth handler")
	}
	return handlers, err
}

// handlersIn finds the handlers at any depth of a JSON config.
func handlersIn(config json.RawMessage) (found []*Handler, err error) {
	var object map[string]json.RawMessage
	var children []json.RawMessage
	if json.Unmarshal(config, &object) != nil {
		_ = json.Unmarshal(config, &children) // anything else has none
	}
	if string(object["handler"]) == `"mcp_oauth"` {
		delete(object, "handler")
		config, _ = json.Marshal(object) // it came from JSON
		h := new(Handler)
		return []*Handler{h}, json.Unmarshal(config, h)
	}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		children = append(children, object[key])
	}
	for _, child := range children {
		more, err := handlersIn(child)
		if err != nil {
			return nil, err
		}
		found = append(found, more...)
	}
	return found, nil
}

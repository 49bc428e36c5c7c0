// Package admin has the operator's routes on Caddy's admin endpoint. They work
// on storage, so any one node serves for the cluster.
package admin

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Gateway is a handler of the running config.
type Gateway struct {
	StorageID  string // the same for gateways that share a storage
	Store      Store
	Catalog    *upstream.Catalog
	Sessions   *session.Manager
	Log        *telemetry.Log
	HasTenants bool

	// OwnKeys are the keys of this gateway's config. Store.Keys gives those of
	// the next config instead, once a reload has replaced this one.
	OwnKeys  *seal.Ring
	ReadKeys func() (*seal.Ring, error) // from their files, again
}

// Store is what the operator's tools need beyond what requests do. Its listings
// are in order, and one that has failed is an error, never an empty list.
type Store interface {
	record.Store

	// Index lists all of storage, for one run.
	Index(ctx context.Context) (Index, error)

	// Records lists one holder's records, ended ones too.
	Records(ctx context.Context, holder record.HolderID) ([]record.ID, error)

	// Tidy deletes those of a record's keys, given by name, that nothing will read again.
	// countsIn says which counts a record uses.
	Tidy(ctx context.Context, id record.ID, names []string, countsIn func(record.Record) []string) (removed int, err error)

	// Path says where in storage a record is.
	Path(id record.ID) string

	// Retired reports that the gateway's config has been replaced.
	Retired() bool
}

// Index has every record that was stored before it was made, and perhaps later
// ones. Going through all of it takes linear work on every backend.
type Index interface {
	// Shards returns the shards that have any holder.
	Shards() []byte

	// Holders lists the holders in a shard.
	Holders(ctx context.Context, shard byte) ([]record.HolderID, error)

	// Records lists a holder's records, ended ones too.
	Records(ctx context.Context, holder record.HolderID) ([]record.ID, error)

	// KeyNames lists the keys of a record, for Store.Tidy.
	KeyNames(ctx context.Context, id record.ID) ([]string, error)

	// DropMarkers deletes what earlier listings have left behind.
	DropMarkers(ctx context.Context) (removed int, err error)
}

// Routes returns a route for each operation. loaded returns the gateways of the running config.
func Routes(loaded func() []*Gateway) (routes []caddy.AdminRoute) {
	for _, op := range Operations {
		routes = append(routes, caddy.AdminRoute{Pattern: op.Path(), Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
			if err := serve(op, w, r, loaded()); err != nil {
				return caddy.APIError{HTTPStatus: problem.Explain(err).Status, Err: err}
			}
			return nil
		})})
	}
	return routes
}

// call is one request to the admin API.
type call struct {
	w        http.ResponseWriter
	r        *http.Request
	params   url.Values
	gateways []*Gateway
	vaults   []vault
	begun    bool // a line of progress has gone out
}

func serve(op Operation, w http.ResponseWriter, r *http.Request, gateways []*Gateway) error {
	if err := problem.CheckMethod(w, r, op.Method()); err != nil {
		return err
	}
	params, err := op.readParams(r)
	if err != nil {
		return err
	}
	if len(gateways) == 0 {
		return problem.New(http.StatusNotFound, "the running config has no mcp_oauth handler")
	}
	return op.serve(&call{w: w, r: r, params: params, gateways: gateways, vaults: vaultsOf(gateways)})
}

// who reads the actor and tenant that a call is about.
func (a *call) who() (record.Identity, error) {
	if !a.params.Has("tenant") && slices.ContainsFunc(a.gateways, func(g *Gateway) bool { return g.HasTenants }) {
		return a.named(), problem.New(http.StatusBadRequest, "tenant is required, since the gateway has tenants")
	}
	return a.named(), nil
}

func (a *call) named() record.Identity {
	return record.Identity{Tenant: a.params.Get("tenant"), Actor: a.params.Get("actor")}
}

func (a *call) isOn(name string) (bool, error) {
	on, err := strconv.ParseBool(cmp.Or(a.params.Get(name), "false"))
	if err != nil {
		return false, problem.New(http.StatusBadRequest, "%s must be true or false", name)
	}
	return on, nil
}

package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// Listing is one page of the list route.
type Listing struct {
	Connections []Connection `json:"connections"`
	Clients     []Client     `json:"clients,omitempty"`
	Next        string       `json:"next,omitempty"` // pass it as after
}

// Connection is a session as the operator sees it. It holds no secret.
type Connection struct {
	Tenant      string    `json:"tenant"`
	Actor       string    `json:"actor"`
	Server      string    `json:"server"`
	Account     string    `json:"account"`
	Status      string    `json:"status"`
	URL         string    `json:"url,omitempty"`
	Scopes      []string  `json:"scopes,omitempty"`
	ConnectedBy string    `json:"connected_by,omitempty"`
	Updated     time.Time `json:"updated,omitzero"`
	Gateway     string    `json:"gateway,omitempty"`
	Record      string    `json:"record"`
}

// Client is an approved client, and whose it is.
type Client struct {
	record.Identity
	pages.Client
}

// The statuses that only the operator sees.
const (
	Unconfigured = "unconfigured"
	Unreadable   = "unreadable"
)

var statuses = []string{session.Connected, session.Pending, session.Disconnected, Unconfigured, Unreadable}

// cursor is a place in the listing of all vaults.
type cursor struct {
	shard int    // counted through the vaults
	id    string // of the last record listed
}

// list returns one page of connections. A page costs what it covers, however many come before.
func (a *call) list() error {
	limit, err := strconv.Atoi(cmp.Or(a.params.Get("limit"), "100"))
	if err != nil || limit < 1 || limit > 10000 {
		return problem.New(http.StatusBadRequest, "limit must be from 1 to 10000")
	}
	if a.params.Has("status") && !slices.Contains(statuses, strings.ToLower(a.params.Get("status"))) {
		return problem.New(http.StatusBadRequest, "status must be one of %s", strings.Join(statuses, ", "))
	}
	var after cursor
	if a.params.Has("after") {
		if _, err := fmt.Sscanf(a.params.Get("after"), "%d-%s", &after.shard, &after.id); err != nil || after.shard < 0 {
			return problem.New(http.StatusBadRequest, "after must be the next value of an earlier page")
		}
	}
	page, last := Listing{Connections: []Connection{}}, after
	err = a.visitAfter(after, func(v vault, e entry, at cursor) (more bool) {
		c, clients := v.describe(e), a.clientsIn(e)
		switch {
		case clients == nil && !a.matches(e, c):
			return true
		case len(page.Connections)+len(page.Clients) >= limit:
			page.Next = fmt.Sprintf("%d-%s", last.shard, last.id)
			return false
		case clients == nil:
			page.Connections = append(page.Connections, c)
		}
		page.Clients, last = append(page.Clients, clients...), at
		return true
	})
	if err == nil {
		pages.WriteJSON(a.w, http.StatusOK, page)
	}
	return err
}

// visitAfter visits the records that follow a cursor, in order, for as long as visit wants more.
func (a *call) visitAfter(after cursor, visit func(vault, entry, cursor) (more bool)) error {
	for i, v := range a.vaults {
		holdersIn := a.holdersToList(v)
		for shard := max(i*record.Shards, after.shard); shard < (i+1)*record.Shards; shard++ {
			if shard > after.shard {
				after.id = ""
			}
			holders, err := holdersIn(byte(shard))
			if err != nil {
				return err
			}
			afterHolder, _, _ := strings.Cut(after.id, "-")
			holders = slices.DeleteFunc(holders, func(h record.HolderID) bool { return h.String() < afterHolder })
			for batch := range slices.Chunk(holders, 4*scanWorkers) {
				entries, err := v.entriesOfAll(a.r.Context(), batch)
				if err != nil {
					return err
				}
				for _, e := range entries {
					if id := e.id.String(); id > after.id && !visit(v, e, cursor{shard, id}) {
						return nil
					}
				}
			}
		}
	}
	return nil
}

// holdersToList returns the way to a shard's holders. If the filter names one
// person, that way needs no storage.
func (a *call) holdersToList(v vault) func(shard byte) ([]record.HolderID, error) {
	if who, err := a.who(); err == nil && who.Actor != "" {
		holder := who.HolderID()
		return func(shard byte) ([]record.HolderID, error) {
			return slices.DeleteFunc([]record.HolderID{holder}, func(h record.HolderID) bool { return h.Shard() != shard }), nil
		}
	}
	// On files, listing the shards reads every one of them. So a page does that
	// only to find out whether a shard that looks empty really is, and only once.
	ctx, store := a.r.Context(), v[0].Store
	inUse := sync.OnceValues(func() ([]byte, error) { return store.Shards(ctx) })
	return func(shard byte) ([]record.HolderID, error) {
		if holders := store.PeekHolders(ctx, shard); holders != nil {
			return holders, nil
		}
		if shards, err := inUse(); !slices.Contains(shards, shard) {
			return nil, err
		}
		return store.Holders(ctx, shard)
	}
}

func (v vault) describe(e entry) Connection {
	ses := &e.session
	listed := Connection{
		Tenant: ses.Tenant, Actor: ses.Actor, Server: ses.Server, Account: ses.Account, Status: Unconfigured,
		URL: ses.URL, ConnectedBy: ses.ConnectedBy, Updated: e.Updated, Gateway: e.Gateway, Record: e.by.Store.Path(e.id),
	}
	if c, ok := v.connection(e); ok {
		listed.Status = ses.Status(c.Server)
	} else if e.unreadable != nil {
		listed.Status = Unreadable
	}
	if ses.Grant != nil {
		listed.Scopes = ses.Grant.Scopes()
	}
	return listed
}

// clientsIn returns the approved clients in a person's record that the filter matches.
func (a *call) clientsIn(e entry) (clients []Client) {
	who := e.person.Identity
	for _, c := range e.person.Clients(e.by.Catalog.RouteURL("forget/")) {
		if server, _, _ := strings.Cut(c.Connection, "@"); a.matches(e, Connection{Tenant: who.Tenant, Actor: who.Actor, Server: server}) {
			clients = append(clients, Client{who, c})
		}
	}
	return clients
}

func (a *call) matches(e entry, c Connection) bool {
	exact := func(name, value string) bool { return !a.params.Has(name) || a.params.Get(name) == value }
	loose := func(name, value string) bool {
		return !a.params.Has(name) || strings.EqualFold(a.params.Get(name), value)
	}
	if c.Status == Unreadable { // nothing is known of it but its holder
		anyone := !a.params.Has("tenant") && !a.params.Has("actor")
		return loose("status", c.Status) && !a.params.Has("server") && (anyone || e.id.Holder == a.named().HolderID())
	}
	return c.Server != "" && exact("tenant", c.Tenant) && exact("actor", c.Actor) && loose("server", c.Server) && loose("status", c.Status)
}

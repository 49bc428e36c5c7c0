package admin

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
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

// list returns one page of connections. The first makes an index, which the others share.
func (a *call) list() error {
	limit, err := strconv.Atoi(cmp.Or(a.params.Get("limit"), "100"))
	if err != nil || limit < 1 || limit > 10000 {
		return problem.New(http.StatusBadRequest, "limit must be from 1 to 10000")
	}
	if a.params.Has("status") && !slices.Contains(statuses, strings.ToLower(a.params.Get("status"))) {
		return problem.New(http.StatusBadRequest, "status must be one of %s", strings.Join(statuses, ", "))
	}
	after := cursor{begun: time.Now()}
	if a.params.Has("after") {
		if after, err = parseCursor(a.params.Get("after")); err != nil {
			return err
		}
	}
	page, last := Listing{Connections: []Connection{}}, after
	err = a.visitAfter(after, func(v vault, e entry, at cursor) (more bool) {
		c, clients := v.describe(e), a.clientsIn(e)
		switch {
		case clients == nil && !a.matches(e, c):
			return true
		case len(page.Connections)+len(page.Clients) >= limit:
			page.Next = last.String()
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

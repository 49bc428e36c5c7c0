package admin

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// Operation is an admin route and the command that calls it.
type Operation struct {
	Command string
	Help    string
	Params  []Param

	// A paged operation answers a GET with a Listing, and also takes the
	// parameters limit and after. The others answer a POST with lines of Progress.
	Paged bool

	route string // if it is not named as the command is
	serve func(*call) error
}

// Param is a query parameter of a route, and a flag of its command.
type Param struct {
	Name, Help string
	IsSwitch   bool
}

var (
	tenantParam  = Param{Name: "tenant", Help: "The tenant"}
	actorParam   = Param{Name: "actor", Help: "The person, exactly as the gateway knows them"}
	serverParam  = Param{Name: "server", Help: "The server's name"}
	accountParam = Param{Name: "account", Help: "A further account's name"}
	statusParam  = Param{Name: "status", Help: "One of " + strings.Join(statuses, ", ")}
	searchParam  = Param{Name: "search", Help: "How long to look for records of servers that have left the config (default 5s); 0 lists nothing"}
	gatewayParam = Param{Name: "gateway", Help: "Also work on the records of this former public_url"}

	alsoUnconfigured = Param{Name: Unconfigured, IsSwitch: true, Help: "Also disconnect everyone from servers that this node's config no longer has"}
	alsoUnreadable   = Param{Name: Unreadable, IsSwitch: true, Help: "Also delete the records that none of this node's keys opens, for good"}
)

// Operations is all that an operator can ask of a running gateway.
var Operations = []Operation{
	{Command: "list", Help: "Lists connections and approved clients", Params: []Param{tenantParam, actorParam, serverParam, statusParam}, Paged: true, route: "connections", serve: (*call).list},
	{Command: "disconnect", Help: "Disconnects one connection", Params: []Param{tenantParam, actorParam, serverParam, accountParam, searchParam}, serve: (*call).disconnect},
	{Command: "remove", Help: "Removes all connections and approved clients of a person", Params: []Param{tenantParam, actorParam, searchParam}, serve: (*call).remove},
	{Command: "reset-client", Help: "Makes a server's next login register a new client", Params: []Param{serverParam}, serve: (*call).resetClient},
	{Command: "reset-signing-key", Help: "Replaces the key that binds MCP sessions to their callers, after a leak", serve: (*call).resetSigningKey},
	{Command: "reload-keys", Help: "Has this node read its encryption key files again", serve: (*call).reloadKeys},
	{Command: "reseal", Help: "Seals all records under the first key, so that the others can be dropped", Params: []Param{gatewayParam}, serve: (*call).reseal},
	{Command: "prune", Help: "Removes abandoned logins, expired approvals and leftovers", Params: []Param{alsoUnconfigured, alsoUnreadable, gatewayParam}, serve: (*call).prune},
}

// Path is the route's, on the admin endpoint.
func (op Operation) Path() string { return "/mcp-oauth/" + cmp.Or(op.route, op.Command) }

// Method is the route's only one.
func (op Operation) Method() string {
	if op.Paged {
		return http.MethodGet
	}
	return http.MethodPost
}

// readParams refuses what it does not know: a mistyped filter would match everyone.
func (op Operation) readParams(r *http.Request) (url.Values, error) {
	var known []string
	for _, param := range op.Params {
		known = append(known, param.Name)
	}
	if op.Paged {
		known = append(known, "limit", "after")
	}
	params, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil || r.ContentLength != 0 {
		return nil, problem.New(http.StatusBadRequest, "send parameters in a well-formed query, and no body")
	}
	for name, values := range params {
		if !slices.Contains(known, name) || len(values) > 1 {
			return nil, problem.New(http.StatusBadRequest, "the parameter %q is unknown or repeated; this route takes %q", name, known)
		}
	}
	return params, nil
}

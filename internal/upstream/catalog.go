package upstream

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// The gateway's routes are below these paths, which are below its public URL.
const (
	MCPPath   = "/mcp/"
	RoutePath = "/oauth/mcp/"
)

// Catalog is a gateway's servers, and the URLs under which it offers them.
type Catalog struct {
	PublicURL string // normalised, without a trailing slash
	Origin    string // of PublicURL
	Prefix    string // the path of PublicURL
	Servers   []*Server

	byName map[string]*Server
}

// NewCatalog places the servers under the public URL.
func NewCatalog(public *url.URL, servers []*Server) (*Catalog, error) {
	c := &Catalog{
		PublicURL: strings.TrimRight(public.String(), "/"), Origin: oauth.Origin(public.String()), Prefix: strings.TrimRight(public.Path, "/"),
		Servers: servers, byName: map[string]*Server{},
	}
	for _, s := range servers {
		if c.byName[s.Name] != nil {
			return nil, fmt.Errorf("server %s: the name is used twice; names ignore letter case", s.Name)
		}
		c.byName[s.Name] = s
		s.CallbackURL, s.DocumentURL = c.RouteURL("callback/"+s.Name), c.RouteURL("client/"+s.Name+".json")
		s.Requests.Server, s.sessionName = s.Name, s.nameSession("")
	}
	return c, nil
}

// Only returns the catalog without its other servers.
func (c *Catalog) Only(servers ...*Server) *Catalog {
	narrow := *c
	narrow.Servers, narrow.byName = servers, map[string]*Server{}
	for _, s := range servers {
		narrow.byName[s.Name] = s
	}
	return &narrow
}

// RouteURL returns the public URL of a route below RoutePath.
func (c *Catalog) RouteURL(route string) string { return c.PublicURL + RoutePath + route }

// MCPURL returns the URL that clients call.
func (c *Catalog) MCPURL(t Target) string { return c.PublicURL + MCPPath + t.Name() }

// ConnectURL returns the link that starts a login.
func (c *Catalog) ConnectURL(t Target) string { return c.RouteURL("connect/" + t.Name()) }

// Server returns the server with exactly that name, or nil.
func (c *Catalog) Server(name string) *Server { return c.byName[name] }

var plainName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,63}$`)

// ValidName reports whether a server or an account can have that name.
func ValidName(name string) bool { return plainName.MatchString(name) }

// Find reads <server> or <server>@<account>, in any letter case.
func (c *Catalog) Find(name string) (Target, bool) {
	server, account, named := strings.Cut(strings.ToLower(name), "@")
	t := Target{c.byName[server], account}
	return t, t.Server != nil && (!named || ValidName(account) && !t.Server.Shared())
}

// FindAll returns the targets of those names whose server is in the config.
func (c *Catalog) FindAll(names []string) []Target {
	var targets []Target
	for _, name := range names {
		if t, ok := c.Find(name); ok {
			targets = append(targets, t)
		}
	}
	return targets
}

// Target is a server, and which of a person's accounts there. In the zero
// value, neither is known.
type Target struct {
	Server  *Server
	Account string // empty for the default account
}

// ServerName is empty in the zero value.
func (t Target) ServerName() string {
	if t.Server == nil {
		return ""
	}
	return t.Server.Name
}

// Name is what Catalog.Find reads.
func (t Target) Name() string {
	if t.Account == "" {
		return t.ServerName()
	}
	return t.ServerName() + "@" + t.Account
}

// SessionName names the target's session among its holder's records.
func (t Target) SessionName() [16]byte {
	if t.Account == "" {
		return t.Server.sessionName
	}
	return t.Server.nameSession(t.Account)
}

// Subject is for a line of the log about a caller at this target.
func (t Target) Subject(caller record.Identity) telemetry.Subject {
	return telemetry.Subject{Identity: caller, Server: t.ServerName(), Account: t.Account}
}

package access

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// Origins keeps other sites' pages from using a person's connections. The
// upstream cannot: it sees only its own Host, and no Origin.
type Origins struct {
	publicURL string
	own       string // the origin of publicURL
	hosts     []string
	others    []string
	crossSite http.CrossOriginProtection
}

// NewOrigins takes the settings public_url, allow_hosts and allow_origins.
func NewOrigins(publicURL string, hosts, origins []string) (*Origins, error) {
	o := &Origins{publicURL: publicURL, own: oauth.Origin(publicURL)}
	_, ownHost, _ := strings.Cut(o.own, "://")
	for i, host := range append(hosts, ownHost) {
		if strings.ContainsAny(host, "/*@|") {
			return nil, fmt.Errorf("allow_hosts: entry %d is not a host name such as gateway.internal", i+1)
		}
		o.hosts = append(o.hosts, hostname(host))
	}
	for i, origin := range origins {
		if strings.Contains(origin, "*") || !oauth.SameURL(origin, oauth.Origin(origin)) {
			return nil, fmt.Errorf("allow_origins: entry %d is not an origin such as https://app.example.com", i+1)
		}
		o.others = append(o.others, oauth.Origin(origin))
	}
	return o, o.crossSite.AddTrustedOrigin(o.own)
}

func hostname(hostport string) string {
	return strings.ToLower(strings.TrimSuffix((&url.URL{Host: hostport}).Hostname(), "."))
}

// CheckHost stops DNS rebinding. The other checks rely on it.
func (o *Origins) CheckHost(r *http.Request) error {
	if host := hostname(r.Host); slices.Contains(o.hosts, host) || oauth.IsLoopback(host) {
		return nil
	}
	return problem.Forbidden("The host %q is not this gateway's. Use %s, or have the operator add it to allow_hosts.", oauth.Printable(r.Host), o.publicURL)
}

// isOwn reports whether a request came from no page, or from one of the gateway's.
func (o *Origins) isOwn(r *http.Request) bool {
	origins := r.Header["Origin"]
	if len(origins) != 1 {
		return len(origins) == 0
	}
	if origins[0] == "null" { // as from our own form, on a site that sets Referrer-Policy: no-referrer
		return r.Header.Get("Sec-Fetch-Site") == "same-origin"
	}
	origin := oauth.Origin(origins[0])
	secure := strings.HasPrefix(o.own, "https:") && !oauth.IsLoopback(hostname(r.Host))
	return origin != "" && (origin == o.own || origin == oauth.Origin("https://"+r.Host) || !secure && origin == oauth.Origin("http://"+r.Host))
}

// CheckPage refuses a request to the gateway's pages that another site has caused.
func (o *Origins) CheckPage(r *http.Request) error {
	if !o.isOwn(r) || o.crossSite.Check(r) != nil {
		return problem.Forbidden("This request came from another site's page (a foreign Origin), so it is refused.")
	}
	return nil
}

// CheckMCP refuses an MCP request from an origin that is not allowed. It also
// reports whether the request was a preflight, which it has then answered.
func (o *Origins) CheckMCP(w http.ResponseWriter, r *http.Request) (answered bool, err error) {
	if o.isOwn(r) {
		return false, nil
	}
	origin := r.Header.Get("Origin")
	if len(r.Header["Origin"]) > 1 || !slices.Contains(o.others, oauth.Origin(origin)) {
		return false, problem.Forbidden("The Origin %q may not call this gateway. The operator can add it to allow_origins.", oauth.Printable(origin))
	}
	w.Header().Add("Vary", "Origin")
	return AnswerCORS(w, r, origin), nil
}

// AnswerCORS lets origin read the reply, never with cookies, and reports
// whether the request was a preflight, which it has then answered.
func AnswerCORS(w http.ResponseWriter, r *http.Request, origin string) bool {
	h := w.Header()
	h.Set("Access-Control-Allow-Origin", origin)
	if r.Method != http.MethodOptions {
		h.Set("Access-Control-Expose-Headers", "WWW-Authenticate, Retry-After, Mcp-Session-Id, Mcp-Protocol-Version, *")
		return false
	}
	h.Set("Access-Control-Allow-Methods", "GET, POST, DELETE")
	h.Set("Access-Control-Allow-Headers", "Authorization, Content-Type, Last-Event-ID, Mcp-Session-Id, Mcp-Protocol-Version, Mcp-Method, Mcp-Name, *")
	h.Set("Access-Control-Max-Age", "7200")
	w.WriteHeader(http.StatusNoContent)
	return true
}

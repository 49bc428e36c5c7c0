package mcpoauth

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// loaded holds the working handlers of the running config.
var loaded sync.Map

// fitBudget follows each change of loaded.
func fitBudget() {
	var largest int64
	for h := range loaded.Range {
		largest = max(largest, h.(*Handler).MaxRequestBody)
	}
	relay.FitBudget(largest)
}

// shell is all that Caddy can keep of a handler.
type shell struct {
	working atomic.Pointer[Handler] // nil once it has been retired for long
	prefix  string
}

// retired has the working handlers of replaced configs. A request that an earlier
// handler has held up during a reload still needs its own. Each load lets go of
// all but the newest, which together have at most maxRetiredServers.
var retired task.Retirees[Handler]

const maxRetiredServers = 500

func (s *shell) serve(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if h := s.working.Load(); h != nil {
		return h.ServeHTTP(w, r, next)
	}
	below, ours := strings.CutPrefix(access.PublicPath(r, s.prefix)+"/", s.prefix)
	if !strings.Contains(below, "/.well-known/") && (!ours || !strings.HasPrefix(below, upstream.MCPPath) && !strings.HasPrefix(below, upstream.RoutePath)) {
		return next.ServeHTTP(w, r)
	}
	skipAccessLog(r) // it may be a callback
	p := problem.Unavailable(time.Second, "The gateway's config was replaced several times while this request was on its way. Try again.")
	p.SetRetryAfter(w)
	http.Error(w, p.Message, p.Status)
	return nil
}

// narrowTo returns a copy of the handler that knows no other servers. An MCP request
// is served by such a copy, so that a stream or a long call keeps only its own server.
func (h *Handler) narrowTo(servers ...*upstream.Server) *Handler {
	narrow, sessions := *h, *h.sessions
	narrow.catalog, narrow.rules, narrow.sessions, narrow.dropRules = h.catalog.Only(servers...), access.Rules{}, &sessions, nil
	sessions.Catalog = narrow.catalog
	for _, s := range servers {
		if rule := h.rules[s.Name]; rule != nil {
			narrow.rules[s.Name] = rule
		}
	}
	if h.approvals != nil {
		approvals := *h.approvals
		approvals.Catalog, approvals.Rules, approvals.Sessions = narrow.catalog, narrow.rules, narrow.sessions
		narrow.approvals = &approvals
	}
	return &narrow
}

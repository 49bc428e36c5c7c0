package mcpoauth

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// ServeHTTP routes a request.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if h.shell != nil {
		return h.shell.serve(w, r, next)
	}
	public := access.PublicPath(r, h.catalog.Prefix)
	path, ours := strings.CutPrefix(strings.TrimSuffix(public, "/"), h.catalog.Prefix)
	name, isMCP := strings.CutPrefix(path, upstream.MCPPath)
	if ours && isMCP {
		if t, ok := h.catalog.Find(name); ok {
			access.RestorePath(r, public)
			return cmp.Or(h.byServer[t.Server], h).serveMCP(w, r, t)
		}
	}
	var rt route
	below, isRoute := strings.CutPrefix(path+"/", upstream.RoutePath)
	found := ours && isRoute
	if found {
		rt, found = h.route(strings.TrimSuffix(below, "/"))
	}
	if !found && h.approvals != nil {
		rt = route{methods: get, open: h.approvals.Metadata(public)}
		found = rt.open != nil
	}
	if found {
		access.RestorePath(r, public)
		if advice := h.misplaced(r); advice != "" && !rt.secretQuery && access.IsDirectVisit(r, h.catalog.Origin) {
			h.showProblem(w, r, problem.New(http.StatusNotFound, "%s", advice))
			return nil
		}
		return h.serveRoute(w, r, rt)
	}
	if h.approvals != nil && access.CameBy(r, h.approvals.PathsOutside()) { // the operator may never have routed it here
		h.showProblem(w, r, h.noSuchName())
		return nil
	}
	if _, elsewhere := h.catalog.OtherPrefix(access.SentPath(r)); elsewhere || ours && (isMCP || isRoute) {
		return h.passOn(w, r, next, ours && (isMCP || isRoute))
	}
	return next.ServeHTTP(w, r)
}

// passOn gives the next handler a request that has a mistyped name or another
// prefix. If nobody there answers it, Caddy would send an empty 200.
func (h *Handler) passOn(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler, mistyped bool) error {
	prefix, _ := h.catalog.OtherPrefix(access.SentPath(r))
	h = cmp.Or(h.byServer[nil], h) // the reply may be another gateway's stream
	recorder := caddyhttp.NewResponseRecorder(w, nil, nil)
	err := next.ServeHTTP(recorder, r)
	unanswered := err == nil && recorder.Status() == 0
	if mistyped {
		if unanswered {
			h.showProblem(w, r, h.noSuchName())
		}
		return err
	}
	refused, _ := errors.AsType[caddyhttp.HandlerError](err)
	if !unanswered && recorder.Status() != http.StatusNotFound && refused.StatusCode != http.StatusNotFound {
		return err
	}
	advice := h.catalog.ExplainPrefix(prefix)
	h.log.Warn("a request for one of the gateway's routes came under another path", zap.String("advice", advice))
	if unanswered {
		h.showProblem(w, r, problem.New(http.StatusNotFound, "%s", advice))
	} else if err == nil && recorder.Size() == 0 && w.Header()["Content-Type"] == nil && w.Header()["Content-Length"] == nil {
		_, _ = io.WriteString(w, advice) // a bare `respond 404` has said nothing either
	}
	return err
}

// misplaced has advice for a request that reached the gateway only because Caddy
// stripped a prefix that public_url lacks. That serves an alias, but no link leads back to it.
func (h *Handler) misplaced(r *http.Request) (advice string) {
	if prefix, found := h.catalog.OtherPrefix(access.SentPath(r)); found && access.Stripped(r) != "" {
		return h.catalog.ExplainPrefix(prefix)
	}
	return ""
}

// route is anything but /mcp/<name>. It is either open or personal.
type route struct {
	methods []string

	// open needs no identity and takes no ambient credentials, so any origin may call it.
	open http.HandlerFunc

	// personal takes GET, even if only to offer a POST: a sign-in that has
	// lapsed brings the browser back that way.
	personal    func(*visit) error
	secretQuery bool
	takesForm   bool
}

var (
	get       = []string{http.MethodGet}
	post      = []string{http.MethodPost}
	getOrPost = []string{http.MethodGet, http.MethodPost}
)

// route finds the route for a path below /oauth/mcp/.
func (h *Handler) route(path string) (route, bool) {
	action, name, _ := strings.Cut(path, "/")
	isJSON := false
	if action == "client" {
		name, isJSON = strings.CutSuffix(name, ".json")
	}
	t, known := h.catalog.Find(name)
	hasAuthServer := h.approvals != nil
	switch {
	case path == "":
		return route{methods: get, personal: (*visit).showConnections}, true
	case action == "connect" && known:
		return route{methods: getOrPost, takesForm: true, personal: func(v *visit) error { return v.connect(t) }}, true
	case action == "callback" && known && t.Account == "":
		return route{methods: get, secretQuery: true, personal: func(v *visit) error { return v.callback(t.Server) }}, true
	case action == "callback": // of a server that has just left the config; it still holds a code
		return route{methods: get, secretQuery: true, personal: func(v *visit) error { return v.callback(nil) }}, true
	case action == "disconnect" && known:
		return route{methods: getOrPost, personal: func(v *visit) error { return v.disconnect(t) }}, true
	case isJSON && known && t.Account == "":
		return route{methods: get, open: clientDocument(t.Server)}, true
	case path == "authorize" && hasAuthServer:
		return route{methods: getOrPost, takesForm: true, personal: (*visit).authorize}, true
	case action == "forget" && hasAuthServer:
		return route{methods: getOrPost, personal: func(v *visit) error { return v.forgetClient(name) }}, true
	case path == "register" && hasAuthServer:
		return route{methods: post, open: h.approvals.ServeRegister}, true
	case path == "token" && hasAuthServer:
		return route{methods: post, open: h.approvals.ServeToken}, true
	case path == "revoke" && hasAuthServer:
		return route{methods: post, open: h.approvals.ServeRevoke}, true
	}
	return route{}, false
}

func (h *Handler) noSuchName() *problem.Problem {
	return problem.New(http.StatusNotFound, "There is no such server or account name here. Your MCP URLs are listed at %s", h.catalog.RouteURL(""))
}

func (h *Handler) showProblem(w http.ResponseWriter, r *http.Request, p *problem.Problem) {
	(&visit{h: h, w: w, r: r}).showProblem(p)
}

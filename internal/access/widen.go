package access

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// Clients look for the metadata of a gateway under /gw at paths outside /gw, where
// the operator has not routed it. This file routes those, without letting any
// other handler see a request that the operator's guards on /gw/* have not.

// AlsoRoute adds patterns to the path matchers of the routes that lead to the handler
// being provisioned, as if the operator had written them there. It does nothing, and
// returns false, if such a request could end anywhere but at that handler.
func AlsoRoute(ctx caddy.Context, patterns []string) bool {
	var matchers []*caddyhttp.MatchPath
	for _, routes := range enclosingRoutes(ctx) {
		// Caddy loads routes in order, and clears the JSON of each one's handlers when it is done.
		loading := slices.IndexFunc(routes, func(route caddyhttp.Route) bool { return route.HandlersRaw != nil })
		if loading < 0 {
			return false
		}
		paths, onlyPaths := pathMatchers(routes[loading])
		if len(matchers) > 0 && (!onlyPaths || slices.ContainsFunc(routes[:loading], branches)) || hasOwnPattern(routes[loading]) {
			return false
		}
		if matchers = append(matchers, paths...); len(matchers) > 0 && branchesLoading(routes[loading]) {
			return false
		}
	}
	for _, paths := range matchers {
		*paths = append(*paths, lowered(patterns)...)
	}
	return true
}

// enclosingRoutes returns the lists of routes around the module being provisioned, the outermost first.
func enclosingRoutes(ctx caddy.Context) (lists []caddyhttp.RouteList) {
	if server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		lists = append(lists, server.Routes)
	}
	for _, module := range ctx.Modules() {
		if subroute, ok := module.(*caddyhttp.Subroute); ok {
			lists = append(lists, subroute.Routes)
		}
	}
	return lists
}

func pathMatchers(route caddyhttp.Route) (paths []*caddyhttp.MatchPath, only bool) {
	all := slices.Concat(route.MatcherSets...)
	for _, matcher := range all {
		if path, ok := matcher.(*caddyhttp.MatchPath); ok {
			paths = append(paths, path)
		}
	}
	return paths, len(paths) == len(all)
}

// hasOwnPattern reports whether the route may judge paths by a matcher that takes no further ones.
func hasOwnPattern(route caddyhttp.Route) bool {
	return slices.ContainsFunc(slices.Concat(route.MatcherSets...), func(matcher any) bool {
		switch matcher.(type) {
		case *caddyhttp.MatchPathRE, *caddyhttp.MatchExpression:
			return true
		}
		return false
	})
}

// branches reports whether a loaded route may send a request another way than the gateway's own go.
func branches(route caddyhttp.Route) bool {
	return slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
		switch h := handler.(type) {
		case *headers.Handler:
			return false
		case *caddyhttp.Subroute:
			return true
		case *rewrite.Rewrite:
			if h.URI != "" || h.URISubstring != nil || h.PathRegexp != nil {
				return true
			}
		}
		return len(route.MatcherSets) > 0
	})
}

// branchesLoading is branches for the handlers before ours in the route that is being loaded. They are still JSON.
func branchesLoading(route caddyhttp.Route) bool {
	ours := slices.IndexFunc(route.HandlersRaw, func(handler json.RawMessage) bool { return bytes.Contains(handler, []byte(`"mcp_oauth"`)) })
	return ours < 0 || slices.ContainsFunc(route.HandlersRaw[:ours], func(handler json.RawMessage) bool {
		var module struct {
			rewrite.Rewrite
			Handler string
		}
		_ = json.Unmarshal(handler, &module) // Caddy reports a fault
		return module.Handler == "subroute" ||
			module.Handler == "rewrite" && branches(caddyhttp.Route{Handlers: []caddyhttp.MiddlewareHandler{&module.Rewrite}})
	})
}

// CameBy reports whether a request may have come by the patterns of AlsoRoute,
// before or after a rewrite. It must then go to no later handler.
func CameBy(r *http.Request, patterns []string) bool {
	if len(patterns) == 0 {
		return false
	}
	asSent := *r
	if sent, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		asSent.URL = sent.URL
	}
	return slices.ContainsFunc([]*http.Request{r, &asSent}, func(r *http.Request) bool {
		matches, _ := lowered(patterns).MatchWithError(r) // it has no way to fail
		return matches
	})
}

func lowered(patterns []string) (paths caddyhttp.MatchPath) {
	for _, pattern := range patterns {
		paths = append(paths, strings.ToLower(pattern))
	}
	return paths
}

package access

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	maphandler "github.com/caddyserver/caddy/v2/modules/caddyhttp/map"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// sources is the parts of a request that a rule or a template depends on, by
// itself or through variables and maps.
type sources struct {
	headers []string
	query   bool
	copies  []copied // each after those that it is made from
}

// copied is a variable, or the capture of a regular expression, that a handler
// fills from the request. Unlike a map, it keeps what the request held just then.
type copied struct {
	key       string
	templates []string
	from      sources
}

func (s sources) none() bool { return s.headers == nil && !s.query }

func (s *sources) merge(more sources) {
	s.headers, s.query = union(s.headers, more.headers...), s.query || more.query
	for _, c := range more.copies {
		if !slices.ContainsFunc(s.copies, func(known copied) bool { return known.key == c.key }) {
			s.copies = append(s.copies, c)
		}
	}
}

// recipes is what Caddy's own handlers make placeholders from, by the placeholder's key.
type recipes struct {
	maps, vars map[string][]string // templates
	captures   map[string][]string // headers, by the key without its last part
}

func readRecipes(authenticate caddyhttp.RouteList, server *caddyhttp.Server) recipes {
	rs := recipes{map[string][]string{}, map[string][]string{}, map[string][]string{}}
	eachRoute(authenticate, func(route caddyhttp.Route) bool { return rs.read(route, true) })
	if server != nil {
		routes := slices.Clone(server.Routes)
		for _, named := range server.NamedRoutes {
			routes = append(routes, *named)
		}
		eachRoute(routes, func(route caddyhttp.Route) bool { return rs.read(route, false) })
	}
	return rs
}

// eachRoute visits routes, and those inside the ones for which visit returns true.
func eachRoute(routes caddyhttp.RouteList, visit func(caddyhttp.Route) bool) {
	for _, route := range routes {
		if !visit(route) {
			continue
		}
		for _, handler := range route.Handlers {
			switch h := handler.(type) {
			case *caddyhttp.Subroute:
				eachRoute(h.Routes, visit)
			case *reverseproxy.Handler:
				for _, response := range h.HandleResponse {
					eachRoute(response.Routes, visit)
				}
			}
		}
	}
}

func (rs recipes) read(route caddyhttp.Route, inAuthenticate bool) bool {
	for _, matcher := range slices.Concat(route.MatcherSets...) {
		if byHeader, ok := matcher.(*caddyhttp.MatchHeaderRE); ok {
			for name, pattern := range *byHeader {
				name = http.CanonicalHeaderKey(name)
				if key := capturePrefix + pattern.Name + "."; pattern.Name != "" {
					rs.captures[key] = union(rs.captures[key], name)
				}
				if inAuthenticate { // every pattern writes the unnamed captures, so those of other routes say nothing
					rs.captures[capturePrefix] = union(rs.captures[capturePrefix], name)
				}
			}
		}
	}
	for _, handler := range route.Handlers {
		switch h := handler.(type) {
		case *caddyhttp.VarsMiddleware:
			for name, value := range *h {
				rs.vars[varPrefix+name] = union(rs.vars[varPrefix+name], caddy.ToString(value))
			}
			rs.vars[userKey] = rs.vars[varPrefix+userKey] // that variable sets the placeholder too
		case *maphandler.Handler:
			templates := append([]string{h.Source}, h.Defaults...)
			for _, mapping := range h.Mappings {
				for _, output := range mapping.Outputs {
					templates = append(templates, caddy.ToString(output))
				}
			}
			for _, key := range h.Destinations {
				rs.maps[key] = append(rs.maps[key], templates...)
			}
		}
	}
	return true
}

// trace follows inputs back to the request. path is the placeholders that have led to them.
func (rs recipes) trace(in inputs, path ...string) sources {
	s := sources{headers: slices.Clone(in.headers), query: in.query}
	for _, key := range slices.Concat(in.captures, in.placeholders) {
		if slices.Contains(path, key) {
			continue
		}
		path := append(slices.Clone(path), key)
		s.merge(rs.trace(inputsOf(rs.maps[key]...), path...))
		c := copied{key: key}
		c.from.merge(sources{headers: rs.captures[key[:strings.LastIndex(key, ".")+1]]})
		for _, template := range rs.vars[key] {
			if from := rs.trace(inputsOf(template), path...); !from.none() {
				c.templates = append(c.templates, template)
				c.from.merge(from)
			}
		}
		if !c.from.none() {
			s.merge(c.from)
			s.merge(sources{copies: []copied{c}})
		}
	}
	return s
}

// overwrittenBy returns the headers that routes set or delete for every request, as forward_auth does.
func overwrittenBy(routes caddyhttp.RouteList) (names []string) {
	eachRoute(routes, func(route caddyhttp.Route) bool {
		if len(route.MatcherSets) > 0 {
			return false
		}
		for _, handler := range route.Handlers {
			if h, ok := handler.(*headers.Handler); ok && h.Request != nil {
				for name := range h.Request.Set {
					names = union(names, http.CanonicalHeaderKey(name))
				}
				for _, name := range h.Request.Delete {
					names = union(names, http.CanonicalHeaderKey(name))
				}
			}
		}
		return true
	})
	return names
}

package access

import (
	"maps"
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
	parts   parts
	copies  []copied // each after those that it is made from

	// needs is what a rule still reads when a request has a gateway token: its
	// own inputs, and those of the maps outside authenticate, which run as ever.
	needs inputs
}

// parts is a set of the things besides headers that a caller can sway.
type parts uint8

const (
	query          parts = 1 << iota
	unknownCapture       // of a pattern that cannot be found
	unnamedCapture       // which any pattern may have written
)

// copied is a variable, or the capture of a regular expression, that a handler
// fills from the request. Unlike a map, it keeps what the request held just then.
type copied struct {
	key       string
	templates []string
	from      sources
}

func (s sources) none() bool { return s.headers == nil && s.parts == 0 }

func (s *sources) merge(more sources) {
	s.headers, s.parts = union(s.headers, more.headers...), s.parts|more.parts
	for _, c := range more.copies {
		if !slices.ContainsFunc(s.copies, func(known copied) bool { return known.key == c.key }) {
			s.copies = append(s.copies, c)
		}
	}
}

// recipes is what Caddy's own handlers make placeholders from, by the placeholder's key.
type recipes struct {
	maps, outerMaps, vars map[string][]string // templates; the outer maps are those outside authenticate
	captures              map[string][]inputs // of the patterns, by the key without its last part
}

func readRecipes(authenticate caddyhttp.RouteList, server *caddyhttp.Server) recipes {
	rs := recipes{map[string][]string{}, map[string][]string{}, map[string][]string{}, map[string][]inputs{}}
	if server != nil {
		routes := slices.Clone(server.Routes)
		for _, named := range server.NamedRoutes {
			routes = append(routes, *named)
		}
		eachRoute(routes, false, rs.read)
	}
	rs.outerMaps = maps.Clone(rs.maps)
	delete(rs.captures, capturePrefix) // those patterns may be another site's, so claimsIn looks whether one has matched
	eachRoute(authenticate, false, rs.read)
	return rs
}

// eachRoute visits routes and all that are inside them. A guarded one runs only if a matcher lets it.
func eachRoute(routes caddyhttp.RouteList, guarded bool, visit func(route caddyhttp.Route, guarded bool)) {
	for _, route := range routes {
		guarded := guarded || len(route.MatcherSets) > 0
		visit(route, guarded)
		for _, handler := range route.Handlers {
			switch h := handler.(type) {
			case *caddyhttp.Subroute:
				eachRoute(h.Routes, guarded, visit)
			case *reverseproxy.Handler:
				for _, response := range h.HandleResponse {
					eachRoute(response.Routes, guarded, visit)
				}
			}
		}
	}
}

func (rs recipes) read(route caddyhttp.Route, _ bool) {
	rs.readPatterns(route.MatcherSets)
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
}

// readPatterns notes what the regular expressions in matchers are applied to.
func (rs recipes) readPatterns(sets []caddyhttp.MatcherSet) {
	note := func(name string, in inputs) {
		for _, key := range []string{capturePrefix, capturePrefix + name + "."} {
			rs.captures[key] = append(rs.captures[key], in)
		}
	}
	field := func(matcher, name string) inputs {
		in := inputsOf(name)
		in.addField(matcher, name)
		return in
	}
	for _, matcher := range slices.Concat(sets...) {
		switch m := matcher.(type) {
		case *caddyhttp.MatchNot:
			rs.readPatterns(m.MatcherSets)
		case *caddyhttp.MatchPathRE:
			note(m.Name, inputs{})
		case *caddyhttp.MatchHeaderRE:
			for name, pattern := range *m {
				note(pattern.Name, field("header", name))
			}
		case *caddyhttp.MatchVarsRE:
			for name, pattern := range *m {
				note(pattern.Name, field("vars", name))
			}
		case *caddyhttp.MatchExpression:
			if !strings.Contains(m.Expr, "_regexp") {
				continue
			}
			in := inputsOf(m.Expr)
			in.walk("expression", m.Expr)
			note(m.Name, in)
			for _, word := range quotedName.FindAllStringSubmatch(m.Expr, -1) { // any may be the pattern's name
				note(word[1], in)
			}
		}
	}
}

// sourcesOf follows the inputs of a rule or a template back to the request.
func (rs recipes) sourcesOf(in inputs) sources {
	s := rs.trace(in)
	s.needs = inputs{headers: slices.Clone(in.headers), placeholders: slices.Concat(in.placeholders, in.captures)}
	for i := 0; i < len(s.needs.placeholders); i++ { // the list grows meanwhile
		more := inputsOf(rs.outerMaps[s.needs.placeholders[i]]...)
		s.needs.headers = union(s.needs.headers, more.headers...)
		s.needs.placeholders = union(s.needs.placeholders, slices.Concat(more.placeholders, more.captures)...)
	}
	return s
}

// trace does that for one step. path is the placeholders that have led to the inputs.
func (rs recipes) trace(in inputs, path ...string) sources {
	s := sources{headers: slices.Clone(in.headers)}
	if in.query {
		s.parts = query
	}
	for _, key := range slices.Concat(in.captures, in.placeholders) {
		if slices.Contains(path, key) {
			continue
		}
		path := append(slices.Clone(path), key)
		s.merge(rs.trace(inputsOf(rs.maps[key]...), path...))
		c := copied{key: key}
		if strings.HasPrefix(key, capturePrefix) {
			c.from = rs.traceCapture(key, path)
		}
		for _, template := range rs.vars[key] {
			reads := inputsOf(template)
			from := rs.trace(reads, path...)
			c.from.merge(from)
			// A fixed word proves nothing: it may be meant for others, and the caller can send it too.
			if !from.none() || reads.placeholders != nil || reads.captures != nil {
				c.templates = append(c.templates, template)
			}
		}
		if !c.from.none() {
			s.merge(c.from)
			s.merge(sources{copies: []copied{c}})
		}
	}
	return s
}

func (rs recipes) traceCapture(key string, path []string) (s sources) {
	group := key[:strings.LastIndex(key, ".")+1]
	switch {
	case rs.captures[group] == nil:
		s.parts = unknownCapture
	case group == capturePrefix:
		s.parts = unnamedCapture
	}
	for _, in := range rs.captures[group] {
		s.merge(rs.trace(in, path...))
	}
	return s
}

// writtenBy returns the headers that routes set or delete, once for each time that they do:
// for every request, as forward_auth does, or only for some.
func writtenBy(routes caddyhttp.RouteList) (always, sometimes []string) {
	eachRoute(routes, false, func(route caddyhttp.Route, guarded bool) {
		for _, handler := range route.Handlers {
			h, ok := handler.(*headers.Handler)
			if !ok || h.Request == nil {
				continue
			}
			for _, name := range slices.AppendSeq(slices.Clone(h.Request.Delete), maps.Keys(h.Request.Set)) {
				if name = http.CanonicalHeaderKey(name); guarded {
					sometimes = append(sometimes, name)
				} else {
					always = append(always, name)
				}
			}
		}
	})
	return always, sometimes
}

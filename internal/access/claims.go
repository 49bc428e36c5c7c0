package access

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// claimsVar is the request's variable that holds its claims, if it has any.
const claimsVar = "mcp_oauth.claims"

// claims is what a caller has sent that identity or a rule reads, and that
// nobody vouches for. They stay in the request, which may need them for other
// things, and are hidden only while those two are judged.
type claims struct {
	sent    http.Header // from before authenticate
	parts   parts
	vouched http.Header // of each header that still holds the caller's values, what a handler has added
	copies  []copied    // all that may have been made from claims
}

func claimsOf(r *http.Request) *claims {
	c, _ := caddyhttp.GetVar(r.Context(), claimsVar).(*claims)
	return c
}

// roomToAdd is how many values handlers can add to a header before it gets a new slice.
const roomToAdd = 8

// sift finds out what is left of the caller's headers after authenticate. A
// handler may set the very value that was sent, so values cannot tell. But to
// set a header is to give it a new slice, while adding and replacing keep the old one.
func (c *claims) sift(now http.Header) {
	for name, sent := range c.sent {
		values := now[name]
		kept := len(values) > 0 && &values[0] == &sent[0]
		moved := len(values) > cap(sent) || len(values) > len(sent) && slices.Equal(values[:len(sent)], sent)
		if !kept && !moved {
			continue
		}
		if c.vouched == nil {
			c.vouched = http.Header{}
		}
		if c.vouched[name] = nil; len(values) > len(sent) {
			c.vouched[name] = values[len(sent):]
		}
	}
}

// hide takes the claims out of r, until undo is called.
func (c *claims) hide(r *http.Request) (undo func()) {
	header := maps.Clone(r.Header)
	maps.Copy(header, c.vouched)
	undoRequest := showOnly(r, header, c.parts&query != 0)
	hidden := map[string]any{}
	for _, made := range c.copies {
		if value, _ := Replacer(r).Get(made.key); c.spoils(r, made, caddy.ToString(value)) {
			hidden[made.key] = value
			setPlaceholder(r, made.key, nil)
		}
	}
	return func() {
		undoRequest()
		for key, value := range hidden {
			setPlaceholder(r, key, value)
		}
	}
}

// spoils reports whether a copy's value may be the caller's. It is not if what
// the caller sent has been confirmed, or if r gives that value without the claims.
func (c *claims) spoils(r *http.Request, made copied, value string) bool {
	unconfirmed := func(name string) bool { return c.sent[name] != nil && !slices.Equal(c.sent[name], r.Header[name]) }
	givesValue := func(template string) bool { return Replacer(r).ReplaceAll(template, "") == value }
	return (made.from.parts&c.parts != 0 || slices.ContainsFunc(made.from.headers, unconfirmed)) && !slices.ContainsFunc(made.templates, givesValue)
}

// explain returns a sentence on the claims among the sources, or nothing.
func (c *claims) explain(s sources) string {
	if names := slices.DeleteFunc(slices.Clone(s.headers), func(name string) bool { return c.sent[name] == nil }); len(names) > 0 {
		return fmt.Sprintf(" The header %s came with your request, but counts only if a handler in `authenticate` sets it or one of Caddy's `trusted_proxies` sends it.", strings.Join(names, ", "))
	}
	switch swayed := s.parts & c.parts; {
	case swayed&query != 0:
		return " The query came with your request, but beside `authenticate` it counts only if one of Caddy's `trusted_proxies` sends it."
	case swayed != 0:
		return " A capture such as {re.1} may have come from your request. Unless one of Caddy's `trusted_proxies` sends that, the operator must name its pattern, as in {re.NAME.1}."
	}
	return ""
}

// showOnly gives r other headers, and perhaps no query, until undo is called.
func showOnly(r *http.Request, header http.Header, withoutQuery bool) (undo func()) {
	set := func(header http.Header, query string) {
		clear(r.Header) // in place, because placeholders read this very map
		maps.Copy(r.Header, header)
		r.URL.RawQuery = query
	}
	ownHeader, ownQuery := maps.Clone(r.Header), r.URL.RawQuery
	if !withoutQuery {
		set(header, ownQuery)
		return func() { set(ownHeader, ownQuery) }
	}
	set(header, "")
	// The original request cannot be changed, so its placeholders are covered up.
	const original = "http.request.orig_uri"
	uri, _ := Replacer(r).GetString(original)
	path, _, _ := strings.Cut(uri, "?")
	covers := map[string]string{original: path, original + ".query": "", original + ".prefixed_query": ""}
	for key, value := range covers {
		Replacer(r).Set(key, value)
	}
	return func() {
		set(ownHeader, ownQuery)
		for key := range covers {
			Replacer(r).Delete(key)
		}
	}
}

func setPlaceholder(r *http.Request, key string, value any) {
	if name, isVar := strings.CutPrefix(key, varPrefix); isVar {
		caddyhttp.SetVar(r.Context(), name, value)
	} else {
		Replacer(r).Set(key, value)
	}
}

// Replacer returns the placeholders of a request that Caddy is serving.
func Replacer(r *http.Request) *caddy.Replacer {
	return r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

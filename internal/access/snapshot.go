package access

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// maxSnapshot keeps a gateway token within Caddy's limit on headers.
const maxSnapshot = 8 << 10

// Snapshot records the sign-in of a request that has passed authenticate; sent
// is its header from before that. It keeps what the rule reads and, if there is
// room, the other headers that authenticate set, which a map, a plugin or a
// later rule may read.
func (rule *Rule) Snapshot(r *http.Request, sent http.Header) (person.Snapshot, error) {
	var reads inputs
	if rule != nil {
		reads = rule.reads
	}
	least := person.Snapshot{Header: http.Header{}, Placeholders: map[string]string{}}
	for _, key := range append([]string{authPrefix + "user.id"}, reads.placeholders...) {
		least.Placeholders[key], _ = Replacer(r).GetString(key)
	}
	header := r.Header.Clone()
	header.Del("Authorization") // the person's own credentials go into no token
	header.Del("Cookie")
	for _, name := range reads.headers {
		least.Header[name] = header[name]
	}
	if !fits(least) {
		return least, problem.Forbidden("What `allow` reads of your sign-in is over %d bytes, too much for a gateway token. The operator should have `authenticate` copy less.", maxSnapshot)
	}
	more := person.Snapshot{Header: maps.Clone(least.Header), Placeholders: least.Placeholders}
	for name, values := range header {
		if !slices.Equal(values, sent[name]) {
			more.Header[name] = values
		}
	}
	if fits(more) {
		return more, nil
	}
	return least, nil
}

func fits(s person.Snapshot) bool {
	text, _ := jsonv1.Marshal(s)
	return len(text) <= maxSnapshot
}

// Covers reports whether the snapshot has all that the rule reads. It may have
// been taken under another rule.
func (rule *Rule) Covers(s *person.Snapshot) bool {
	return rule == nil || s != nil && hasAll(s.Header, rule.reads.headers) && hasAll(s.Placeholders, rule.reads.placeholders)
}

func hasAll[V any](m map[string]V, keys []string) bool {
	return !slices.ContainsFunc(keys, func(key string) bool {
		_, ok := m[key]
		return !ok
	})
}

// restore makes r look as the sign-in did. The result puts its own headers back.
func restore(r *http.Request, s *person.Snapshot) (undo func()) {
	sent := maps.Clone(r.Header)
	setHeader := func(to http.Header) {
		clear(r.Header) // in place, because placeholders read this very map
		maps.Copy(r.Header, to)
	}
	setHeader(s.Header)
	for key, value := range s.Placeholders {
		// A placeholder that this request has anyway, such as the output of a map
		// outside authenticate, keeps its present value.
		if name, isVar := strings.CutPrefix(key, varPrefix); isVar {
			caddyhttp.SetVar(r.Context(), name, value)
		} else if _, present := Replacer(r).Get(key); !present || strings.HasPrefix(key, authPrefix) {
			Replacer(r).Set(key, value)
		}
	}
	return func() { setHeader(sent) }
}

// Replacer returns the placeholders of a request that Caddy is serving.
func Replacer(r *http.Request) *caddy.Replacer {
	return r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

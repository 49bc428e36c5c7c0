package access

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// maxSnapshot bounds a person's record, and what a node keeps for each gateway token.
const maxSnapshot = 8 << 10

// Snapshot records the sign-in of a request that has passed authenticate; sent
// is its header from before that. It keeps what the rule needs and, if there is
// room, its other sources and the other headers that authenticate set, which a
// plugin or a later rule may read.
func (rule *Rule) Snapshot(r *http.Request, sent http.Header) (person.Snapshot, error) {
	if rule == nil {
		rule = NewRule("", nil, nil)
	}
	if c := claimsOf(r); c != nil {
		defer c.hide(r)()
	}
	needs := rule.sources().needs
	least := person.Snapshot{Header: http.Header{}, Placeholders: map[string]string{}, Vouched: true}
	for _, key := range append([]string{userKey}, needs.placeholders...) {
		least.Placeholders[key], _ = Replacer(r).GetString(key)
	}
	header := r.Header.Clone()
	header.Del("Authorization") // the person's own credentials go into no token
	header.Del("Cookie")
	for _, name := range needs.headers {
		least.Header[name] = header[name]
	}
	if !fits(least) {
		return least, problem.Forbidden("What `allow` reads of your sign-in is over %d bytes, too much for a gateway token. The operator should have `authenticate` copy less.", maxSnapshot)
	}
	more := person.Snapshot{Header: http.Header{}, Placeholders: maps.Clone(least.Placeholders), Vouched: true}
	for name, values := range header {
		if sent[name] == nil { // or some of it could be the caller's
			more.Header[name] = values
		}
	}
	for _, name := range rule.sources().headers {
		more.Header[name] = header[name]
	}
	for _, made := range rule.sources().copies {
		if !slices.Contains(made.from.headers, "Authorization") && !slices.Contains(made.from.headers, "Cookie") {
			more.Placeholders[made.key], _ = Replacer(r).GetString(made.key)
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

// Covers reports whether the snapshot has all that the rule needs. It may have
// been taken under another rule.
func (rule *Rule) Covers(s *person.Snapshot) bool {
	if rule == nil {
		return true
	}
	needs := rule.sources().needs
	return s != nil && hasAll(s.Header, needs.headers) && hasAll(s.Placeholders, needs.placeholders)
}

// Abridge returns the snapshot without the headers that the rule does not depend on.
func (rule *Rule) Abridge(s *person.Snapshot) *person.Snapshot {
	if rule == nil {
		return nil
	}
	short := &person.Snapshot{Header: maps.Clone(s.Header), Placeholders: s.Placeholders}
	maps.DeleteFunc(short.Header, func(name string, _ []string) bool { return !slices.Contains(rule.sources().headers, name) })
	return short
}

// MakesDoWith reports whether a snapshot that was abridged, perhaps for another
// rule, has every header that this one depends on.
func (rule *Rule) MakesDoWith(s *person.Snapshot) bool {
	return rule == nil || s != nil && !rule.reads.unknown && hasAll(s.Header, rule.sources().headers)
}

func hasAll[V any](m map[string]V, keys []string) bool {
	return !slices.ContainsFunc(keys, func(key string) bool {
		_, ok := m[key]
		return !ok
	})
}

// restore makes r look as the sign-in did. The result puts its own headers back.
func (rule *Rule) restore(r *http.Request, s *person.Snapshot) (undo func()) {
	from := rule.sources()
	undo = showOnly(r, s.Header, from.parts&query != 0 && !fromTrustedProxy(r.Context()))
	for _, made := range from.copies { // a handler before ours may have filled it from the client's headers
		setPlaceholder(r, made.key, s.Placeholders[made.key])
	}
	for key, value := range s.Placeholders {
		// A placeholder that this request has anyway, such as the output of a map
		// outside authenticate, keeps its present value.
		if _, present := Replacer(r).Get(key); !present || strings.HasPrefix(key, varPrefix) || strings.HasPrefix(key, authPrefix) {
			setPlaceholder(r, key, value)
		}
	}
	return undo
}

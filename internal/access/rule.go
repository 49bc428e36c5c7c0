// Package access decides which requests may come in: by their Host and Origin,
// and by a server's allow rule.
package access

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// Rules holds the allow rules by the name of their server.
type Rules map[string]*Rule

// Rule is a server's allow setting. A nil Rule allows everyone.
type Rule struct {
	server   string
	matchers caddyhttp.MatcherSets
	reads    inputs
}

// NewRule takes the loaded matchers, and the JSON from which they were loaded.
func NewRule(server string, matchers caddyhttp.MatcherSets, config []byte) *Rule {
	return &Rule{server, matchers, inputsOf(config)}
}

// Headers returns the names of the request headers that the rule reads.
func (rule *Rule) Headers() []string {
	if rule == nil {
		return nil
	}
	return rule.reads.headers
}

// Admit applies the rule to a request.
//
// A request with a gateway token has not been through authenticate, so any of
// its headers could be made up. The rule then sees the snapshot of the sign-in instead.
func (rule *Rule) Admit(r *http.Request, snapshot *person.Snapshot) error {
	if rule == nil {
		return nil
	}
	advice := "Ask the gateway's operator for access."
	if snapshot != nil {
		defer restore(r, snapshot)()
		advice = "Ask the gateway's operator for access, then sign in again from your client."
	}
	if ok, err := rule.matchers.AnyMatchWithError(r); !ok || err != nil {
		p := problem.Forbidden("You may not use %s. %s", rule.server, advice)
		p.Cause = err
		return p
	}
	return nil
}

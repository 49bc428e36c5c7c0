// Package access decides which requests may come in: by their Host and Origin,
// by who is calling, and by a server's allow rule.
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
	sources  func() sources // NewSignIn extends them to what variables and maps read
}

// NewRule takes the loaded matchers, and the JSON from which they were loaded.
func NewRule(server string, matchers caddyhttp.MatcherSets, config []byte) *Rule {
	reads := inputsOfRule(config)
	return &Rule{server, matchers, reads, func() sources { return recipes{}.sourcesOf(reads) }}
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
	if snapshot != nil {
		defer rule.restore(r, snapshot)()
		return rule.judge(r, "Ask the gateway's operator for access, then sign in again from your client.")
	}
	advice := "Ask the gateway's operator for access."
	// A claim lets nobody in, but it may keep them out. Otherwise "not in this group"
	// would admit everyone behind a proxy that is missing from trusted_proxies.
	if c := claimsOf(r); c != nil {
		advice += c.explain(rule.sources())
		undo := c.hide(r)
		err := rule.judge(r, advice)
		if undo(); err != nil {
			return err
		}
	}
	return rule.judge(r, advice)
}

func (rule *Rule) judge(r *http.Request, advice string) error {
	if ok, err := rule.matchers.AnyMatchWithError(r); !ok || err != nil {
		p := problem.Forbidden("You may not use %s. %s", rule.server, advice)
		p.Cause = err
		return p
	}
	return nil
}

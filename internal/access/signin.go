package access

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

const maxIdentity = 1024

// SignIn finds out who is calling, by the settings authenticate, actor and tenant.
//
// With authenticate, a header counts for identity and for the rules only if one
// of its handlers set that header, or a trusted proxy sent it.
type SignIn struct {
	handlers      caddyhttp.RouteList
	actor, tenant string

	overwritten      []string // the headers that never get past the handlers
	sometimesWritten []string // those that they set or delete only for some requests

	identity, watched func() sources // of actor and tenant; of those and all rules
}

// NewSignIn takes the provisioned handlers of authenticate, and tells the rules what they depend on.
func NewSignIn(ctx caddy.Context, handlers caddyhttp.RouteList, actor, tenant string, rules Rules) *SignIn {
	s := &SignIn{handlers: handlers, actor: actor, tenant: tenant}
	s.overwritten, s.sometimesWritten = writtenBy(handlers)
	// The routes around the gateway are still being loaded, so they are read at the first request.
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	site := sync.OnceValue(func() recipes { return readRecipes(handlers, server) })
	trace := func(in inputs) func() sources { return sync.OnceValue(func() sources { return site().sourcesOf(in) }) }
	s.identity = trace(inputsOf(actor, tenant))
	all := []func() sources{s.identity}
	for _, rule := range rules {
		if rule != nil {
			rule.sources = trace(rule.reads)
			all = append(all, rule.sources)
		}
	}
	s.watched = sync.OnceValue(func() (watched sources) {
		for _, part := range all {
			watched.merge(part())
		}
		return watched
	})
	return s
}

// Headers returns the request headers on which actor and tenant depend, and those on which they or any rule do.
//
// Until its first call the SignIn keeps all rules and Caddy's routes in memory,
// so every MCP request should make one, even if it has a gateway token.
func (s *SignIn) Headers() (identity, all []string) { return s.identity().headers, s.watched().headers }

// SometimesWritten returns the headers that the handlers set or delete only for some requests, once for each time that they do.
func (s *SignIn) SometimesWritten() []string { return s.sometimesWritten }

// Authenticate runs the operator's handlers, which see all that the caller has
// sent, and reports whether they let the request through. If not, they have
// answered it or returned an error.
func (s *SignIn) Authenticate(w http.ResponseWriter, r *http.Request) (passed bool, err error) {
	if len(s.handlers) == 0 {
		return true, nil
	}
	header, c := r.Header, s.claimsIn(r)
	err = s.handlers.Compile(caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		passed = true
		return nil
	})).ServeHTTP(w, r)
	if c != nil {
		// If a plugin has put a clone in r.Header, the new slices there prove nothing.
		if c.sift(header); c.vouched != nil || c.parts != 0 || c.copies != nil {
			caddyhttp.SetVar(r.Context(), claimsVar, c)
		}
	}
	return passed && err == nil, err
}

// claimsIn returns nil for a request that brings nothing to doubt.
func (s *SignIn) claimsIn(r *http.Request) *claims {
	watched := s.watched()
	isSent := func(name string) bool { return len(r.Header[name]) > 0 }
	swayed := watched.parts
	if swayed&unnamedCapture != 0 {
		if _, matched := Replacer(r).Get(capturePrefix + "0"); !matched { // so only the patterns in authenticate can write them
			swayed &^= unnamedCapture
		}
	}
	if swayed == 0 && !slices.ContainsFunc(watched.headers, isSent) || fromTrustedProxy(r.Context()) {
		return nil
	}
	c := &claims{sent: http.Header{}, parts: swayed, copies: watched.copies}
	for _, name := range watched.headers {
		if isSent(name) {
			r.Header[name] = slices.Grow(r.Header[name], roomToAdd)
			c.sent[name] = r.Header[name]
		}
	}
	return c
}

func fromTrustedProxy(ctx context.Context) bool {
	return caddyhttp.GetVar(ctx, caddyhttp.TrustedProxyVarKey) == true
}

// Identify resolves the actor and the tenant of a request that has passed Authenticate.
func (s *SignIn) Identify(r *http.Request) (record.Identity, error) {
	who, err := s.resolveBoth(r)
	if len(s.handlers) == 0 || err != nil {
		return who, err
	}
	// To go on without a claim could make the caller somebody else, such as a map's default.
	if c := claimsOf(r); c != nil {
		defer c.hide(r)()
		if vouched, err := s.resolveBoth(r); err != nil || vouched != who {
			return record.Identity{}, problem.Forbidden("The gateway cannot tell who you are.%s", c.explain(s.identity()))
		}
	}
	return who, nil
}

func (s *SignIn) resolveBoth(r *http.Request) (who record.Identity, err error) {
	if who.Actor, err = resolve(r, "actor", s.actor); err == nil && s.tenant != "" {
		who.Tenant, err = resolve(r, "tenant", s.tenant)
	}
	return who, err
}

// resolve refuses an unknown placeholder: left literal, it would be everybody's
// name. request_header leaves one so when the sign-in has not given the value to copy.
func resolve(r *http.Request, setting, template string) (string, error) {
	value, err := Replacer(r).ReplaceOrErr(template, true, true)
	switch {
	case err != nil || strings.TrimSpace(value) == "" || strings.Contains(value, "{http.reverse_proxy.") || strings.Contains(value, "{"+authPrefix):
		return "", problem.Forbidden("The gateway cannot tell who you are: its %s, %s, is empty for this request. Sign in, or ask the operator to check `%[1]s` and `authenticate`.", setting, template)
	case len(value) > maxIdentity || !utf8.ValidString(value):
		return "", problem.Forbidden("The %s must be UTF-8 text of at most %d bytes.", setting, maxIdentity)
	}
	return value, nil
}

// Believes judges a sign-in whose snapshot is not vouched for, so that any header
// may have been the caller's own. It counts where that could not be so today:
// behind a trusted proxy, or if authenticate overwrites each header that matters.
// ctx is that of the request which relies on it.
func (s *SignIn) Believes(ctx context.Context, rule *Rule, snapshot *person.Snapshot) bool {
	doubted := func(name string) bool { return !slices.Contains(s.overwritten, name) }
	swayedRule := func(name string) bool {
		values, recorded := snapshot.Header[name]
		return doubted(name) && (!recorded || values != nil)
	}
	identity := s.identity()
	return identity.parts&^unnamedCapture == 0 && !slices.ContainsFunc(identity.headers, doubted) &&
		(rule == nil || snapshot != nil && !slices.ContainsFunc(rule.sources().headers, swayedRule)) ||
		fromTrustedProxy(ctx)
}

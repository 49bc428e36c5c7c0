package mcpoauth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

var (
	fixedTemplate = regexp.MustCompile(`^([^{]|\{(env|file|system)\.)*$`)
	lostItsBraces = regexp.MustCompile(`(?i)^(http|header|vars|cookie|query|tls|labels)\.|^(x|remote)-|^\$`)
)

// provisionIdentity refuses the slips that would give everybody one session.
func (h *Handler) provisionIdentity(ctx caddy.Context) error {
	h.Actor = cmp.Or(h.Actor, "{http.auth.user.id}")
	for name, template := range map[string]string{"actor": h.Actor, "tenant": h.Tenant} {
		if lostItsBraces.MatchString(template) {
			return fmt.Errorf("%s is a fixed word, the same for every caller; write a placeholder in braces, such as {http.request.header.X-User}", name)
		}
	}
	if fixedTemplate.MatchString(h.Actor) {
		if len(h.Authenticate) > 0 {
			return errors.New("actor is fixed, so all who sign in would be one person; use a placeholder, and `shared` for a common account")
		}
		h.log.Warn("actor is fixed, so every caller is the same person and uses the same tokens")
	}
	config, _ := json.Marshal(h.Authenticate) // before provisioning clears it
	if err := h.Authenticate.Provision(ctx); err != nil {
		return fmt.Errorf("authenticate: %w", setting.Conceal(err, config))
	}
	h.signIn = access.NewSignIn(ctx, h.Authenticate, h.Actor, h.Tenant, h.rules)
	return h.withholdHeaders(config)
}

// withholdHeaders keeps from every server the headers that say who is calling.
// It takes the JSON of authenticate.
func (h *Handler) withholdHeaders(authenticate []byte) error {
	// A header that is only written, and only for some, may pass for the others: DropChanged tells them apart.
	written, identity := h.signIn.SometimesWritten(), access.HeadersIn(h.Actor, h.Tenant)
	private := append(upstream.HeadersNamedIn(authenticate, written), identity...)
	for _, rule := range h.rules {
		private = append(private, rule.Headers()...)
	}
	private = slices.Compact(slices.Sorted(slices.Values(private)))
	var servers, passed []string
	warn := func(message string, names []string) {
		for _, name := range names {
			if (upstream.MayRestrict(name) || slices.Contains(passed, name)) && !slices.Contains(identity, name) {
				h.log.Warn(message, zap.String("header", name), zap.Strings("servers", servers))
			}
		}
	}
	const withheld = "this header is used to tell who is calling or what they may use, so it reaches no server; a call that it should restrict runs without it"
	read := sync.OnceValues(func() (identity, all []string) { // variables and maps can be followed only once Caddy has loaded all routes
		identity, all = h.signIn.Headers()
		warn(withheld, slices.DeleteFunc(slices.Clone(all), func(name string) bool { return slices.Contains(private, name) }))
		return identity, all
	})
	for _, s := range h.catalog.Servers {
		if err := s.Headers.Withhold(private, read); err != nil {
			return fmt.Errorf("server %s: pass_headers: %w", s.Name, err)
		}
		servers, passed = append(servers, s.Name), append(passed, s.Headers.Extra...)
	}
	warn(withheld, private)
	warn("what `authenticate` sets reaches no server; this header passes only as a caller sent it, and not if a handler changes it", written)
	return nil
}

// identifyCaller finds out who is behind an MCP request. If handled, the
// handlers in authenticate have answered it, or err is theirs.
func (x *mcpCall) identifyCaller() (who record.Identity, handled bool, err error) {
	if x.h.approvals == nil {
		if passed, err := x.h.signIn.Authenticate(x.w, x.r); !passed {
			return who, true, err
		}
		who, err = x.h.signIn.Identify(x.r)
		return who, false, err
	}
	scheme, text, _ := strings.Cut(first(x.r.Header["Authorization"]), " ")
	if text = strings.TrimSpace(text); strings.HasPrefix(text, approval.TokenPrefix) && strings.EqualFold(scheme, "Bearer") {
		who, err = x.identifyByToken(text)
		return who, false, err
	}
	return x.identifyOrChallenge()
}

func (x *mcpCall) identifyByToken(text string) (who record.Identity, err error) {
	if x.token, err = x.h.approvals.Verify(x.r.Context(), text, x.conn.Target); err != nil {
		return who, err
	}
	if x.token == nil {
		x.h.approvals.Challenge(x.w, x.r, approval.InvalidToken)
		return who, problem.New(http.StatusUnauthorized, "The gateway token has expired, was revoked, or is for another server.")
	}
	return x.token.Identity, nil
}

// identifyOrChallenge tries authenticate on a caller who has no gateway token.
// A refusal from there is meant for browsers, so the gateway's challenge replaces it.
func (x *mcpCall) identifyOrChallenge() (who record.Identity, handled bool, err error) {
	muted := &mutedWriter{}
	passed, err := x.h.signIn.Authenticate(muted, x.r)
	e, _ := errors.AsType[caddyhttp.HandlerError](err)
	var why string
	switch status := max(muted.status, e.StatusCode); {
	case passed:
		maps.Copy(x.w.Header(), muted.header)
		if who, err = x.h.signIn.Identify(x.r); err == nil {
			return who, false, nil
		}
		why = " " + err.Error()
	case err != nil && e.StatusCode/100 != 4:
		return who, true, err
	case status >= 500 || status == http.StatusTooManyRequests:
		return who, false, problem.Unavailable(time.Second, "The gateway's sign-in is unavailable (status %d). Try again shortly.", status)
	}
	x.h.approvals.Challenge(x.w, x.r, "")
	for _, other := range muted.header.Values("WWW-Authenticate") {
		x.w.Header().Add("WWW-Authenticate", other)
	}
	return who, false, problem.New(http.StatusUnauthorized, "Sign in to the gateway. An MCP client that supports OAuth does so by itself.%s", why)
}

// mutedWriter keeps a handler's status and headers, and drops its body.
type mutedWriter struct {
	header http.Header
	status int
}

func (w *mutedWriter) Header() http.Header {
	if w.header == nil {
		w.header = http.Header{}
	}
	return w.header
}

func (w *mutedWriter) WriteHeader(status int)      { w.status = status }
func (w *mutedWriter) Write(p []byte) (int, error) { return len(p), nil }
func (w *mutedWriter) Flush()                      {}

// These are the placeholders for access logs. They cost nothing until they are read.
const placeholderPrefix = "http.mcp_oauth."

// placeholder returns those placeholders that every route sets.
func placeholder(key string, about telemetry.Subject) (any, bool) {
	switch key {
	case placeholderPrefix + "actor":
		return about.Actor, true
	case placeholderPrefix + "tenant":
		return about.Tenant, true
	case placeholderPrefix + "server":
		return about.Server, true
	case placeholderPrefix + "account":
		return about.Account, true
	}
	return nil, false
}

// placeholder adds those that only an MCP request has.
func (x *mcpCall) placeholder(key string) (any, bool) {
	switch key {
	case placeholderPrefix + "method":
		return oauth.Printable(x.message().Method), true
	case placeholderPrefix + "tool":
		if m := x.message(); m.Method == "tools/call" {
			return oauth.Printable(m.Name), true
		}
		return "", true
	}
	return placeholder(key, x.subject())
}

package mcpoauth

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
)

const (
	simHost      = "127.0.0.1" // never dialled, and no name to look up
	simOrigin    = "https://" + simHost
	simTokenPath = "/token"
)

// simGrant is one login at the provider. Its code is "<n>", and its tokens
// are "<n>.<serial>", where n is its place among the grants.
type simGrant struct {
	state    string
	redeemer *simNode
	serial   int // of the only refresh token that is not spent
	holder   *simNode
	revoked  bool
}

type simToken struct{ grant, serial int }

func parseSimToken(text string) (t simToken) {
	_, _ = fmt.Sscanf(strings.TrimPrefix(text, "Bearer "), "%d.%d", &t.grant, &t.serial) // a code has no serial
	return t
}

// simVisit is one request's dealings with the MCP server. It travels in the request's context.
type simVisit struct {
	node        *simNode
	oldestGrant int  // when the request began
	connected   bool // likewise
	loggedIn    int  // likewise
	rejectUpTo  simToken
	taken       simToken
}

type simVisitKey struct{}

// status is the MCP server's answer to one attempt.
func (v *simVisit) status(r *http.Request) int {
	t := parseSimToken(r.Header.Get("Authorization"))
	if t.grant != 0 && t.grant < v.oldestGrant {
		v.node.sim.note(func() { v.node.sim.broke(5, "a request at %s carried the old token %v", v.node, t) })
	}
	v.node.sim.note(func() {
		if s := v.node.sim; t.grant == 0 && (v.connected && !s.disconnecting && !s.mayReuse || v.loggedIn > 0 && s.current().token().grant == v.loggedIn) {
			s.broke(7, "a request at %s carried no token", v.node)
		}
	})
	if cmp.Or(t.grant-v.rejectUpTo.grant, t.serial-v.rejectUpTo.serial) <= 0 {
		return http.StatusUnauthorized
	}
	v.taken = t
	return http.StatusOK
}

var simDocuments = map[string]string{
	"/.well-known/oauth-protected-resource/mcp": `{"resource":"` + simOrigin + `/mcp","authorization_servers":["` + simOrigin + `"]}`,
	"/.well-known/oauth-authorization-server": strings.ReplaceAll(`{"issuer":"@","authorization_endpoint":"@/authorize",
		"token_endpoint":"@/token","code_challenge_methods_supported":["S256"]}`, "@", simOrigin),
}

// RoundTrip is the server and its provider as one node reaches them. Only token
// requests are scheduled: the others change nothing.
func (n *simNode) RoundTrip(r *http.Request) (*http.Response, error) {
	status, body := http.StatusOK, simDocuments[r.URL.Path]
	if visit, ok := r.Context().Value(simVisitKey{}).(*simVisit); ok {
		status = visit.status(r)
	} else if r.URL.Path == simTokenPath {
		err := n.await(&simCall{op: opAsk, key: simTokenPath, ctx: r.Context(), effect: func() { status, body = n.sim.issue(n, r) }}).err
		if err == nil {
			err = n.await(&simCall{op: opHear, key: "reply", ctx: r.Context()}).err
		}
		if err != nil {
			return nil, err
		}
	} else if body == "" {
		status = http.StatusUnauthorized
	}
	return &http.Response{StatusCode: status, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(body))}, nil
}

// issue rotates refresh tokens, and revokes a grant when a spent one comes back.
func (s *simulation) issue(n *simNode, r *http.Request) (status int, body string) {
	code := r.PostFormValue("code")
	sent := parseSimToken(code + r.PostFormValue("refresh_token"))
	i, serial := sent.grant, sent.serial
	g := &s.grants[i]
	switch {
	case code != "":
		s.checkExchange(g)
		g.redeemer = n
	case serial != g.serial:
		if g.revoked = true; !s.mayReuse {
			s.broke(4, "%s sent the spent refresh token %d.%d", n, i, serial)
		}
	}
	if g.revoked {
		return http.StatusBadRequest, `{"error":"invalid_grant"}`
	}
	g.serial, g.holder = g.serial+1, n
	return http.StatusOK, fmt.Sprintf(`{"access_token":"%d.%d","refresh_token":"%[1]d.%[2]d","expires_in":3600}`, i, g.serial)
}

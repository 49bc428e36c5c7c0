package upstream

import (
	"context"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// Standing is what a server makes of a token, whatever the request.
type Standing int

// The standings.
const (
	Unclear  Standing = iota // the server is failing, takes no trial, or serves them without a token too
	Taken                    // the token opens something that is closed without it
	Rejected                 // the token opens nothing
)

// trial is a request that changes nothing, and that needs no MCP session.
type trial struct{ method, version, params string }

const modernMeta = `{"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28",` +
	`"io.modelcontextprotocol/clientInfo":{"name":"mcp_oauth","version":"1"},"io.modelcontextprotocol/clientCapabilities":{}}}`

// trials has a way in for every revision and transport. The last is the GET of HTTP+SSE.
var trials = []trial{
	{"tools/list", "", `{}`},
	{"initialize", "", `{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"mcp_oauth","version":"1"}}`},
	{"tools/list", "2026-07-28", modernMeta},
	{"server/discover", "2026-07-28", modernMeta},
	{},
}

// optional reports whether a server that works may answer the trial with 401, just for not knowing it.
func (t trial) optional() bool { return t.version != "" || t.method == "" }

const trialsTimeout = 10 * time.Second

// TryToken finds out whether a server that has rejected a token for one request
// rejects it for others too. refused is that request's MCP method, if it has
// one, and passed its header.
func (s *Server) TryToken(ctx context.Context, authorize func(*http.Request), refused string, passed http.Header) Standing {
	ctx, cancel := context.WithTimeout(ctx, trialsTimeout)
	defer cancel()
	standing := s.tryAll(ctx, authorize, refused, nil)
	// The server may need the caller's own headers, such as a workspace. Those may be
	// the very thing that it rejects, so with them the token can only be cleared.
	own := maps.Clone(passed)
	maps.DeleteFunc(own, func(name string, _ []string) bool {
		return ofProtocol(name) || name == "Authorization" || name == "User-Agent"
	})
	if standing != Taken && len(own) > 0 && s.tryAll(ctx, authorize, refused, own) == Taken {
		return Taken
	}
	return standing
}

func (s *Server) tryAll(ctx context.Context, authorize func(*http.Request), refused string, own http.Header) Standing {
	anonymous := func(r *http.Request) { maps.Copy(r.Header, own) }
	withToken := func(r *http.Request) { anonymous(r); authorize(r) }
	var open, doubtful, rejectsAnother, rejectsEssential bool
	for _, t := range trials {
		switch status := s.try(ctx, t, withToken); {
		case status/100 == 2:
			if s.try(ctx, t, anonymous)/100 != 2 {
				return Taken
			}
			open = true
		case status == http.StatusUnauthorized && t.method != refused:
			rejectsAnother, rejectsEssential = true, rejectsEssential || !t.optional()
		case status != http.StatusUnauthorized && status != http.StatusNotFound && status != http.StatusMethodNotAllowed:
			doubtful = true // the server has this way in, and has said nothing of the token
		}
	}
	onlyWayIn := !doubtful && refused != "server/discover" // the server has no trial but the refused request
	if rejectsEssential || !open && (rejectsAnother || onlyWayIn) {
		return Rejected
	}
	return Unclear
}

// try returns the status of a trial, and ends any MCP session that it has opened.
func (s *Server) try(ctx context.Context, t trial, authorize func(*http.Request)) int {
	method, body, header := http.MethodGet, "", http.Header{"Accept": {"text/event-stream"}}
	if t.method != "" {
		method, body = http.MethodPost, `{"jsonrpc":"2.0","id":1,"method":"`+t.method+`","params":`+t.params+`}`
		header = http.Header{"Accept": {"application/json, text/event-stream"}, "Content-Type": {"application/json"}}
	}
	if t.version != "" {
		header.Set("Mcp-Protocol-Version", t.version)
		header.Set("Mcp-Method", t.method)
	}
	status, reply := s.exchange(ctx, method, header, body, authorize)
	if id := reply.Get("Mcp-Session-Id"); id != "" && status/100 == 2 && t.method == "initialize" {
		s.exchange(ctx, http.MethodDelete, http.Header{"Mcp-Session-Id": {id}}, "", authorize)
	}
	return status
}

// exchange reads no body. Every rejection of the token counts as 401, and no reply as 502.
func (s *Server) exchange(ctx context.Context, method string, header http.Header, body string, authorize func(*http.Request)) (int, http.Header) {
	req, err := http.NewRequestWithContext(ctx, method, s.Endpoint.String(), strings.NewReader(body))
	if err != nil {
		return http.StatusBadGateway, nil
	}
	req.Header = header
	req.Header.Set("User-Agent", oauth.UserAgent)
	authorize(req)
	resp, err := s.Transport.RoundTrip(req)
	if err != nil {
		return http.StatusBadGateway, nil
	}
	resp.Body.Close()
	if resp.StatusCode == http.StatusForbidden && oauth.ParseChallenge(resp.Header).Error == "invalid_token" {
		return http.StatusUnauthorized, nil
	}
	return resp.StatusCode, resp.Header
}

package mcpoauth

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
)

const (
	sessionHeader   = "Mcp-Session-Id"
	messageURLParam = "endpoint" // of the gateway's own URL in an endpoint event
)

// prepare checks the request against the server's rules, and fills in x.out.
func (x *mcpCall) prepare(ctx context.Context) (err error) {
	server, out := x.conn.Server, &x.out
	out.begun = time.Now()
	if out.body, err = x.h.bodies.Read(x.r, x.payer(), out.begun); err != nil {
		if x.r.ProtoMajor == 1 { // or net/http would wait for more of it before answering
			x.w.Header().Set("Connection", "close")
		}
		return err
	}
	var snapshot *person.Snapshot
	if x.token != nil {
		snapshot = x.token.Snapshot
	}
	if err = x.h.rules[server.Name].Admit(x.r, snapshot); err != nil { // after the read, so that a refusal has the request's ID
		return err
	}
	var action string
	out.body.Data, action = mcpwire.TakeAnswer(out.body.Data)
	if server.Tools != nil && (len(out.body.Data) > 0 || x.r.Method == http.MethodPost) {
		envelope, refused := server.Tools.Judge(x.r.Header, out.body.Data)
		if x.envelope = &envelope; refused != nil {
			return refused
		}
	}
	out.method, out.url, out.header = x.r.Method, server.Endpoint, x.upstreamHeader()
	if err = x.unbind(); err != nil {
		return err
	}
	if x.answered = action != ""; action == "accept" {
		x.conn.AwaitLogin(ctx)
	}
	return nil
}

var userAgent = []string{oauth.UserAgent}

// selectHeaders copies the few headers that may leave. No credential or identity is among
// them. It comes before authenticate, so that what a handler there sets can be told apart.
func (x *mcpCall) selectHeaders() { x.out.header = x.conn.Server.Headers.Select(x.r.Header) }

// upstreamHeader finishes what selectHeaders began.
func (x *mcpCall) upstreamHeader() http.Header {
	h := x.out.header
	if len(x.h.Authenticate) > 0 && x.token == nil {
		x.conn.Server.Headers.DropChanged(h, x.r.Header)
	}
	if h["Accept-Encoding"] != nil && x.inspectsReply() {
		delete(h, "Accept-Encoding")
	}
	h["User-Agent"] = userAgent
	return h
}

// unbind puts the server's own session ID and message URL in place of those that
// the gateway has bound to a caller, if this is that caller.
func (x *mcpCall) unbind() error {
	var sealedURL string
	if x.r.URL.RawQuery != "" && x.r.Method == http.MethodPost {
		sealedURL = x.r.URL.Query().Get(messageURLParam)
	}
	ids := x.out.header[sessionHeader]
	signed := ids != nil && x.conn.Server.Shared()
	if sealedURL == "" && !signed {
		return nil
	}
	key, err := x.signingKey(x.r.Context())
	if err != nil {
		return err
	}
	theirs := true
	if signed {
		id, ok := key.VerifySessionID(x.conn, ids[0])
		theirs, x.out.header[sessionHeader] = ok && len(ids) == 1, []string{id}
	}
	if sealedURL != "" && theirs {
		x.out.url, theirs = key.OpenMessageURL(x.conn, sealedURL)
	}
	if !theirs {
		p := problem.Forbidden("That MCP session is unknown or someone else's. Start a new one.")
		p.Status = http.StatusNotFound // on which a client initializes again
		return p
	}
	return nil
}

func (x *mcpCall) signingKey(ctx context.Context) (key *binding.Key, err error) {
	if x.key == nil {
		x.key, err = x.h.node.signingKey.Key(ctx, x.h.store, x.h.catalog.PublicURL)
	}
	return x.key, err
}

// keyForReply gets the signing key if the reply is likely to need it: for a
// message URL, or a new session ID. Afterwards, a failure of storage would cost
// the caller a result.
func (x *mcpCall) keyForReply() error {
	shared := x.conn.Server.Shared()
	if x.r.Method != http.MethodGet && (!shared || x.key != nil || x.message().Method != "initialize") {
		return nil
	}
	if _, err := x.signingKey(x.r.Context()); shared {
		return err
	}
	return nil // few servers send a message URL, so the stream is worth a try without the key
}

// parsed returns the request's JSON-RPC envelope, which is empty if it has none.
func (x *mcpCall) parsed() mcpwire.Body {
	if x.envelope == nil && x.out.body.Data == nil {
		return mcpwire.Body{}
	}
	if x.envelope == nil {
		envelope, _ := mcpwire.Parse(x.out.body.Data)
		x.envelope = &envelope
	}
	return *x.envelope
}

// message returns the method and name of the request's first message.
func (x *mcpCall) message() mcpwire.Message {
	if x.envelope != nil && len(x.envelope.Messages) > 0 {
		return x.envelope.Messages[0]
	}
	return mcpwire.Peek(x.out.body.Data)
}

// releaseBody lets a large body's memory go, after taking what an access log may ask for.
func (x *mcpCall) releaseBody() {
	if !x.out.body.Large() {
		return
	}
	if server, _ := x.r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); server != nil && server.Logs != nil && x.envelope == nil {
		x.envelope = &mcpwire.Body{Messages: []mcpwire.Message{x.message()}}
	}
	x.out.body.Release()
	x.out.body = relay.Body{}
}

package mcpoauth

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

var mcpMethods = []string{http.MethodGet, http.MethodPost, http.MethodDelete}

// mcpCall is one MCP request on its way through the gateway.
type mcpCall struct {
	h *Handler
	w http.ResponseWriter
	r *http.Request

	conn  session.Connection // only its target, until the caller is known
	token *approval.Token    // the gateway token that the caller came with, if any

	out      outbound
	envelope *mcpwire.Body // of the body, once something has needed it
	answered bool          // the caller has already been asked to open the connect link
	key      *binding.Key  // once something has needed it

	// For streamTerms, should the reply be a stream.
	cred   *session.Credential
	person *record.Watch
}

// serveMCP forwards a request to the server, with the caller's token.
func (h *Handler) serveMCP(w http.ResponseWriter, r *http.Request, t upstream.Target) error {
	x := &mcpCall{h: h, w: w, r: r, conn: session.Connection{Target: t}}
	access.Replacer(r).Map(x.placeholder)
	defer x.releaseBody()
	handled, err := x.admit()
	if handled {
		return err
	}
	if err == nil {
		err = x.serve(r.Context())
	}
	if err != nil {
		x.refuse(err)
	}
	return nil
}

// admit checks where the request comes from, and from whom. If handled, it was
// a preflight, or the handlers in authenticate have dealt with it.
func (x *mcpCall) admit() (handled bool, err error) {
	if err := x.h.origins.CheckHost(x.r); err != nil {
		return false, err
	}
	if answered, err := x.h.origins.CheckMCP(x.w, x.r); answered || err != nil {
		return answered, err
	}
	if err := problem.CheckMethod(x.w, x.r, mcpMethods...); err != nil {
		return false, err
	}
	x.selectHeaders()
	who, handled, err := x.identifyCaller()
	x.conn = x.h.sessions.Connection(who, x.conn.Target)
	return handled, err
}

func (x *mcpCall) serve(ctx context.Context) error {
	if err := x.prepare(ctx); err != nil {
		return err
	}
	cred, err := x.conn.Credential(ctx)
	if err == nil {
		err = x.keyForReply()
	}
	if err == nil {
		err = x.watchPerson(ctx)
	}
	if err != nil {
		return err
	}
	x.out.signedIn = x.token != nil
	resp, cred, err := forward(ctx, x.conn, cred, &x.out) //nolint:bodyclose // relayReply does
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusForbidden && x.token != nil {
		x.relayForbidden(resp)
		return nil
	}
	x.cred = cred
	return x.relayReply(resp)
}

func (x *mcpCall) subject() telemetry.Subject { return x.conn.Subject(x.conn.Caller) }

// outbound is a request to a server, complete but for its token.
type outbound struct {
	method string
	url    *url.URL
	header http.Header
	body   relay.Body
	begun  time.Time

	signedIn bool // the caller has a gateway token
}

// forward sends a request with one of the connection's credentials. If the server
// rejects that, it gets a new one and sends the request again.
//
// It returns the server's reply, which is never a challenge, and the credential
// that was accepted. It writes to no caller.
func forward(ctx context.Context, c session.Connection, cred *session.Credential, out *outbound) (*http.Response, *session.Credential, error) {
	for attempt := 1; ; attempt++ {
		resp, err := out.send(ctx, c.Server, cred)
		if err != nil {
			return nil, nil, err
		}
		challenge, challenged := out.challengeIn(ctx, resp, c.Server, cred)
		if !challenged {
			if c.Accepted(cred); resp.StatusCode < 300 {
				c.Served(ctx, cred, out.body.Data)
			}
			return resp, cred, nil
		}
		resp.Body.Close()
		out.header = out.header.Clone() // the transport may still be reading the one that was sent
		switch {
		case !cred.HasToken():
			cred, err = c.AskToConnect(ctx, cred, mcpwire.Peek(out.body.Data).Method, challenge)
		case resp.StatusCode == http.StatusForbidden && challenge.Error == "insufficient_scope":
			err = c.StepUp(ctx, challenge.Scopes)
		case out.mayReplay(attempt, cred):
			cred, err = c.Replace(ctx, cred, out.rejection(challenge))
		default:
			err = c.GiveUp(ctx, cred, out.rejection(challenge))
		}
		if err != nil {
			return nil, nil, err
		}
	}
}

func (out *outbound) rejection(challenge oauth.Challenge) session.Rejection {
	body, _ := mcpwire.Parse(out.body.Data) // what cannot be read is no call
	first := mcpwire.Peek(out.body.Data)
	return session.Rejection{Challenge: challenge, Method: first.Method, Tool: first.Name, Header: out.header.Clone(), Call: body.HasCall(), SignedIn: out.signedIn}
}

// mayReplay is the retry policy: a request gets one try with a token that is
// newer than itself. That is the second attempt, unless the first replacement
// was only an older token that another node had stored. Then it is the third.
func (out *outbound) mayReplay(attempt int, rejected *session.Credential) bool {
	return attempt == 1 || attempt == 2 && rejected.Predates(out.begun)
}

func (out *outbound) send(ctx context.Context, server *upstream.Server, cred *session.Credential) (*http.Response, error) {
	req := http.Request{Method: out.method, URL: out.url, Header: out.header, ContentLength: int64(len(out.body.Data))}
	cred.Authorize(&req)
	if req.ContentLength > 0 {
		req.GetBody = out.body.Open
		req.Body, _ = req.GetBody()
	}
	resp, err := server.Transport.RoundTrip(req.WithContext(ctx))
	switch {
	case err == nil:
		return resp, nil
	case ctx.Err() != nil:
		return nil, context.Canceled
	}
	p := problem.New(http.StatusBadGateway, "%s cannot be reached. Try again, or ask the operator to look at the gateway's log.", server.Name)
	p.Cause = errors.New(server.URL + ": " + oauth.NetworkCause(err))
	return nil, p
}

// challengeIn reports whether a reply asks for a token, a new one or a wider one.
func (out *outbound) challengeIn(ctx context.Context, resp *http.Response, server *upstream.Server, sent *session.Credential) (c oauth.Challenge, asks bool) {
	status := resp.StatusCode
	if status < 300 {
		return c, false
	}
	c = oauth.ParseChallenge(resp.Header)
	switch {
	case status == http.StatusUnauthorized:
		return c, true
	case status == http.StatusForbidden && (c.Error == "invalid_token" || c.Error == "insufficient_scope" && c.Scopes != nil):
		return c, true
	case sent.HasToken():
		return c, false
	case status == http.StatusForbidden, status < 400, status == http.StatusBadRequest && mcpwire.Peek(out.body.Data).Method == "initialize":
		// These may mean that a token is missing. Some servers answer such a caller
		// with a 403 or a redirect. A server of revision 2026-07-28 refuses initialize
		// before it looks for a token, and a client shows only that refusal. So they
		// count as a challenge if the server turns out to have a login.
		_, err := server.Discover(ctx, nil, time.Time{})
		return c, err == nil
	}
	return c, false
}

package mcpoauth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
)

// maxToolList bounds what tool rules must hold to check. Other replies have no limit.
const maxToolList = 64 << 20

// What a server returns must not run as a page on the gateway's origin.
var (
	sandbox = []string{"sandbox; default-src 'none'"}
	nosniff = []string{"nosniff"}
	noStore = []string{"no-store, no-transform"}
)

// inspectsReply reports whether the reply may need an edit, and so must come
// uncompressed. A GET stream may name an endpoint, or resume a tool list.
func (x *mcpCall) inspectsReply() bool {
	return x.r.Method == http.MethodGet || x.conn.Server.Tools != nil && x.parsed().ListsTools()
}

// relayReply passes the server's reply to the caller. It returns an error only
// while nothing has been written.
func (x *mcpCall) relayReply(resp *http.Response) error {
	defer resp.Body.Close()
	contentType := first(resp.Header["Content-Type"])
	events := len(contentType) >= len(eventStream) && strings.EqualFold(contentType[:len(eventStream)], eventStream)
	if !events && x.r.Method == http.MethodGet && resp.StatusCode == http.StatusOK && accepts(x.r, eventStream) {
		// Some clients read events here whatever the label says. The blank line ends the last.
		events = true
		resp.Body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(resp.Body, strings.NewReader("\n\n")), resp.Body}
	}
	inspect := x.inspectsReply()
	filter := inspect && x.conn.Server.Tools != nil
	if encoding := first(resp.Header["Content-Encoding"]); (filter || inspect && events) && encoding != "" && encoding != "identity" {
		return x.badReply(errors.New("the reply is compressed although that was not offered"))
	}
	x.signSessionID(resp.Header)
	x.releaseBody() // first, since the reply may have to wait for that memory

	var err error
	begun := true
	switch {
	case events:
		begun, err = x.relayEvents(resp, inspect)
	case filter:
		begun, err = x.relayToolList(resp)
	default:
		x.beginReply(resp)
		var flush func() error
		if resp.ContentLength < 0 {
			flush = http.NewResponseController(x.w).Flush
		}
		err = relay.Copy(x.w, resp.Body, resp.ContentLength, flush)
	}
	switch {
	case err == nil:
	case !begun:
		return x.badReply(err)
	case x.r.Context().Err() == nil:
		x.h.log.Warn("reply broke off", x.subject().With(zap.String("error", oauth.NetworkCause(err)))...)
		panic(http.ErrAbortHandler) // or the caller would take a part for the whole
	}
	return nil
}

const eventStream = "text/event-stream"

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

// badReply answers in place of a reply that could not be checked.
func (x *mcpCall) badReply(cause error) error {
	if _, explained := errors.AsType[*problem.Problem](cause); explained {
		return cause
	}
	if x.r.Context().Err() != nil {
		return context.Canceled
	}
	p := problem.New(http.StatusBadGateway, "The reply from %s cannot be checked, so it is withheld.", x.conn.Server.Name)
	if errors.Is(cause, relay.ErrTooLarge) || errors.Is(cause, mcpwire.ErrEventTooLarge) {
		p.Message += fmt.Sprintf(" It is over the limit of %d MiB that tool rules have.", maxToolList>>20)
	}
	p.Cause = errors.New(oauth.NetworkCause(cause))
	return p
}

// payer names the server by its URL, since several names and gateways may lead to one that stalls.
func (x *mcpCall) payer() relay.Payer {
	return relay.Payer{Caller: x.conn.Caller, Server: x.conn.Server.URL}
}

// relayToolList sends on a reply that is no stream, without the tools that are not allowed.
func (x *mcpCall) relayToolList(resp *http.Response) (begun bool, err error) {
	room := relay.NewRoom(x.r.Context(), x.payer(), maxToolList)
	defer room.Release()
	list, err := room.ReadAll(resp.Body, resp.ContentLength)
	if err == nil {
		list, err = x.conn.Server.Tools.Filter(list)
	}
	if err != nil {
		return false, err
	}
	resp.Header.Set("Content-Length", strconv.Itoa(len(list)))
	x.beginReply(resp)
	_, err = x.w.Write(list)
	return true, err
}

// beginReply sends the status and headers. After that, it is too late for a refusal.
func (x *mcpCall) beginReply(resp *http.Response) {
	x.copyReplyHeader(resp)
	x.conn.Server.Requests.Count(resp.StatusCode)
	x.w.WriteHeader(resp.StatusCode)
}

// copyReplyHeader lets through what describes the body or belongs to MCP:
// no cookie, challenge, redirect or policy for the gateway's origin.
func (x *mcpCall) copyReplyHeader(resp *http.Response) {
	h := x.w.Header()
	for name, values := range resp.Header {
		switch name {
		case "Content-Type", "Content-Length", "Content-Encoding", "Content-Language", "Cache-Control",
			"Retry-After", "Allow", "X-Accel-Buffering", "X-Request-Id", "Incremental":
			h[name] = values
		default:
			if strings.HasPrefix(name, "Mcp-") || strings.HasPrefix(name, "Ratelimit") || strings.HasPrefix(name, "X-Ratelimit-") {
				h[name] = values
			}
		}
	}
	if h["Content-Type"] == nil {
		h["Content-Type"] = nil // or net/http would guess one
	}
	h["Content-Security-Policy"], h["X-Content-Type-Options"] = sandbox, nosniff
	if x.r.Method == http.MethodGet { // one URL serves everybody, so no cache may keep it
		h["Cache-Control"] = noStore
	}
	if resp.StatusCode/100 == 3 {
		if location, err := resp.Location(); err == nil {
			x.h.log.Warn("the server redirects, which is never followed; if this is its real URL, configure that",
				zap.String("server", x.conn.Server.Name), zap.String("location", oauth.Redact(location.String())))
		}
	}
}

// signSessionID binds a session ID to the caller, where the server cannot tell callers apart.
// Some servers send one unasked. If there is no key for that, the ID is left out and the result kept.
func (x *mcpCall) signSessionID(reply http.Header) {
	if !x.conn.Server.Shared() || reply[sessionHeader] == nil {
		return
	}
	key := cmp.Or(x.key, x.h.node.signingKey.Latest())
	if key == nil {
		ctx, cancel := context.WithTimeout(x.r.Context(), 3*time.Second)
		defer cancel()
		key, _ = x.signingKey(ctx)
	}
	id := reply[sessionHeader][0]
	delete(reply, sessionHeader)
	if key != nil {
		reply[sessionHeader] = []string{key.SignSessionID(x.conn, id)}
	}
}

// sealMessageURL turns the URL of an endpoint event into one on the gateway, for this caller only.
func (x *mcpCall) sealMessageURL(reference string) ([]byte, error) {
	messageURL, err := x.conn.Server.MessageURL(reference)
	if err != nil {
		return nil, err
	}
	key, err := x.signingKey(x.r.Context()) // an endpoint event answers a GET, which has asked for it already
	if err != nil {
		return nil, err
	}
	path := strings.TrimPrefix(x.h.catalog.MCPURL(x.conn.Target), x.h.catalog.Origin)
	return []byte(path + "?" + messageURLParam + "=" + key.SealMessageURL(x.conn, messageURL)), nil
}

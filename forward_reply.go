package mcpoauth

import (
	"cmp"
	"context"
	"errors"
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
	var filtered []byte
	if filter && !events {
		var err error
		if filtered, err = x.filterTools(resp); err != nil {
			return x.badReply(err)
		}
	}
	x.signSessionID(resp.Header)
	x.releaseBody()
	x.copyReplyHeader(resp)
	x.conn.Server.Requests.Count(resp.StatusCode)

	var err error
	switch {
	case events:
		err = x.relayEvents(resp, inspect)
	case filter:
		x.w.Header().Set("Content-Length", strconv.Itoa(len(filtered)))
		x.w.WriteHeader(resp.StatusCode)
		_, err = x.w.Write(filtered)
	default:
		x.w.WriteHeader(resp.StatusCode)
		var flush func() error
		if resp.ContentLength < 0 {
			flush = http.NewResponseController(x.w).Flush
		}
		err = relay.Copy(x.w, resp.Body, resp.ContentLength, flush)
	}
	if err != nil && x.r.Context().Err() == nil {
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

func (x *mcpCall) badReply(cause error) error {
	p := problem.New(http.StatusBadGateway, "The reply from %s cannot be checked, so it is withheld.", x.conn.Server.Name)
	p.Cause = errors.New(oauth.NetworkCause(cause))
	return p
}

func (x *mcpCall) filterTools(resp *http.Response) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxToolList+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxToolList:
		return nil, errors.New("the tool list is over the limit of 64 MiB")
	}
	return x.conn.Server.Tools.Filter(data)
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

// relayEvents streams until either side stops or the connection is disconnected.
func (x *mcpCall) relayEvents(resp *http.Response, inspect bool) error {
	var to io.Writer = x.w
	if inspect {
		editor := &mcpwire.EventWriter{To: x.w, Edit: x.editEvent, Limit: 16 << 10}
		if x.conn.Server.Tools != nil {
			editor.Limit, editor.Strict = maxToolList, true
		}
		to = editor
		delete(x.w.Header(), "Content-Length")
	}
	x.w.WriteHeader(resp.StatusCode)
	stream := &relay.Stream{Body: resp.Body, Terms: x.streamTerms()}
	x.h.node.streams.Add(stream)
	defer x.h.node.streams.Remove(stream)
	flush := http.NewResponseController(x.w).Flush
	err := flush()
	if err == nil {
		err = relay.Copy(to, resp.Body, -1, flush)
	}
	if stream.WasCut() {
		return nil
	}
	return err
}

func (x *mcpCall) editEvent(name string, data []byte) ([]byte, error) {
	switch {
	case name == "endpoint":
		return x.sealMessageURL(string(data))
	case x.conn.Server.Tools != nil:
		return x.conn.Server.Tools.Filter(data)
	}
	return data, nil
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

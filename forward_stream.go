package mcpoauth

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
)

// relayEvents streams until either side stops or the connection is disconnected.
func (x *mcpCall) relayEvents(resp *http.Response, inspect bool) (begun bool, err error) {
	stream := &relay.Stream{Body: resp.Body, Terms: x.streamTerms()}
	x.h.node.streams.Add(stream)
	defer x.h.node.streams.Remove(stream)
	if inspect {
		return x.editEvents(resp, stream)
	}
	x.beginReply(resp)
	return true, stream.Copy(x.w, http.NewResponseController(x.w).Flush)
}

// editEvents is relayEvents for a stream that may need an edit.
func (x *mcpCall) editEvents(resp *http.Response, stream *relay.Stream) (begun bool, err error) {
	delete(resp.Header, "Content-Length")
	reply := &eventReply{x: x, resp: resp}
	editor := &mcpwire.EventWriter{To: reply, Edit: x.editEvent, Limit: 16 << 10}
	if x.conn.Server.Tools != nil {
		room := relay.NewRoom(x.r.Context(), x.payer(), maxToolList)
		defer room.Release()
		editor.Limit, editor.Strict, editor.Room = maxToolList, true, room
	}
	listsTools := x.r.Method != http.MethodGet
	if !listsTools { // a list begins with its first event, so that it can still be refused with a status
		reply.begin()
	}
	if err = stream.Copy(editor, reply.flush); err == nil {
		reply.begin()
	} else if listsTools && reply.begun {
		reply.refuse(x.badReply(err))
	}
	return reply.begun, err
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

// eventReply is the caller's end of a stream. It begins with the first write at the latest.
type eventReply struct {
	x     *mcpCall
	resp  *http.Response
	begun bool
}

func (e *eventReply) begin() {
	if !e.begun {
		e.begun = true
		e.x.beginReply(e.resp)
	}
}

func (e *eventReply) Write(p []byte) (int, error) {
	e.begin()
	return e.x.w.Write(p)
}

func (e *eventReply) flush() error {
	if !e.begun {
		return nil
	}
	return http.NewResponseController(e.x.w).Flush()
}

// refuse answers the request in an event, or its client would go on waiting for the list.
func (e *eventReply) refuse(err error) {
	answer, _ := json.Marshal(e.x.parsed().Refuse(&mcpwire.Error{Code: mcpwire.CodeUnavailable, Message: problem.Explain(err).Message}))
	fmt.Fprintf(e, "event: message\ndata: %s\n\n", answer)
	_ = e.flush() // the stream is about to be cut anyway
}

// streamTerms ends a stream with whatever let its request in: the session, the
// client's approval, or the person.
type streamTerms struct {
	store   *store
	session record.Watch

	approvals *approval.Service
	token     *approval.Token // nil for a caller without a gateway token

	// person is the caller's own record, which `remove` ends. It is needed only
	// where neither the session nor an approval is the caller's.
	person *record.Watch

	listening bool // the stream would never end by itself
}

// watchPerson comes just before the request is sent. The reply may be long in coming,
// and a removal in that time must count.
func (x *mcpCall) watchPerson(ctx context.Context) error {
	if x.token != nil || !x.conn.Server.Shared() {
		return nil
	}
	id, takeStamp := x.conn.PersonID(), x.h.store.RoughStamp
	if x.listens() { // it is sure to be watched, so it would need the exact one anyway
		takeStamp = x.h.store.Stamp
	}
	stamp, err := takeStamp(ctx, id.Holder)
	x.person = record.WatchSince(id, stamp)
	return err
}

func (x *mcpCall) listens() bool {
	return x.r.Method == http.MethodGet || first(x.r.Header["Mcp-Method"]) == "subscriptions/listen"
}

func (x *mcpCall) streamTerms() *streamTerms {
	return &streamTerms{
		store: x.h.store, session: x.conn.Watch(x.cred), approvals: x.h.approvals, token: x.token, person: x.person,
		listening: x.listens(),
	}
}

// Abandoned ends a stream that would hold up the exit for ever, or that no
// disconnect could reach any more.
func (t *streamTerms) Abandoned() bool {
	return t.listening && (caddy.Exiting() || t.store.orphaned())
}

func (t *streamTerms) Revoked(ctx context.Context, now time.Time) (revoked bool, err error) {
	switch {
	case t.store.orphaned(): // its storage may be closed
		return false, nil
	case t.token != nil:
		revoked, err = t.approvals.Revoked(ctx, t.token, now)
	case t.person != nil:
		revoked, err = t.person.Ended(ctx, t.store, now)
	}
	if revoked || err != nil {
		return revoked, err
	}
	return t.session.Ended(ctx, t.store, now)
}

package mcpoauth

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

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

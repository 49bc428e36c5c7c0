package session

import (
	"context"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Connection is a caller's way to the session that they use at a target.
type Connection struct {
	upstream.Target
	Caller record.Identity // on a shared server, not the session's holder
	ID     record.ID       // of the session

	manager *Manager
}

// Connection touches no storage.
func (m *Manager) Connection(caller record.Identity, t upstream.Target) Connection {
	return Connection{t, caller, record.ID{Holder: t.Server.Holder(caller).HolderID(), Name: t.SessionName()}, m}
}

// Read returns the session as it is stored, which is empty if there is none.
func (c Connection) Read(ctx context.Context) (Session, error) {
	return Part.Read(ctx, c.manager.Store, c.ID)
}

// Reread is Read for a session that is known to have been stored.
func (c Connection) Reread(ctx context.Context) (Session, error) {
	ses, _, err := Part.ReadStamped(ctx, c.manager.Store, c.ID, record.Recheck)
	return ses, err
}

// Peek is Read for a hint, as record.Store describes it.
func (c Connection) Peek(ctx context.Context) (ses Session, err error) {
	r, err := c.manager.Store.Peek(ctx, c.ID)
	if err != nil {
		return ses, err
	}
	return Part.In(r)
}

// CanMend reports whether the session wants a login that this caller may make.
func (c Connection) CanMend(ses *Session) bool {
	return ses.WantsLogin(c.Server) && c.Server.MayManage(c.Caller) == nil
}

func (c Connection) change(ctx context.Context, edit func(*Session) error) (Session, error) {
	return Part.Change(ctx, c.manager.Store, c.ID, c.labelled(edit))
}

func (c Connection) own(ctx context.Context, edit func(*Session) error) (record.Owned[Session], Session, error) {
	return Part.Own(ctx, c.manager.Store, c.ID, c.labelled(edit))
}

// label has the session say whose it is, for the operator's listings.
func (c Connection) label(ses *Session) {
	ses.Identity, ses.Server, ses.Account, ses.URL = c.Server.Holder(c.Caller), c.Server.Name, c.Account, c.Server.URL
}

func (c Connection) labelled(edit func(*Session) error) func(*Session) error {
	return func(ses *Session) error {
		err := edit(ses)
		c.label(ses)
		return err
	}
}

func (c Connection) subject() telemetry.Subject { return c.Subject(c.Caller) }

package session

import (
	"context"
	"fmt"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// A node may cache that someone has no token, provided that their next login
// rings the bell. Every login but a session's first does. A first login rings
// only if a node has marked the session as Awaited, which spares the others a
// ring and a second's wait.

// absence is what a node knows of a session that has no token.
type absence struct {
	cacheable      bool
	wantsMark      bool // it could be cached if it were marked
	wantsChallenge bool // it has none yet
}

func (c Connection) absenceIn(ses *Session, generation uint64) (a absence) {
	if !c.Server.GrantType.NeedsLogin() || c.Account != "" && ses.Server == "" { // a mistyped name must leave nothing behind
		return a
	}
	// A first login has rung when it began, so nothing is cached until it is surely over.
	pending := ses.Pending != nil && time.Since(ses.Pending.Expires) < time.Minute
	a.cacheable = ses.hadLogin(generation) || ses.Awaited && !pending
	a.wantsMark, a.wantsChallenge = !a.cacheable && !pending, ses.Challenge == nil
	return a
}

// hadLogin reports whether nodes may have cached the token of an earlier login.
// That holds after a disconnect too, which may have failed before it told them.
func (ses *Session) hadLogin(generation uint64) bool { return ses.LoginID != "" || generation > 0 }

// reliable returns a copy without a mark that the login may never see. The copy
// is not for saving, since other nodes may already rely on the mark.
func (ses *Session) reliable(in *record.Record) *Session {
	known := *ses
	known.Awaited = ses.Awaited && !in.Inherited
	return &known
}

// Accepted notes that the server has not challenged a request with cred, which may have no token.
func (c Connection) Accepted(cred *Credential) {
	if cred.absence.wantsMark && !c.manager.Tasks.Exiting() {
		go c.noteAbsence(context.Background(), cred, nil)
	}
}

// AskToConnect returns the error for a call of the MCP method that was challenged
// because cred had no token. If it finds that there is one after all, it returns that instead.
func (c Connection) AskToConnect(ctx context.Context, cred *Credential, method string, challenge oauth.Challenge) (*Credential, error) {
	// A server that challenges the handshake will challenge the login's probe too.
	// One that challenges only some calls may not, so its challenge is kept.
	keep := &challenge
	if method == "" || method == "initialize" || method == "server/discover" || !cred.absence.wantsChallenge {
		keep = nil
	}
	cred.refused.Store(true)
	if (keep != nil || cred.absence.wantsMark) && c.noteAbsence(ctx, cred, keep) {
		c.manager.Memory.forget(c.ID)
		if next, err := c.Credential(ctx); err != nil || next.HasToken() {
			return next, err
		}
	}
	return nil, c.notConnected("")
}

// noteAbsence marks the session and keeps the challenge, which may be nil. If
// that fails, the next request tries again. It reports whether it has met a login.
func (c Connection) noteAbsence(ctx context.Context, cred *Credential, challenge *oauth.Challenge) (loggedIn bool) {
	ses := new(Session) // as the edit has left it
	edit := func(stored *Session, in *record.Record) error {
		ses = stored.reliable(in)
		a := c.absenceIn(ses, cred.generation)
		keep := a.wantsChallenge && challenge != nil
		if !keep && !a.wantsMark || ses.LoginID != "" {
			return record.ErrNoChange
		}
		ses = stored
		if ses.Awaited = ses.Awaited || a.wantsMark; keep {
			ses.Challenge = challenge
			c.label(ses) // a mark alone is not worth a line in the operator's listings
		}
		return nil
	}
	loggedIn, _ = c.manager.Memory.absenceEdits.Run(ctx, fmt.Sprint(c.ID, challenge != nil), func() (bool, error) {
		c.manager.Tasks.Begin() // or an exit would leave the lease in the way of the login
		defer c.manager.Tasks.End()
		err := record.Change(context.Background(), c.manager.Store, c.ID, func(r *record.Record) error {
			return Part.Edit(func(stored *Session) error { return edit(stored, r) })(r)
		})
		if err == nil && ses.LoginID == "" {
			c.rememberSaved(ses, cred.generation, cred.stamp).refused.Store(cred.refused.Load())
		}
		return ses.LoginID != "", err
	})
	return loggedIn
}

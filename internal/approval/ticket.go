package approval

import (
	"context"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// presented is a genuine code or refresh token, with its approval.
type presented struct {
	authserver.Ticket
	holder   record.HolderID
	who      record.Identity
	approval *person.Approval
	stamp    record.Stamp // from before the approval was read
	serial   uint64       // of the newest ticket that was issued
}

// lookUp finds the approval behind a code or refresh token, for its own client only.
func (s *Service) lookUp(ctx context.Context, text string, client authserver.Credentials) (p presented, err error) {
	var ok bool
	p.Ticket, _ = authserver.ParseTicket(text)
	if p.holder, ok = record.ParseHash(p.Holder); !ok {
		return p, authserver.ErrUnknownTicket
	}
	var stored person.Person
	err = task.Together(
		func() (err error) { stored, p.stamp, err = s.readPerson(ctx, p.holder, record.Claimed); return err },
		func() (err error) { p.serial, err = s.Store.Count(ctx, s.personID(p.holder), p.BookID); return err },
	)
	if err != nil {
		return p, err
	}
	if p.who, p.approval = stored.Identity, stored.Approval(p.BookID); p.approval == nil || !p.approval.Issued(p.Ticket) {
		return p, authserver.ErrUnknownTicket
	}
	p.serial = max(p.serial, p.approval.Serial)
	audiences := []string{s.Catalog.PublicURL, s.Catalog.RouteURL("token"), s.Catalog.RouteURL("revoke")}
	return p, s.Clients.Authenticate(context.Background(), client, &p.approval.TicketBook, audiences...)
}

// approvedConnection returns what the ticket is for, if that is still configured and is the resource asked for.
func (s *Service) approvedConnection(p presented, resource string) (c session.Connection, err error) {
	t, ok := s.Catalog.Find(p.approval.Target)
	if ok {
		c = s.Sessions.Connection(p.who, t)
	}
	if !ok || c.ID.String() != p.approval.Session {
		return c, authserver.Errorf(authserver.InvalidGrant, "the server is no longer configured as it was at the approval")
	}
	if !s.namesNoServer(resource) {
		if asked, err := s.resourceTarget(resource); err != nil || asked != t {
			return c, authserver.Errorf(authserver.InvalidTarget, "the grant is for %s", s.Catalog.MCPURL(t))
		}
	}
	return c, nil
}

// checkStillUseful fails a refresh when only a new authorization can mend the connection.
func (s *Service) checkStillUseful(ctx context.Context, a *person.Approval, c session.Connection) error {
	stale := !s.signInSuffices(c.Caller, &a.Snapshot, c.Target)
	if !stale && (a.WasConnected || a.StaleLogin != nil) {
		needsLogin := func(ses *session.Session) bool {
			return c.CanMend(ses) && (ses.Status(c.Server) != session.Connected || challengedUnder(a, ses))
		}
		ses, err := c.Peek(ctx)
		if err == nil && needsLogin(&ses) { // a hint is not enough to sign the client out
			ses, err = c.Reread(ctx)
		}
		if err != nil {
			return err
		}
		stale = needsLogin(&ses)
	}
	if stale {
		return authserver.Errorf(authserver.InvalidGrant, "%s needs a new sign-in; authorize again", c.Name())
	}
	return nil
}

// refresh spends a refresh token, and returns the next. It takes no lease: the
// serial is a count beside the record, and all who race for it write the same.
func (s *Service) refresh(ctx context.Context, p presented, c session.Connection) (next string, err error) {
	book := p.approval.TicketBook
	book.Serial = p.serial
	if err := book.Refresh(p.Ticket); err != nil {
		return "", err
	}
	err = task.Together(
		func() error { return s.checkStillUseful(ctx, p.approval, c) },
		func() error {
			if book.Serial == p.serial { // writing it again could only undo a later refresh
				return nil
			}
			return s.Store.SetCount(ctx, s.personID(p.holder), p.BookID, book.Serial)
		},
	)
	if err == nil && !sameDay(book.Rotated, p.approval.Rotated) {
		s.noteUse(p, book)
	}
	return book.Ticket(p.Holder), err
}

func sameDay(a, b time.Time) bool {
	return a.Truncate(24 * time.Hour).Equal(b.Truncate(24 * time.Hour))
}

// noteUse copies the day's first refresh into the record, where the pages and the
// idle limit look. Nobody waits for that, and if it fails the next refresh tries again.
func (s *Service) noteUse(p presented, book authserver.TicketBook) {
	s.Sessions.Tasks.Begin()
	go func() {
		defer s.Sessions.Tasks.End()
		_, _ = person.Part.Change(context.Background(), s.Store, s.personID(p.holder), func(stored *person.Person) error {
			a := stored.Approval(p.BookID)
			if a == nil || sameDay(a.Rotated, book.Rotated) {
				return record.ErrNoChange
			}
			a.Serial, a.Rotated = max(a.Serial, book.Serial), book.Rotated
			return nil
		})
	}()
}

// redeemCode spends an authorization code, and returns the first refresh token.
//
// It saves twice. A save that fails may still land, and the client, told to
// retry, would then look like a thief with a spent code. So the first save
// notes that the client may not have its tokens, and the second clears that.
func (s *Service) redeemCode(ctx context.Context, p presented, verifier, redirectURI string) (next string, err error) {
	owned, stored, err := person.Part.Own(ctx, s.Store, s.personID(p.holder), func(stored *person.Person) error {
		a := stored.Approval(p.BookID)
		if a == nil {
			return authserver.ErrUnknownTicket
		}
		a.Serial = max(a.Serial, p.serial)
		if err := a.Redeem(p.Ticket, verifier, redirectURI); err != nil {
			return err
		}
		next, a.Unsent = a.Ticket(p.Holder), true
		return nil
	})
	if err == nil {
		err = owned.Save(stored)
	}
	if err != nil {
		return "", err
	}
	stored.Approval(p.BookID).Unsent = false
	_ = owned.Release(stored) // the reply goes out either way
	return next, nil
}

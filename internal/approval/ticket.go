package approval

import (
	"context"
	"errors"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// presented is a genuine code or refresh token, with its approval.
type presented struct {
	authserver.Ticket
	holder   record.HolderID
	who      record.Identity
	approval *person.Approval
	stamp    record.Stamp // from before the approval was read
}

// lookUp finds the approval behind a code or refresh token, for its own client only.
func (s *Service) lookUp(ctx context.Context, text string, client authserver.Credentials) (p presented, err error) {
	var ok bool
	p.Ticket, _ = authserver.ParseTicket(text)
	if p.holder, ok = record.ParseHash(p.Holder); !ok {
		return p, authserver.ErrUnknownTicket
	}
	if p.stamp, err = s.Store.Stamp(ctx, p.holder); err != nil {
		return p, err
	}
	stored, err := s.readPerson(ctx, p.holder)
	if err != nil {
		return p, err
	}
	if p.who, p.approval = stored.Identity, stored.Approval(p.BookID); p.approval == nil || !p.approval.Issued(p.Ticket) {
		return p, authserver.ErrUnknownTicket
	}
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
		ses, err := c.Read(ctx)
		if err != nil {
			return err
		}
		stale = c.CanMend(&ses) && (ses.Status(c.Server) != session.Connected || challengedUnder(a, &ses))
	}
	if stale {
		return authserver.Errorf(authserver.InvalidGrant, "%s needs a new sign-in; authorize again", c.Name())
	}
	return nil
}

// spend uses up a ticket, and returns the next refresh token.
//
// It saves twice. A save that fails may still land, and the client, told to
// retry, would then look like a thief with a spent ticket. So the first save
// notes that the client may not have the new ticket, and the second clears that.
func (s *Service) spend(ctx context.Context, p presented, rotate func(*authserver.TicketBook) error) (next string, err error) {
	owned, stored, err := person.Part.Own(ctx, s.Store, s.personID(p.holder), func(stored *person.Person) error {
		a := stored.Approval(p.BookID)
		if a == nil {
			return authserver.ErrUnknownTicket
		}
		before := a.Rotated
		if err := rotate(&a.TicketBook); err != nil {
			return err
		}
		if next = a.Ticket(p.Holder); a.Rotated.Equal(before) { // a prompt retry gets the same ticket again
			return record.ErrNoChange
		}
		a.Unsent = true
		return nil
	})
	if errors.Is(err, record.ErrNoChange) {
		return next, nil
	}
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

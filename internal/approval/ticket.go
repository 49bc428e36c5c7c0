package approval

import (
	"context"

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

// bookLabel is for the tag in an approval's ID. With that, a node can tell a genuine
// ticket from a made-up one without storage, and serve it ahead of a flood of those.
func bookLabel(holder record.HolderID) string { return "ticket book " + holder.String() }

// lookUp finds the approval behind a code or refresh token, for its own client only.
func (s *Service) lookUp(ctx context.Context, text string, client authserver.Credentials) (p presented, err error) {
	var ok bool
	p.Ticket, _ = authserver.ParseTicket(text)
	if p.holder, ok = record.ParseHash(p.Holder); !ok {
		return p, authserver.ErrUnknownTicket
	}
	why := record.Claimed
	if s.Store.Keys().Tagged(bookLabel(p.holder), p.BookID) {
		why = record.Presented
	}
	var stored person.Person
	err = task.Together(
		func() (err error) { stored, p.stamp, err = s.readPerson(ctx, p.holder, why); return err },
		func() (err error) {
			p.serial, err = s.Store.Count(ctx, s.personID(p.holder), p.BookID, why)
			return err
		},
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

package approval

import (
	"context"
	"net/url"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Consent is a client's request for one connection, until the person has answered.
// It travels sealed in the consent form, so that showing the form stores nothing.
type Consent struct {
	authserver.Request
	Target  string    `json:"connection"`
	Expires time.Time `json:"expires"`
}

// Ask reads an authorization request. After an *authserver.Error, the
// consent's TakesErrors says whether the client may be told.
func (s *Service) Ask(rawQuery string) (asked Consent, t upstream.Target, err error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return asked, t, authserver.Errorf(authserver.InvalidRequest, "the query is malformed")
	}
	if asked.Request, err = s.Clients.ReadRequest(context.Background(), query); err == nil {
		t, err = s.resourceTarget(query.Get("resource"))
	}
	asked.Target, asked.Expires = t.Name(), time.Now().Add(session.LoginLifetime)
	return asked, t, err
}

// SealConsent returns the value for a form that only this person can answer.
func (s *Service) SealConsent(who record.Identity, asked Consent) string {
	return s.Store.Keys().SealText(s.consentLabel(who), asked)
}

// OpenConsent is the counterpart of SealConsent.
func (s *Service) OpenConsent(who record.Identity, sealed string) (asked Consent, t upstream.Target, err error) {
	_, err = s.Store.Keys().OpenText(s.consentLabel(who), sealed, &asked)
	t, known := s.Catalog.Find(asked.Target)
	if err != nil || !known || time.Now().After(asked.Expires) {
		return asked, t, problem.Forbidden("This consent form has expired or was made for someone else. Start again from your MCP client.")
	}
	return asked, t, nil
}

func (s *Service) consentLabel(who record.Identity) string {
	return "consent " + who.HolderID().String() + s.Catalog.PublicURL
}

// Approve stores the caller's approval, and returns the URL that takes the
// client its code. connected says whether the session has a grant.
func (s *Service) Approve(ctx context.Context, c session.Connection, asked Consent, snapshot person.Snapshot, connected bool) (location string, err error) {
	a := person.Approval{
		TicketBook: authserver.NewTicketBook(asked.Request), Target: c.Name(), Session: c.ID.String(), Snapshot: snapshot,
		WasConnected: connected && c.Server.MayManage(c.Caller) == nil,
	}
	a.ID = s.Store.Keys().Tag(bookLabel(c.Caller.HolderID()), a.ID)
	used, err := s.usedLately(ctx, c.PersonID())
	if err != nil {
		return "", err
	}
	_, err = person.Part.Change(ctx, s.Store, c.PersonID(), func(p *person.Person) error {
		for _, book := range used {
			p.NoteUse(book)
		}
		p.Identity, a.Repairs = c.Caller, repairsBefore(&a, p.Approvals)
		p.Approve(a)
		return nil
	})
	if err != nil {
		return "", err
	}
	s.Log.Audit("approval", c.Subject(c.Caller), zap.String("client", a.Client.Name), zap.String("destination", a.Client.Destination))
	return asked.Answer(s.Catalog.PublicURL, url.Values{"code": {a.Ticket(c.Caller.HolderID().String())}}), nil
}

// Forget ends a person's approvals of one client, given by its handle.
func (s *Service) Forget(ctx context.Context, who record.Identity, handle string) error {
	return s.endApprovals(ctx, who.HolderID(), "the person", func(a *person.Approval) bool { return a.Handle() == handle })
}

func (s *Service) endApproval(ctx context.Context, p presented, by string) error {
	return s.endApprovals(ctx, p.holder, by, func(a *person.Approval) bool { return a.ID == p.BookID })
}

// endApprovals returns once no node takes their tokens any more.
func (s *Service) endApprovals(ctx context.Context, holder record.HolderID, by string, which func(*person.Approval) bool) error {
	var ended []person.Approval
	p, err := person.Part.Change(ctx, s.Store, s.personID(holder), func(p *person.Person) error {
		if ended = p.Drop(which); ended == nil {
			return record.ErrNoChange
		}
		return nil
	})
	if neverApproved := p.Actor == ""; err != nil || neverApproved {
		return err
	}
	for _, a := range ended {
		t, _ := s.Catalog.Find(a.Target)
		s.Log.Audit("revocation", t.Subject(p.Identity), zap.String("client", a.Client.Name), zap.String("by", by))
	}
	return task.Together(
		func() error { return record.Invalidate(ctx, s.Store, holder) }, // even if nothing ended: an earlier try may have failed here
		func() error { DropCounts(ctx, s.Store, s.personID(holder), ended); return nil },
	)
}

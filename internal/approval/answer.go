package approval

import (
	"context"
	"net/url"
	"slices"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// This file moves a request through the stages of person.Stage. Each move is
// one edit of the person's record, so tabs and nodes cannot disagree.

// Progress is how far a request has come. As an error, it says that the request
// is past the step that was tried.
type Progress struct {
	Stage    person.Stage
	SameForm bool // it was answered with this very form, as by a double click

	code string // while the stage is Issued
}

func (Progress) Error() string { return "the request has already been answered" }

func progressOf(p *person.Person, asked Consent) (answer person.Answer, at Progress) {
	a, stage := p.Answer(asked.ID())
	if a == nil {
		return person.Answer{Request: asked.ID(), Form: asked.form()}, at
	}
	at = Progress{Stage: stage, SameForm: a.Form == asked.form()}
	if stage == person.Issued {
		at.code = p.Approval(a.Approval).Ticket(p.HolderID().String())
	}
	return *a, at
}

// Progress returns how far the person's request has come.
func (s *Service) Progress(ctx context.Context, who record.Identity, asked Consent) (Progress, error) {
	p, err := person.Part.Read(ctx, s.Store, s.personID(who.HolderID()))
	_, at := progressOf(&p, asked)
	return at, err
}

// CodeURL takes the client the code of a request whose stage is Issued.
func (s *Service) CodeURL(asked Consent, at Progress) string {
	return asked.Answer(s.Catalog.PublicURL, url.Values{"code": {at.code}})
}

// advance edits the answer to a request that is approved and has no code yet.
func (s *Service) advance(ctx context.Context, who record.Identity, asked Consent, edit func(*person.Person, *person.Answer)) (Progress, error) {
	p, err := person.Part.Change(ctx, s.Store, s.personID(who.HolderID()), func(p *person.Person) error {
		answer, at := progressOf(p, asked)
		if approved := at.Stage == person.Waiting || at.Stage == person.Open && asked.Pressed; !approved {
			return at
		}
		p.Identity = who
		edit(p, &answer)
		p.Record(answer)
		return nil
	})
	_, at := progressOf(&p, asked)
	return at, err
}

// Wait notes that an approved request waits for a login in the browser.
func (s *Service) Wait(ctx context.Context, who record.Identity, asked Consent, browser string) error {
	_, err := s.advance(ctx, who, asked, func(_ *person.Person, answer *person.Answer) {
		answer.Wait = &person.Wait{Request: asked.Request, Target: asked.Target, Browser: browser}
	})
	return err
}

// Issue stores the approval that follows from an approved request, and returns
// the URL that takes the client its code. connected says whether the session has a grant.
func (s *Service) Issue(ctx context.Context, c session.Connection, asked Consent, snapshot person.Snapshot, connected bool) (location string, err error) {
	a := person.Approval{
		TicketBook: authserver.NewTicketBook(asked.Request), Target: c.Name(), Session: c.ID.String(), Snapshot: snapshot,
		Request: asked.ID(), WasConnected: connected && c.Server.MayManage(c.Caller) == nil,
	}
	a.ID = s.Store.Keys().Tag(bookLabel(c.Caller.HolderID()), a.ID)
	used, err := s.usedLately(ctx, c.PersonID())
	if err != nil {
		return "", err
	}
	at, err := s.advance(ctx, c.Caller, asked, func(p *person.Person, answer *person.Answer) {
		for _, book := range used {
			p.NoteUse(book)
		}
		answer.Approval, a.Repairs = a.ID, repairsBefore(&a, p.Approvals)
		p.Approve(a)
	})
	if err != nil {
		return "", err
	}
	s.Log.Audit("approval", c.Subject(c.Caller), zap.String("client", a.Client.Name), zap.String("destination", a.Client.Destination))
	return s.CodeURL(asked, at), nil
}

// Deny is the last word on a request, and ends what an earlier Approve has
// begun. It returns how far the request had come.
func (s *Service) Deny(ctx context.Context, who record.Identity, asked Consent, reason string) (before Progress, err error) {
	var answer person.Answer
	var ended []person.Approval
	_, err = person.Part.Change(ctx, s.Store, s.personID(who.HolderID()), func(p *person.Person) error {
		if answer, before = progressOf(p, asked); answer.Denied {
			return record.ErrNoChange
		}
		p.Identity, answer.Denied, answer.Form, answer.Wait = who, true, asked.form(), nil
		ended = p.Drop(func(a *person.Approval) bool { return a.ID == answer.Approval })
		p.Record(answer)
		return nil
	})
	if err != nil {
		return before, err
	}
	if before.Stage != person.Denied {
		t, _ := s.Catalog.Find(asked.Target)
		s.Log.Audit("refusal", t.Subject(who), zap.String("reason", reason), zap.String("client", asked.Client.Name))
	}
	if answer.Approval == "" {
		return before, nil
	}
	return before, s.announceEnd(ctx, who, "the person", ended)
}

// Waiter is a request that has waited for a login, and whose client has not yet redeemed a code.
type Waiter struct {
	Consent
	Stage   person.Stage // Waiting or Issued
	Browser string
}

// WaitersIn returns a person's waiters, the newest first.
func WaitersIn(p *person.Person) (waiters []Waiter) {
	for _, a := range slices.Backward(p.Answers) {
		if a.Wait == nil {
			continue
		}
		if stage := p.Stage(&a); stage == person.Waiting || stage == person.Issued {
			waiters = append(waiters, Waiter{Consent{Request: a.Wait.Request, Target: a.Wait.Target}, stage, a.Wait.Browser})
		}
	}
	return waiters
}

// Waiters returns none if storage fails. They then stay on the connections page.
func (s *Service) Waiters(ctx context.Context, who record.Identity) []Waiter {
	p, _ := person.Part.Read(ctx, s.Store, s.personID(who.HolderID()))
	return WaitersIn(&p)
}

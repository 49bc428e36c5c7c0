package approval

import (
	"context"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// Forget ends a person's approvals of one client, given by its handle, and those that still wait for a login.
func (s *Service) Forget(ctx context.Context, who record.Identity, handle string) error {
	return s.endApprovals(ctx, who.HolderID(), "the person", func(p *person.Person) ([]person.Approval, bool) {
		return p.Drop(func(a *person.Approval) bool { return a.Handle() == handle }), p.EndWaits(handle)
	})
}

func (s *Service) endApproval(ctx context.Context, ticket presented, by string) error {
	return s.endApprovals(ctx, ticket.holder, by, func(p *person.Person) ([]person.Approval, bool) {
		return p.Drop(func(a *person.Approval) bool { return a.ID == ticket.BookID }), false
	})
}

// endApprovals applies an edit that returns the approvals it has dropped, and whether it has changed anything else.
func (s *Service) endApprovals(ctx context.Context, holder record.HolderID, by string, edit func(*person.Person) ([]person.Approval, bool)) error {
	var ended []person.Approval
	p, err := person.Part.Change(ctx, s.Store, s.personID(holder), func(p *person.Person) error {
		var changed bool
		if ended, changed = edit(p); ended == nil && !changed {
			return record.ErrNoChange
		}
		return nil
	})
	if neverApproved := p.Actor == ""; err != nil || neverApproved {
		return err
	}
	return s.announceEnd(ctx, p.Identity, by, ended)
}

// announceEnd returns once no node takes the tokens of the ended approvals any more.
// It tells the nodes even if there are none, since an earlier try may have failed here.
func (s *Service) announceEnd(ctx context.Context, who record.Identity, by string, ended []person.Approval) error {
	for _, a := range ended {
		t, _ := s.Catalog.Find(a.Target)
		s.Log.Audit("revocation", t.Subject(who), zap.String("client", a.Client.Name), zap.String("by", by))
	}
	return task.Together(
		func() error { return record.Invalidate(ctx, s.Store, who.HolderID()) },
		func() error { DropCounts(ctx, s.Store, s.personID(who.HolderID()), ended); return nil },
	)
}

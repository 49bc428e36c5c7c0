package approval

import (
	"context"
	"slices"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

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
			if a := stored.Approval(p.BookID); a == nil || sameDay(a.Rotated, book.Rotated) {
				return record.ErrNoChange
			}
			stored.NoteUse(book)
			return nil
		})
	}()
}

// usedLately keeps a person who is at the limit of approvals from losing one that
// is in use. Of the first few in line to go, it returns those that have been
// refreshed since the record was last told.
func (s *Service) usedLately(ctx context.Context, id record.ID) (used []authserver.TicketBook, err error) {
	p, err := person.Part.Read(ctx, s.Store, id)
	if err != nil || len(p.Approvals) < person.MaxApprovals {
		return nil, err
	}
	slices.SortFunc(p.Approvals, person.ByLastUse)
	for _, a := range p.Approvals[:16] {
		serial, err := s.Store.Count(ctx, id, a.ID, record.Presented)
		if err != nil {
			return nil, err
		}
		if serial > a.Serial && sameDay(a.Rotated, time.Now()) { // of a later day's use, the record would know
			a.Serial, a.Rotated = serial, time.Now()
			used = append(used, a.TicketBook)
		}
	}
	return used, nil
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

// CountsIn names the counts that a record uses: one for each approval in it.
func CountsIn(r record.Record) (names []string) {
	p, _ := person.Part.Salvage(r)
	for _, a := range p.Approvals {
		names = append(names, a.ID)
	}
	return names
}

// DropCounts deletes the counts of approvals that have ended. What it cannot delete is left for prune.
func DropCounts(ctx context.Context, store record.Store, id record.ID, ended []person.Approval) {
	for batch := range slices.Chunk(ended, 16) {
		if task.Each(len(batch), func(i int) error { return store.DropCount(ctx, id, batch[i].ID) }) != nil {
			return
		}
	}
}

package session

import (
	"context"
	"slices"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Storage is not listed on a person's behalf, so their record names the
// accounts that they have besides the default one at each server.

// MaxAccounts bounds those.
const MaxAccounts = 20

// PersonID names the record of the caller, whoever holds the session.
func (c Connection) PersonID() record.ID {
	return person.ID(c.Caller.HolderID(), c.manager.Catalog.PublicURL)
}

// listAccount adds a named account to the caller's list.
func (c Connection) listAccount(ctx context.Context) error {
	if c.Account == "" {
		return nil
	}
	_, err := person.Part.Change(ctx, c.manager.Store, c.PersonID(), func(p *person.Person) error {
		switch {
		case slices.Contains(p.Accounts, c.Name()):
			return record.ErrNoChange
		case len(c.manager.Catalog.FindAll(p.Accounts)) >= MaxAccounts:
			return problem.Forbidden("You have reached the limit of %d further accounts. Disconnect one first.", MaxAccounts)
		}
		p.Identity, p.Accounts = c.Caller, append(p.Accounts, c.Name())
		return nil
	})
	return err
}

// UnlistAccount takes a named account off the list, unless it has a session.
// A failure does no harm: the name then shows as disconnected.
func (c Connection) UnlistAccount() {
	if c.Account == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), tidyTimeout)
	defer cancel()
	_, _ = person.Part.Change(ctx, c.manager.Store, c.PersonID(), func(p *person.Person) error {
		i := slices.Index(p.Accounts, c.Name())
		if ses, err := c.Read(ctx); i < 0 || err != nil || ses.Server != "" {
			return record.ErrNoChange
		}
		p.Accounts = slices.Delete(p.Accounts, i, i+1)
		return nil
	})
}

package session

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Several tabs may be at the provider at once, one for each client that waits.
// Each has a login of its own. The first to bring a code ends the others, so
// that a late one cannot replace the account that was just connected.

// maxPending bounds a session's logins. Past it, the oldest goes.
const maxPending = 8

// pendingLogins returns the logins, the oldest first.
func (ses *Session) pendingLogins() []Login {
	if ses.Pending == nil {
		return nil
	}
	return append(slices.Clone(ses.AlsoPending), *ses.Pending)
}

func (ses *Session) setPending(logins []Login) {
	ses.Pending, ses.AlsoPending = nil, nil
	if last := len(logins) - 1; last >= 0 {
		ses.Pending, ses.AlsoPending = &logins[last], logins[max(0, len(logins)-maxPending):last]
	}
}

// addPending keeps the earlier logins that have not expired. It is safe to repeat.
func (ses *Session) addPending(l Login) {
	others := slices.DeleteFunc(ses.pendingLogins(), func(other Login) bool { return other.State == l.State || time.Now().After(other.Expires) })
	ses.setPending(append(others, l))
}

// ownLogin returns the newest login that the caller can resume in this browser, or nil.
func (c Connection) ownLogin(ses *Session, browser string) *Login {
	for _, l := range slices.Backward(ses.pendingLogins()) {
		if l.Browser == browser && l.Actor == c.Caller.Actor && l.CanComplete(c.Server) {
			return &l
		}
	}
	return nil
}

// justBegunFor tells the first click of two from a login that has failed at the provider.
func (l *Login) justBegunFor(label string) bool {
	return label != "" && strings.HasSuffix(l.State, label) && time.Until(l.Expires) > LoginLifetime-3*time.Second
}

// ErrUnknownState refuses a callback that belongs to no pending login.
var ErrUnknownState = problem.LoginFailed("The callback's state is unknown: that login was already completed, was started over, or is someone else's.")

// Verify returns why a callback cannot end a pending login, or ErrUnknownState
// if it is not for that login at all. It may run several times.
type Verify func(pending *Login) error

// take is the edit that removes the pending login that verify accepts.
// errorCode is what the provider said instead of giving a code, if anything.
func take(verify Verify, errorCode string, taken **Login) func(*Session) error {
	return func(ses *Session) error {
		logins := ses.pendingLogins()
		for i, l := range logins {
			if err := verify(&l); errors.Is(err, ErrUnknownState) {
				continue
			} else if err != nil {
				return err
			}
			ses.learnFrom(&l, errorCode)
			if *taken, logins = &l, slices.Delete(logins, i, i+1); errorCode == "" {
				logins = nil
			}
			ses.setPending(logins)
			return nil
		}
		return ErrUnknownState
	}
}

// ReadSettled is Read, but if the session wants a login, it first waits for any
// code that is being exchanged just now.
func (c Connection) ReadSettled(ctx context.Context) (Session, error) {
	return c.change(ctx, func(ses *Session) error {
		if ses.Server == "" || !ses.WantsLogin(c.Server) {
			return record.ErrNoChange
		}
		return nil // saving it as it is takes the lease, which the exchange holds
	})
}

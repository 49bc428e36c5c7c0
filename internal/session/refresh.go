package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// renew returns a credential to replace one that has expired or been rejected,
// for a caller who has been waiting since the given time.
func (c Connection) renew(ctx context.Context, old *Credential, rejected bool, since time.Time) (*Credential, error) {
	ctx, cancel := context.WithDeadlineCause(ctx, since.Add(record.MaxWait), record.ErrBusy)
	defer cancel()
	cred, err := c.joinRefresh(ctx, old, rejected)
	if err != nil {
		return nil, err
	}
	// The refresh may have begun before a disconnect that has since returned.
	if cred, err = c.current(ctx, cred, since); err == nil && !cred.HasToken() {
		err = c.notConnected(cred.loginID)
	}
	return cred, err
}

// refreshEarly starts a refresh that nobody waits for. If now is a bad time, a later request tries again.
func (c Connection) refreshEarly(old *Credential) {
	if !c.pace().full() && !c.manager.Tasks.Exiting() {
		go c.joinRefresh(context.Background(), old, false) //nolint:errcheck // the token is still good, and a failure is stored
	}
}

// joinRefresh shares one refresh of a token among this process's callers. It
// runs to its end without them.
func (c Connection) joinRefresh(ctx context.Context, old *Credential, rejected bool) (*Credential, error) {
	key := fmt.Sprint(c.ID, old.tokenID, rejected, c.Server.OAuth.CredentialsDigest)
	return c.manager.Memory.refreshes.Run(ctx, key, func() (*Credential, error) {
		c.manager.Tasks.Begin()
		defer c.manager.Tasks.End()
		ctx := context.Background()
		cred, err := c.refresh(ctx, old.tokenID, rejected)
		if err == nil || errors.Is(err, record.ErrStorage) {
			return cred, err
		}
		cred, loadErr := c.load(ctx, record.Recheck)
		if errors.Is(err, record.ErrNoChange) || errors.Is(err, record.ErrEnded) {
			err = loadErr
		}
		return cred, err
	})
}

// refresh replaces the token staleID, unless some node already has.
func (c Connection) refresh(ctx context.Context, staleID string, rejected bool) (*Credential, error) {
	needed := func(ses *Session) error { return c.checkRefresh(ses, staleID, rejected) }
	anew, err := c.grantAnew(ctx, staleID, needed)
	if err != nil {
		return nil, err
	}
	leave := c.pace().enter()
	defer leave()
	owned, before, stamp, err := c.ownStamped(ctx, needed)
	if err != nil {
		return nil, err
	}

	if anew != nil {
		if held, usable := before.Grant.Usable(c.Server); usable { // then this is a refresh in all but name
			anew.Unknown, anew.Provider.Unknown = held.Unknown, held.Provider.Unknown
		}
		before.Grant = anew
	}
	spent, _ := before.Grant.Usable(c.Server)
	fresh, failure := c.Server.GrantType.Renew(ctx, c.Server.HTTP, spent)
	if failure != nil {
		return nil, c.refreshFailed(ctx, owned, before, failure)
	}
	telemetry.Refreshes.WithLabelValues(c.Server.Name, "ok").Inc()
	tokenID := rand.Text()
	return c.commitTokens(owned, stamp, fresh, func(ses *Session) error {
		if ses.TokenID != before.TokenID && ses.TokenID != tokenID { // newer tokens were saved meanwhile
			return record.ErrNoChange
		}
		ses.Grant, ses.TokenID, ses.Failing = before.Grant.followedBy(fresh), tokenID, Backoff{}
		return nil
	})
}

// checkRefresh returns why the token staleID need not or cannot be refreshed now.
func (c Connection) checkRefresh(ses *Session, staleID string, rejected bool) error {
	g, usable := ses.Grant.Usable(c.Server)
	switch token := g.Token(); {
	case usable && ses.TokenID != staleID && !expired(token.Expiry, time.Now()):
		return record.ErrNoChange
	case ses.TokenID == "" && c.Server.GrantType.NeedsLogin(): // it is gone, unless the more careful read that follows finds it
		return record.ErrNoChange
	case !c.Server.GrantType.CanRenew(token):
		return c.notConnected(ses.LoginID)
	case c.manager.Tasks.Draining(): // the process might not live to save the new token
		return problem.Unavailable(time.Second, "This node is stopping. Try again.")
	case ses.Failing.Active():
		return c.cannotRefresh(ses.Failing)
	case usable && rejected && ses.TokenID == staleID && ses.Rejecting.Active():
		return c.rejectsNewTokens()
	}
	return nil
}

// grantAnew is for grant types without a login, and returns nil for the others.
// It discovers the provider and builds the grant to ask for. That is slow, so it
// comes before the lease.
func (c Connection) grantAnew(ctx context.Context, staleID string, needed func(*Session) error) (*Grant, error) {
	if c.Server.GrantType.NeedsLogin() {
		return nil, nil
	}
	var ses Session
	var err error
	if staleID != "" { // else the session has nothing to go by
		ses, err = c.Peek(ctx)
	}
	if err == nil && needed(&ses) != nil { // a hint is not enough to refuse
		if ses, err = c.Read(ctx); err == nil {
			err = needed(&ses)
		}
	}
	if err != nil {
		return nil, err
	}
	g, err := c.newGrant(ctx, &ses)
	g.ClientDigest = c.Server.OAuth.ClientDigest
	return g, err
}

// ownStamped is own, with a stamp for what the owner will save. If storage gives
// none, that is zero, and the result is read again.
func (c Connection) ownStamped(ctx context.Context, edit func(*Session) error) (owned record.Owned[Session], ses Session, stamp record.Stamp, err error) {
	err = task.Together(
		func() (err error) { owned, ses, err = c.own(ctx, edit); return err },
		func() error { stamp, _ = c.manager.Store.Stamp(ctx, c.ID.Holder); return nil },
	)
	return owned, ses, stamp, err
}

// commitTokens saves what the provider has just issued. If a disconnect came
// first, that could not know of these tokens, so they are revoked here.
func (c Connection) commitTokens(owned record.Owned[Session], stamp record.Stamp, issued oauth.Grant, merge func(*Session) error) (*Credential, error) {
	var saved Session
	err := owned.Commit(c.labelled(func(ses *Session) error {
		err := merge(ses)
		saved = *ses
		return err
	}))
	if errors.Is(err, record.ErrEnded) {
		c.manager.revokeAt(c.Server.HTTP, issued)
	}
	if err != nil {
		return nil, err
	}
	return c.rememberSaved(&saved, owned.Generation(), stamp), nil
}

// refreshFailed clears no more than the failure has shown to be dead.
func (c Connection) refreshFailed(ctx context.Context, owned record.Owned[Session], before Session, failure error) error {
	pause := before.Failing.after(failure)
	fromLogin := c.Server.GrantType.NeedsLogin() // else the next attempt starts afresh anyway
	deadClient, deadGrant := fromLogin && oauth.Is(failure, oauth.DeadClient), fromLogin && oauth.Is(failure, oauth.DeadGrant)
	outcome, result := "unavailable", c.cannotRefresh(pause)
	switch {
	case deadClient:
		outcome, result = "invalid_client", problem.NeedsLogin("The provider of %s no longer accepts the gateway's client: %v.", c.Name(), failure)
	case deadGrant:
		outcome, result = "invalid_grant", c.notConnected(before.LoginID)
	case pause.Refused:
		outcome = "refused"
	}
	telemetry.Refreshes.WithLabelValues(c.Server.Name, outcome).Inc()
	c.manager.Log.Audit("refresh failure", c.subject(), zap.String("outcome", outcome), zap.String("reason", failure.Error()))

	err := owned.Commit(c.labelled(func(ses *Session) error {
		switch {
		case ses.TokenID != before.TokenID:
			return record.ErrNoChange
		case !deadClient && !deadGrant:
			ses.Failing = pause
			return nil
		case deadClient && before.Grant.ClientDigest != "":
			setAside := *before.Grant
			setAside.RefusedCredentials = c.Server.OAuth.CredentialsDigest
			ses.Grant = &setAside
		default:
			ses.Grant = nil
		}
		ses.Rejected = time.Now()
		return nil
	}))
	if deadClient {
		c.forgetRegistration(ctx, before.Grant)
	}
	return cmp.Or(err, result)
}

func (c Connection) notConnected(loginID string) error {
	if loginID == "" {
		return problem.NeedsLogin("You have not connected %s.", c.Name())
	}
	return problem.NeedsLogin("Your sign-in at %s has ended.", c.Name())
}

func (c Connection) cannotRefresh(pause Backoff) error {
	if pause.Refused && c.Server.GrantType.NeedsLogin() {
		return problem.NeedsLogin("The provider of %s will not renew your sign-in: %s.", c.Name(), pause.Reason)
	}
	return pause.err()
}

func (c Connection) rejectsNewTokens() error {
	return problem.NeedsLogin("%s rejects even a new token. If connecting again does not help, the operator should check `scopes`, `resource` and `authorize_params` (some providers need an audience).", c.Name())
}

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
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// reason is why a token is to be replaced.
type reason int

const (
	expiring        reason = iota // or there is none
	requestRejected               // the server has rejected it for one request
	tokenRejected                 // and the trials have not cleared it
)

// renew returns a credential to replace one that has expired or been rejected,
// for a caller who has been waiting since the given time.
func (c Connection) renew(ctx context.Context, old *Credential, why reason, since time.Time) (*Credential, error) {
	ctx, cancel := context.WithDeadlineCause(ctx, since.Add(record.MaxWait), record.ErrBusy)
	defer cancel()
	cred, err := c.joinRefresh(ctx, old, why)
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
		go c.joinRefresh(context.Background(), old, expiring) //nolint:errcheck // the token is still good, and a failure is stored
	}
}

// joinRefresh shares one refresh of a token among this process's callers. It
// runs to its end without them.
func (c Connection) joinRefresh(ctx context.Context, old *Credential, why reason) (*Credential, error) {
	key := fmt.Sprint(c.ID, old.tokenID, why, c.Server.OAuth.SettingsDigest)
	return c.manager.Memory.refreshes.Run(ctx, key, func() (*Credential, error) {
		c.manager.Tasks.Begin()
		defer c.manager.Tasks.End()
		ctx := context.Background()
		cred, err := c.refresh(ctx, old.tokenID, why)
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
func (c Connection) refresh(ctx context.Context, staleID string, why reason) (*Credential, error) {
	needed := func(ses *Session) error { return c.checkRefresh(ses, staleID, why) }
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
	next := before.Grant.followedBy(fresh, c.Server)
	return c.commitTokens(owned, stamp, next, before.ConnectedBy, func(ses *Session) error {
		if ses.TokenID != before.TokenID && ses.TokenID != tokenID { // newer tokens were saved meanwhile
			return record.ErrNoChange
		}
		if anew != nil { // unlike a refresh token, a machine token does not stand for those before it
			ses.setGrant(next)
		}
		ses.Grant, ses.TokenID, ses.Failing = next, tokenID, Backoff{}
		return nil
	})
}

// checkRefresh returns why the token staleID need not or cannot be refreshed now.
func (c Connection) checkRefresh(ses *Session, staleID string, why reason) error {
	g, usable := ses.Grant.Usable(c.Server)
	token, failing := g.Token(), ses.Failing.under(c.Server)
	renewable := c.Server.GrantType.CanRenew(token)
	if usable && why != expiring && ses.TokenID == staleID && !expired(token.Expiry, time.Now()) {
		if err := c.checkRejected(ses, renewable, why); err != nil {
			return err
		}
	}
	switch {
	case usable && ses.TokenID != staleID && !expired(token.Expiry, time.Now()):
		return record.ErrNoChange
	case ses.TokenID == "" && c.Server.GrantType.NeedsLogin(): // it is gone, unless the more careful read that follows finds it
		return record.ErrNoChange
	case !renewable:
		return c.notConnected(ses.LoginID)
	case c.manager.Tasks.Draining(): // the process might not live to save the new token
		return problem.Unavailable(time.Second, "This node is stopping. Try again.")
	case failing.Active():
		return c.cannotRefresh(failing)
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
	if err == nil {
		c.makeRoom(ctx, &ses)
	}
	g.ClientDigest, g.ClientIDDigest = c.Server.OAuth.ClientDigest, seal.Digest(c.Server.OAuth.Client.ID)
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

// commitTokens saves what the provider has just issued. If merge prefers newer
// tokens, these are kept for a disconnect. If a disconnect came first, that could
// not know of them, so they are revoked here.
func (c Connection) commitTokens(owned record.Owned[Session], stamp record.Stamp, issued *Grant, connectedBy string, merge func(*Session) error) (*Credential, error) {
	var saved Session
	var refusal error
	err := owned.Commit(c.labelled(func(ses *Session) error {
		refusal = merge(ses)
		saved = *ses
		return refusal
	}))
	if errors.Is(err, record.ErrEnded) || refusal != nil && c.retireUnsaved(issued, connectedBy, owned.Generation()) != nil {
		c.manager.revokeFor(c.Server, issued)
	}
	if err != nil {
		return nil, err
	}
	return c.rememberSaved(&saved, owned.Generation(), stamp), nil
}

// refreshFailed clears no more than the failure has shown to be dead. It shows
// nothing if the request was made under other settings than the last that worked.
func (c Connection) refreshFailed(ctx context.Context, owned record.Owned[Session], before Session, failure error) error {
	pause := before.Failing.under(c.Server).after(failure).at(c.Server)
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
		case before.Grant.Settings != c.Server.OAuth.SettingsDigest, deadClient && before.Grant.ClientDigest != "":
			setAside := *before.Grant
			setAside.RefusedUnder = c.Server.OAuth.SettingsDigest
			ses.Grant = &setAside
		default:
			ses.setGrant(nil)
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

// errNotRenewed marks a refusal by the provider that does not say that the grant is dead.
var errNotRenewed = errors.New("the grant is kept")

func (c Connection) cannotRefresh(pause Backoff) error {
	if pause.Refused && c.Server.GrantType.NeedsLogin() {
		return errors.Join(problem.NeedsLogin("The provider of %s will not renew your sign-in: %s.", c.Name(), pause.Reason), errNotRenewed)
	}
	return pause.err()
}

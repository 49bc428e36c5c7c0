package mcpoauth

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// renew returns a credential to replace one that has expired or been rejected.
func (c *connection) renew(ctx context.Context, old *credential, rejected bool) (*credential, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, errBusy)
	defer cancel()
	result, err := await(ctx, c.joinRefresh(old, rejected))
	if err != nil {
		return nil, err
	}
	// The refresh may have begun before a disconnect that has since returned.
	cred, err := c.confirm(ctx, result.(*credential), time.Now())
	if err == nil && cred.header == nil {
		err = c.notConnected(cred.loginID)
	}
	return cred, err
}

func (c *connection) refreshEarly(old *credential) {
	if !c.pace().full() && !caddy.Exiting() { // else a later request tries again
		c.joinRefresh(old, false)
	}
}

// joinRefresh shares one refresh of a token among this process's callers. It
// runs to its end without them.
func (c connection) joinRefresh(old *credential, rejected bool) <-chan singleflight.Result {
	return c.store.refreshes.DoChan(fmt.Sprint(c.id, old.tokenID, rejected, c.server.secretMark), func() (any, error) {
		detached.Add(1)
		defer detached.Add(-1)
		ctx := background()
		err := c.refresh(ctx, old.tokenID, rejected)
		if errors.Is(err, errStorage) {
			return nil, err
		}
		cred, loadErr := c.load(ctx)
		if err == nil || errors.Is(err, errNoChange) || errors.Is(err, errEnded) {
			err = loadErr
		}
		return cred, err
	})
}

// refresh replaces the token staleID, unless some node already has.
func (c *connection) refresh(ctx context.Context, staleID string, rejected bool) error {
	needed := c.editing(func(ses *session) error {
		g, ok := c.server.usable(ses.Grant)
		switch {
		case ok && ses.TokenID != staleID && !expired(expiry(g), time.Now()):
			return errNoChange
		case !c.server.machine() && (!ok || g.Token().RefreshToken == ""):
			return c.notConnected(ses.LoginID)
		case draining.Load(): // the process might not live to save the new token
			return unavailable(time.Second, "This node is stopping. Try again.")
		case ses.Failing.active():
			return c.cannotRefresh(ses.Failing)
		case ok && rejected && ses.TokenID == staleID && ses.Rejecting.active():
			return c.rejectsNewTokens()
		}
		return nil
	})
	var machine *grant
	if c.server.machine() {
		r, err := c.store.readAndEdit(ctx, position{id: c.id}, needed)
		if err == nil {
			machine, err = c.machineGrant(ctx, &r.Session)
		}
		if err != nil {
			return err
		}
	}
	defer c.pace().enter()()
	o, r, err := c.store.own(ctx, c.id, needed)
	if err != nil {
		return err
	}

	before, obtain := r.Session, c.server.guard.Refresh
	if machine != nil {
		before.Grant, obtain = machine, func(ctx context.Context, g oauth.Grant) (oauth.Grant, error) {
			return c.server.guard.Request(ctx, g, url.Values{"grant_type": {machineGrant}})
		}
	}
	spent, _ := c.server.usable(before.Grant)
	fresh, failure := obtain(ctx, spent)
	if failure != nil {
		return c.refreshFailed(ctx, o, before, failure)
	}
	metrics.refreshes.WithLabelValues(c.server.Name, "ok").Inc()
	tokenID := rand.Text()
	err = o.commit(c.editing(func(ses *session) error {
		if ses.TokenID != before.TokenID && ses.TokenID != tokenID {
			return errNoChange
		}
		ses.Grant, ses.TokenID, ses.Failing = before.Grant.with(fresh), tokenID, backoff{}
		return nil
	}))
	if errors.Is(err, errEnded) {
		c.revokeAtProvider(c.server.guard, fresh) // the disconnect could not know of it
	}
	return err
}

// with returns the stored form of next, which came of g.
func (g *grant) with(next oauth.Grant) *grant {
	next.Client = g.Client
	return &grant{Grant: next, ClientMark: g.ClientMark}
}

// refreshFailed clears no more than the failure has shown to be dead.
func (c *connection) refreshFailed(ctx context.Context, o *owner, before session, failure error) error {
	pause := before.Failing.after(failure)
	deadClient := oauth.Is(failure, oauth.DeadClient)
	dead := !c.server.machine() && (deadClient || oauth.Is(failure, oauth.DeadGrant))
	outcome, result := "unavailable", c.cannotRefresh(pause)
	switch {
	case dead && deadClient:
		outcome, result = "invalid_client", needsLogin("The provider of %s no longer accepts the gateway's client: %v.", c.name(), failure)
	case dead:
		outcome, result = "invalid_grant", c.notConnected(before.LoginID)
	case pause.Refused:
		outcome = "refused"
	}
	metrics.refreshes.WithLabelValues(c.server.Name, outcome).Inc()
	c.audit("refresh failure", c.who, c.target, zap.String("outcome", outcome), zap.String("reason", failure.Error()))

	err := o.commit(c.editing(func(ses *session) error {
		switch {
		case ses.TokenID != before.TokenID:
			return errNoChange
		case !dead:
			ses.Failing = pause
			return nil
		case deadClient && before.Grant.ClientMark != "":
			ses.Grant = before.Grant.with(before.Grant.Grant)
			ses.Grant.RefusedSecret = c.server.secretMark
		default:
			ses.Grant = nil
		}
		ses.Rejected = time.Now()
		return nil
	}))
	if dead && deadClient {
		c.forgetRegistration(ctx, before.Grant)
	}
	if err != nil {
		return err
	}
	return result
}

func (c *connection) machineGrant(ctx context.Context, ses *session) (*grant, error) {
	d, err := c.server.discover(ctx, ses.Challenge, ses.Rejected)
	return &grant{Grant: oauth.Grant{Provider: d.Provider, Resource: d.Resource, Asked: c.server.scopesFor(d, ses)}, ClientMark: c.server.clientMark}, err
}

func (c *connection) notConnected(loginID string) error {
	if loginID == "" {
		return needsLogin("You have not connected %s.", c.name())
	}
	return needsLogin("Your sign-in at %s has ended.", c.name())
}

func (c *connection) cannotRefresh(pause backoff) error {
	if pause.Refused && !c.server.machine() {
		return needsLogin("The provider of %s will not renew your sign-in: %s.", c.name(), pause.Reason)
	}
	return pause.err()
}

func (c *connection) rejectsNewTokens() error {
	return needsLogin("%s rejects even a new token. If connecting again does not help, the operator should check `scopes`, `resource` and `authorize_params` (some providers need an audience).", c.name())
}

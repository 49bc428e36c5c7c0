package mcpoauth

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// connection is a caller's way to one session.
type connection struct {
	*Handler
	target
	who identity // the caller, who on a shared server is not the session's holder
	id  recordID
}

func (h *Handler) connection(who identity, t target) connection {
	c := connection{Handler: h, target: t, who: who}
	c.id = recordID{c.holder().owner(), t.sessionName()}
	return c
}

func (t target) sessionName() [16]byte {
	if t.account == "" {
		return t.server.sessionName
	}
	return t.server.nameSession(t.account)
}

func (c *connection) holder() identity {
	if c.server.personal() {
		return c.who
	}
	return identity{Tenant: c.who.Tenant}
}

// editing makes an edit of the record out of an edit of its session.
func (c *connection) editing(apply func(*session) error) edit {
	return func(r *record) error {
		ses := &r.Session
		ses.identity, ses.Server, ses.Account, ses.URL = c.holder(), c.server.Name, c.account, c.server.URL
		return apply(ses)
	}
}

// credential is what forwarding needs of a session.
type credential struct {
	header           []string // Authorization; nil without a usable token
	tokenID, loginID string
	gen              uint64

	expires   time.Time
	refreshAt atomic.Int64 // Unix nanoseconds; zero for never

	// It may be cached while these hold.
	mark       mark
	sealedBy   seal.KeyID
	secretMark string
}

func (c *credential) lapsed() bool { return time.Now().After(c.mark.recheck) }

// token returns the credential to send. One without a header means that the
// person has never connected: the server may not need them to.
func (c *connection) token(ctx context.Context) (*credential, error) {
	now := time.Now()
	cred, _ := c.store.credentials.Peek(c.id)
	cred, err := c.confirm(ctx, cred, now)
	switch {
	case err != nil:
		return nil, err
	case cred.header == nil && cred.loginID == "" && !c.server.machine():
		return cred, nil
	case cred.header == nil || expired(cred.expires, now):
		return c.renew(ctx, cred, false)
	}
	if at := cred.refreshAt.Load(); at != 0 && now.UnixNano() >= at && cred.refreshAt.CompareAndSwap(at, now.Add(time.Second).UnixNano()) {
		c.refreshEarly(cred)
	}
	return cred, nil
}

// confirm returns cred if it still holds, and otherwise reads the session.
func (c *connection) confirm(ctx context.Context, cred *credential, now time.Time) (*credential, error) {
	if cred != nil && cred.secretMark == c.server.secretMark && c.store.keys.Has(cred.sealedBy) {
		holds, err := c.store.holds(ctx, c.id.owner, cred.mark, now)
		if holds {
			metrics.cacheHits.Inc()
		}
		if holds || err != nil {
			return cred, err
		}
	}
	metrics.cacheMisses.Inc()
	return c.load(ctx)
}

// load reads the session, and caches it if it has a token.
func (c *connection) load(ctx context.Context) (*credential, error) {
	mark, err := c.store.markFor(ctx, c.id.owner)
	if err != nil {
		return nil, err
	}
	r, err := c.store.read(ctx, c.id)
	if err != nil {
		return nil, err
	}
	ses := &r.Session
	cred := &credential{tokenID: ses.TokenID, loginID: ses.LoginID, gen: r.at.gen, mark: mark, sealedBy: r.sealedBy, secretMark: c.server.secretMark}
	g, ok := c.server.usable(ses.Grant)
	if !ok {
		c.store.credentials.Remove(c.id)
		return cred, nil
	}
	cred.header, cred.expires = []string{"Bearer " + g.Token().AccessToken}, expiry(g)
	if !cred.expires.IsZero() && (g.Token().RefreshToken != "" || c.server.machine()) {
		early := cred.expires.Add(-min(5*time.Minute, g.Lifetime()/4))
		if ses.Failing.Until.After(early) {
			early = ses.Failing.Until
		}
		cred.refreshAt.Store(early.UnixNano())
	}
	remember(c.store.credentials, c.id, cred)
	return cred, nil
}

package session

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// Credential is what a request needs of a session. It is shared between requests.
type Credential struct {
	header           []string // the value of Authorization; nil without a usable token
	tokenID, loginID string
	generation       uint64

	received  int64 // Unix nanoseconds
	expiry    time.Time
	refreshAt atomic.Int64 // Unix nanoseconds; zero for never

	// It is used from the cache while the stamp is fresh, the key is in the
	// config, and the config has the same client credentials.
	stamp             record.Stamp
	sealedBy          seal.KeyID
	credentialsDigest string
}

// HasToken is false for someone who has never connected.
func (cred *Credential) HasToken() bool { return cred.header != nil }

// Predates reports whether the gateway got the token before t.
func (cred *Credential) Predates(t time.Time) bool { return cred.received < t.UnixNano() }

// Authorize attaches the token, if there is one.
func (cred *Credential) Authorize(r *http.Request) {
	if cred.HasToken() {
		r.Header["Authorization"] = cred.header
	}
}

// Expired reports that the cache has no more use for the credential.
func (cred *Credential) Expired() bool { return time.Now().After(cred.stamp.Expires) }

// Watch notices when the session that gave cred is disconnected.
func (c Connection) Watch(cred *Credential) record.Watch {
	return record.WatchFrom(c.ID, cred.generation, cred.stamp)
}

// Credential returns what to send, after a refresh if the token has expired.
// Someone who has never connected gets one without a token, since the server
// may not need them to.
func (c Connection) Credential(ctx context.Context) (*Credential, error) {
	now := time.Now()
	cred, err := c.current(ctx, c.manager.Memory.credentials.Get(c.ID), now)
	switch {
	case err != nil:
		return nil, err
	case !cred.HasToken() && cred.loginID == "" && c.Server.GrantType.NeedsLogin():
		return cred, nil
	case !cred.HasToken() || expired(cred.expiry, now):
		return c.renew(ctx, cred, false)
	}
	if cred.dueForRefresh(now) {
		c.refreshEarly(cred)
	}
	return cred, nil
}

// dueForRefresh is true for at most one request a second, once the token is about to expire.
func (cred *Credential) dueForRefresh(now time.Time) bool {
	at := cred.refreshAt.Load()
	return at != 0 && now.UnixNano() >= at && cred.refreshAt.CompareAndSwap(at, now.Add(time.Second).UnixNano())
}

// current returns cred if it may still be used, and otherwise reads the session. cred may be nil.
func (c Connection) current(ctx context.Context, cred *Credential, now time.Time) (*Credential, error) {
	store := c.manager.Store
	var stamp record.Stamp
	if cred != nil && cred.credentialsDigest == c.Server.OAuth.CredentialsDigest && store.Keys().Has(cred.sealedBy) {
		stamp = cred.stamp
	}
	hit, err := record.Recheck(ctx, store, c.ID.Holder, stamp, now, func(stamp record.Stamp) (err error) {
		telemetry.CacheMisses.Inc()
		cred, err = c.loadUnder(ctx, stamp)
		return err
	})
	if hit {
		telemetry.CacheHits.Inc()
	}
	return cred, err
}

// load reads the session after this node has changed it.
func (c Connection) load(ctx context.Context) (*Credential, error) {
	stamp, err := c.manager.Store.Stamp(ctx, c.ID.Holder)
	if err != nil {
		return nil, err
	}
	return c.loadUnder(ctx, stamp)
}

// loadUnder reads the session, and caches it if it has a token.
func (c Connection) loadUnder(ctx context.Context, stamp record.Stamp) (*Credential, error) {
	r, err := c.manager.Store.Read(ctx, c.ID)
	if err != nil {
		return nil, err
	}
	ses, err := Part.In(r)
	if err != nil {
		return nil, err
	}
	cred := &Credential{
		tokenID: ses.TokenID, loginID: ses.LoginID, generation: r.Generation,
		stamp: stamp, sealedBy: r.SealedBy, credentialsDigest: c.Server.OAuth.CredentialsDigest,
	}
	g, usable := ses.Grant.Usable(c.Server)
	if !usable {
		c.manager.Memory.credentials.Remove(c.ID)
		return cred, nil
	}
	token := g.Token()
	cred.header, cred.received, cred.expiry = []string{token.Type() + " " + token.AccessToken}, g.Received.UnixNano(), token.Expiry
	if !token.Expiry.IsZero() && c.Server.GrantType.CanRenew(token) {
		early := token.Expiry.Add(-min(5*time.Minute, g.Lifetime()/4))
		if ses.Failing.Until.After(early) {
			early = ses.Failing.Until
		}
		cred.refreshAt.Store(early.UnixNano())
	}
	c.manager.Memory.credentials.Put(c.ID, cred)
	return cred, nil
}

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
	renewable bool

	absence absence     // only for someone who has never connected
	refused atomic.Bool // it has led to the connect link

	suspected atomic.Bool // the session is, so a success has to be noted

	// It is used from the cache while the stamp is fresh, the key is in the
	// config, and the config has the same settings.
	stamp          record.Stamp
	sealedBy       seal.KeyID // zero if nothing is stored
	settingsDigest string
}

// refusalLifetime is how long a caller is sent to connect without another look
// at storage. The login's ring ends that sooner, unless it is lost.
const refusalLifetime = 15 * time.Second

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
func (cred *Credential) Expired() bool { return cred.stamp.Expired() }

// Watch notices when the session that gave cred is disconnected.
func (c Connection) Watch(cred *Credential) record.Watch {
	return record.WatchFrom(c.ID, cred.generation, cred.stamp)
}

// Credential returns what to send, after a refresh if the token has expired.
// Someone who has never connected gets one without a token, since the server
// may not need them to.
func (c Connection) Credential(ctx context.Context) (*Credential, error) {
	now := time.Now()
	cred, err := c.current(ctx, c.manager.Memory.recall(c.ID), now)
	switch {
	case err != nil:
		return nil, err
	case !cred.HasToken() && cred.loginID == "" && c.Server.GrantType.NeedsLogin():
		return cred, nil
	case cred.HasToken() && !expired(cred.expiry, now):
		if cred.dueForRefresh(now) {
			c.refreshEarly(cred)
		}
		return cred, nil
	case !cred.renewable:
		cred.refused.Store(true)
		return nil, c.notConnected(cred.loginID)
	}
	return c.renew(ctx, cred, expiring, now)
}

// dueForRefresh is true for at most one request a second, once the token is about to expire.
func (cred *Credential) dueForRefresh(now time.Time) bool {
	at := cred.refreshAt.Load()
	return at != 0 && now.UnixNano() >= at && cred.refreshAt.CompareAndSwap(at, now.Add(time.Second).UnixNano())
}

// current returns cred if a request that arrived at now may still use it, and
// otherwise reads the session. cred may be nil.
func (c Connection) current(ctx context.Context, cred *Credential, now time.Time) (*Credential, error) {
	why := record.Recheck
	if cred == nil {
		why = record.FirstUse
	} else if c.stillFits(cred, now) {
		fresh, err := c.manager.Store.Fresh(ctx, c.ID.Holder, cred.stamp, now)
		if fresh {
			telemetry.CacheHits.Inc()
		}
		if fresh || err != nil {
			return cred, err
		}
	}
	telemetry.CacheMisses.Inc()
	return c.load(ctx, why)
}

func (c Connection) stillFits(cred *Credential, now time.Time) bool {
	return cred.settingsDigest == c.Server.OAuth.SettingsDigest &&
		(c.manager.Store.Keys().Has(cred.sealedBy) || cred.sealedBy == seal.KeyID{}) &&
		(!cred.refused.Load() || now.Sub(cred.stamp.Taken) < refusalLifetime)
}

// load reads the session.
func (c Connection) load(ctx context.Context, why record.Purpose) (*Credential, error) {
	r, stamp, err := c.manager.Store.ReadStamped(ctx, c.ID, why)
	if err != nil {
		return nil, err
	}
	ses, err := Part.In(r)
	if err != nil {
		return nil, err
	}
	return c.remember(ses.reliable(&r), r.Generation, r.SealedBy, stamp), nil
}

// rememberSaved spares a read of what this node has just saved. The stamp is from before that.
func (c Connection) rememberSaved(ses *Session, generation uint64, stamp record.Stamp) *Credential {
	return c.remember(ses, generation, c.manager.Store.Keys().First(), stamp)
}

// remember makes a session's credential, and caches it.
func (c Connection) remember(ses *Session, generation uint64, sealedBy seal.KeyID, stamp record.Stamp) *Credential {
	g, usable := ses.Grant.Usable(c.Server)
	token := g.Token()
	cred := &Credential{
		tokenID: ses.TokenID, loginID: ses.LoginID, generation: generation, renewable: c.Server.GrantType.CanRenew(token),
		stamp: stamp, sealedBy: sealedBy, settingsDigest: c.Server.OAuth.SettingsDigest,
	}
	if usable {
		cred.header, cred.received, cred.expiry = []string{token.Type() + " " + token.AccessToken}, g.Received.UnixNano(), token.Expiry
		cred.suspected.Store(ses.Suspected(c.Server))
	} else {
		cred.absence = c.absenceIn(ses, generation)
	}
	if usable && !token.Expiry.IsZero() && cred.renewable {
		early := token.Expiry.Add(-min(5*time.Minute, g.Lifetime()/4))
		if pause := ses.Failing.under(c.Server); pause.Until.After(early) {
			early = pause.Until
		}
		cred.refreshAt.Store(early.UnixNano())
	}
	c.manager.Memory.keep(c.ID, cred)
	return cred
}

package session

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// A grant that goes out of use is not revoked then: at some providers that ends
// all that the person has granted the client, the new grant included. The session
// keeps it until a disconnect, or until room is needed.
const (
	manyReplaced = 16 // these are revoked before another grant is asked for
	maxReplaced  = 32 // if that keeps failing, the oldest is given up
)

// Replaced is what is left of a grant that is no longer used.
type Replaced struct {
	Grant
	ConnectedBy string `json:"connected_by,omitempty"`
}

// setGrant puts next in the place of the session's grant. Either may be nil.
func (ses *Session) setGrant(next *Grant) {
	old := ses.Grant
	ses.Grant = next
	ses.retire(old, ses.ConnectedBy)
}

// retire keeps a grant for its revocation. It may be repeated.
func (ses *Session) retire(g *Grant, connectedBy string) {
	if g != nil { // even if its provider names no way to revoke it, since the config may come to
		r := Replaced{*g, connectedBy}
		r.Grant.Grant = g.Remains()
		ses.Replaced = append(slices.DeleteFunc(ses.Replaced, r.sameAs), r)
	}
	// Some providers hand out the same token again.
	ses.Replaced = slices.DeleteFunc(ses.Replaced, func(r Replaced) bool { return r.lapsed() || ses.Grant.sameAs(r) })
	if len(ses.Replaced) > maxReplaced {
		ses.Replaced, ses.Unrevoked = ses.Replaced[1:], RevocationFailed
	}
}

// lapsed reports whether the grant's tokens have ended by themselves.
func (g *Grant) lapsed() bool {
	token := g.Token()
	return token.RefreshToken == "" && expired(token.Expiry, time.Now())
}

// sameAs reports whether revoking the one is revoking the other. It is false for nil.
func (g *Grant) sameAs(r Replaced) bool {
	if g == nil || g.Provider.Issuer != r.Provider.Issuer {
		return false
	}
	ours, theirs := g.Token(), r.Token()
	return cmp.Or(ours.RefreshToken, ours.AccessToken) == cmp.Or(theirs.RefreshToken, theirs.AccessToken)
}

// retireUnsaved keeps a grant that has lost to newer tokens, unless the session
// has been disconnected since the given generation.
func (c Connection) retireUnsaved(g *Grant, connectedBy string, generation uint64) error {
	return record.Change(context.Background(), c.manager.Store, c.ID, func(r *record.Record) error {
		if r.Generation != generation {
			return record.ErrEnded
		}
		return Part.Edit(func(ses *Session) error { ses.retire(g, connectedBy); return nil })(r)
	})
}

// makeRoom revokes the replaced grants once there are many. It has to run before
// the provider is asked for the next grant, which it then cannot harm.
func (c Connection) makeRoom(ctx context.Context, ses *Session) {
	if len(ses.Replaced) >= manyReplaced {
		_, _ = c.revokeReplaced(ctx, ses, ses.Replaced) // what is left is tried again
	}
}

// RevokeReplacedBy revokes the grants that a person has got for a shared account
// and that others have replaced. It leaves an account alone that still acts as them.
func (c Connection) RevokeReplacedBy(ctx context.Context, ses *Session, actor string) (Revocation, error) {
	theirs := slices.DeleteFunc(slices.Clone(ses.Replaced), func(r Replaced) bool { return r.ConnectedBy != actor })
	if len(theirs) == 0 || ses.Grant != nil && ses.ConnectedBy == actor {
		return NothingToRevoke, nil
	}
	return c.revokeReplaced(ctx, ses, theirs)
}

// revokeReplaced revokes some of the session's replaced grants, and removes those that have ended.
func (c Connection) revokeReplaced(ctx context.Context, ses *Session, some []Replaced) (Revocation, error) {
	outcomes := c.manager.revokeEach(ses, grantsOf(some))
	_, err := c.change(ctx, func(ses *Session) error {
		before := len(ses.Replaced)
		for i, r := range some {
			if outcomes[i] == NotOffered {
				ses.Unrevoked = worse(ses.Unrevoked, NotOffered)
			}
			if outcomes[i] != RevocationFailed {
				ses.Replaced = slices.DeleteFunc(ses.Replaced, r.sameAs)
			}
		}
		if len(ses.Replaced) == before {
			return record.ErrNoChange
		}
		return nil
	})
	if errors.Is(err, record.ErrEnded) { // the disconnect has seen to the rest
		err = nil
	}
	return worse(outcomes...), err
}

func grantsOf(replaced []Replaced) (grants []*Grant) {
	for i := range replaced {
		grants = append(grants, &replaced[i].Grant)
	}
	return grants
}

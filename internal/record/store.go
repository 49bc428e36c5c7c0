// Package record says what a store of records promises, and has the typed ways
// to use one. The root package implements Store on Caddy's storage; the
// packages that hold the rules see only this side of it.
package record

import (
	"context"
	"errors"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Record is what a store keeps under an ID.
type Record struct {
	Updated time.Time `json:"updated"`
	Gateway string    `json:"gateway"` // the public URL of its first writer

	// Format is raised by a version that stores something with which earlier
	// versions could do harm. They still read such a record, but do not edit it.
	// For that, no version may change the type of the members outside Parts.
	Format int `json:"format,omitzero"`

	// Parts holds the content, by the name of its Part. The store does not look
	// inside, so a part that this version does not know is written back as it came.
	Parts map[string]jsontext.Value `json:",embed"`

	// What the store knows about the record.
	Stored     bool       `json:"-"` // false if nobody has written it
	Generation uint64     `json:"-"` // how often it has been ended
	Term       uint64     `json:"-"` // how often it has been taken over in this generation
	Inherited  bool       `json:"-"` // from an earlier term, so the present owner may replace it without having seen it
	SealedBy   seal.KeyID `json:"-"`
	Unopened   bool       `json:"-"` // it is stored, but its content is unknown
}

// Format is the highest Record.Format that this version edits.
const Format = 1

// Newer reports that this version must not edit the record.
func (r *Record) Newer() bool { return r.Format > Format }

// An Edit changes a record, or returns why not. It may run several times, each
// time on a fresh read, so any other effect must be safe to repeat.
type Edit func(*Record) error

// Store keeps sealed records for a cluster.
type Store interface {
	// Read returns the current record, and takes no lock. With
	// seal.ErrUnreadable it still returns Stored, Generation and Term.
	Read(ctx context.Context, id ID) (Record, error)

	// ReadStamped is Read for a caller who will cache the result.
	ReadStamped(ctx context.Context, id ID, why Purpose) (Record, Stamp, error)

	// Peek is a cheaper Read, for a hint. It may return a record that has been
	// ended or taken over, if deleting that has failed.
	Peek(ctx context.Context, id ID) (Record, error)

	// Survey is a cheaper Read for the many records that a page shows. A backend
	// that fails one read and calls the key absent may hide a record from it.
	// The first ID's holder is taken to be who asks.
	Survey(ctx context.Context, ids []ID) ([]Surveyed, error)

	// Own waits until the caller is the record's one owner in the cluster, and
	// returns the edited record, not yet saved. It gives up as soon as the edit
	// returns an error, or after MaxWait. The lease does not depend on ctx.
	Own(ctx context.Context, id ID, edit Edit) (Lease, Record, error)

	// End deletes a record without waiting for its owner, whose saves then fail.
	// It returns what the record held, if a key opens that. Other nodes may use
	// their cached copies until Freshness has passed.
	End(ctx context.Context, id ID) (last Record, err error)

	// Generation returns a record's generation, without opening it. The search
	// starts at one that the record is known to have reached.
	Generation(ctx context.Context, id ID, reached uint64) (Generation, error)

	// Stamp returns the stamp for a read of the holder's records that is about to begin.
	Stamp(ctx context.Context, holder HolderID) (Stamp, error)

	// RoughStamp is Stamp from memory, once the node has read anything. Any holder's ring may make it stale.
	RoughStamp(ctx context.Context, holder HolderID) (Stamp, error)

	// Fresh reports whether a request that arrived at now may use what was read
	// under the stamp. Under steady traffic it touches only memory.
	Fresh(ctx context.Context, holder HolderID, stamp Stamp, now time.Time) (bool, error)

	// Ring makes the holder's earlier stamps stale, on every node once Freshness has passed.
	Ring(holder HolderID) error

	// Count, SetCount and DropCount keep a named number beside a record. It has no
	// owner and is not sealed. It may read too low, after a late write or a hidden
	// failure, and is zero if it was never set.
	Count(ctx context.Context, id ID, name string, why Purpose) (uint64, error)
	SetCount(ctx context.Context, id ID, name string, n uint64) error
	DropCount(ctx context.Context, id ID, name string) error

	// Keys returns the encryption keys in use.
	Keys() *seal.Ring
}

// Surveyed is one result of Store.Survey.
type Surveyed struct {
	Record
	Unreadable error
}

// Purpose says why a record is read. When storage is busy, each purpose waits apart from the others.
type Purpose string

// After the first of these, an absent record would sign somebody out, so the store makes surer of it.
const (
	FirstUse  Purpose = "first use" // the node knows nothing of the record
	Recheck   Purpose = "recheck"   // the node has relied on it
	Presented Purpose = "presented" // a caller has brought something that was issued from it
	Claimed   Purpose = "claimed"   // a caller says so, who may be anybody
)

// Lease is the ownership of a record. It ends with Release, Commit or any error.
type Lease interface {
	// Save writes the record and keeps the lease.
	Save(Record) error

	// Release writes the record and gives it up.
	Release(Record) error

	// Commit is Release for a result that cannot be had again, such as a rotated
	// token. If the write fails, it applies merge to the record as it then is, and
	// tries again until that is saved, merge refuses or the record is ended.
	Commit(merge Edit) error
}

var (
	// ErrNoChange, from an edit, says that the record is fine as it is.
	ErrNoChange = errors.New("nothing to change")

	// ErrStorage marks a failure of the backend. It never means "absent".
	ErrStorage = errors.New("storage is unavailable")

	// ErrBusy ends a wait of MaxWait.
	ErrBusy = errors.New("another request is still working on this connection")

	// ErrFenced rejects a save after the lease has run out or been taken over.
	ErrFenced = errors.New("another node took over this connection")

	// ErrEnded rejects a save after Store.End.
	ErrEnded = errors.New("the connection was disconnected meanwhile")

	// ErrNewer refuses an edit of a record whose format is above Format.
	ErrNewer = errors.New("a later version of the gateway stored this record, and this node's version must not change it")
)

// Unreadable reports an error from reading a record that is there, but that this
// node cannot open or understand. Trying again will not help.
func Unreadable(err error) bool {
	return errors.Is(err, seal.ErrUnreadable) || errors.Is(err, ErrNewer)
}

// MaxWait is the longest that a caller waits for a record's owner.
const MaxWait = 50 * time.Second

// WithMaxWait returns a context that ends with ErrBusy after MaxWait.
func WithMaxWait(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, MaxWait, ErrBusy)
}

// Change applies an edit and saves the result. ErrNoChange counts as success.
func Change(ctx context.Context, s Store, id ID, edit Edit) error {
	lease, r, err := s.Own(ctx, id, edit)
	switch {
	case errors.Is(err, ErrNoChange):
		return nil
	case err != nil:
		return err
	}
	return lease.Release(r)
}

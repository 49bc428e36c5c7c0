package mcpoauth

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// This file is the stored format. Under mcp_oauth/v1/<shard>/<holder>/<name>/:
//
//	g<G>.ended            a disconnect ended generation G
//	g<G>.t<T>.ended       a takeover ended term T
//	g<G>.t<T>.record      the sealed record, which holds its revision R
//	g<G>.t<T>.r<R>.claim  who last asked to own revision R
//	g<G>.t<T>.r<R>.lease  until when it is owned
//	<hash>.count          a number that changes too often for the record
//
// Storage has no compare-and-swap. So whatever takes a record from its owner
// moves it to new keys, and the old owner's late write lands where nobody reads.
const (
	storageRoot = "mcp_oauth/v1"
	bellKey     = storageRoot + "/bell"
	countSuffix = ".count"
)

// store is the record.Store that one config makes of Caddy's storage.
type store struct {
	shared  *stores
	given   certmagic.Storage // by Caddy
	storage certmagic.Storage // the same, with limits
	keys    *seal.Ring
	log     *zap.Logger
	retired atomic.Bool  // its config has been replaced
	calls   task.Counter // that are running on storage

	// For the advice on a session that cannot be opened.
	connectionsURL string
	sharedSessions map[[16]byte]bool // by their names
}

var _ admin.Store = (*store)(nil)

func (s *store) Keys() *seal.Ring         { return s.current().keys }
func (s *store) Path(id record.ID) string { return recordDir(id) }

func shardDir(shard byte) string { return fmt.Sprintf("%s/%02x", storageRoot, shard) }
func holderDir(holder record.HolderID) string {
	return shardDir(holder.Shard()) + "/" + holder.String()
}
func recordDir(id record.ID) string  { return fmt.Sprintf("%s/%x", holderDir(id.Holder), id.Name) }
func shardBellKey(shard byte) string { return fmt.Sprintf("%s/bells/%02x", storageRoot, shard) }
func countKey(id record.ID, name string) string {
	return fmt.Sprintf("%s/%x%s", recordDir(id), record.Hash("count", name), countSuffix)
}

// witnessNames are those of keys that exist only to be read (storage_find.go).
// Under any prefix, the first four are evenly spaced over Redis Cluster's slots,
// and so are all sixteen.
var witnessNames = [...]string{
	"tkwo", "kifd", "eivm", "wiup", "szly", "xdax", "ymxv", "zgbs", "iqyc", "echq", "xjsi", "yzpm", "axib", "brsg", "aizp", "opps",
}

const witnessValue = "here"

func witnessKey(n int) string { return storageRoot + "/witnesses/" + witnessNames[n] }

// position is one version of one record.
type position struct {
	id             record.ID
	gen, term, rev uint64
}

func (p position) genEndKey() string { return fmt.Sprintf("%s/g%d.ended", recordDir(p.id), p.gen) }
func (p position) termKey(suffix string) string {
	return fmt.Sprintf("%s/g%d.t%d.%s", recordDir(p.id), p.gen, p.term, suffix)
}
func (p position) termEndKey() string { return p.termKey("ended") }
func (p position) recordKey() string  { return p.termKey("record") }
func (p position) claimKey() string   { return p.termKey(fmt.Sprintf("r%d.claim", p.rev)) }
func (p position) leaseKey() string   { return p.termKey(fmt.Sprintf("r%d.lease", p.rev)) }

// lockName is new for each revision: handing one name on is where backends' locks fail.
func (p position) lockName() string {
	return fmt.Sprintf("mcp_oauth_%s_g%d_t%d_r%d", p.id, p.gen, p.term, p.rev)
}

func (p position) inGen(gen uint64) position   { return position{id: p.id, gen: gen} }
func (p position) inTerm(term uint64) position { return position{id: p.id, gen: p.gen, term: term} }

func (p position) before(q position) bool {
	return cmp.Or(cmp.Compare(p.gen, q.gen), cmp.Compare(p.term, q.term), cmp.Compare(p.rev, q.rev)) < 0
}

const tombstonePrefix = "ended "

// tombstone returns the value of a key that ends a generation or a term.
func tombstone() []byte { return []byte(tombstonePrefix + time.Now().UTC().Format(time.RFC3339Nano)) }

// dateOf returns the time in a tombstone or a lease, or zero if it has none.
func dateOf(value []byte) time.Time {
	date, _ := time.Parse(time.RFC3339Nano, strings.TrimPrefix(string(value), tombstonePrefix))
	return date
}

// leaseUntil returns the value of a lease. Its digits below the nanosecond are
// random, so that a node can tell its own lease from any other.
func leaseUntil(end time.Time) []byte {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	value := []byte(end.UTC().Format("2006-01-02T15:04:05.000000000"))
	for _, b := range random {
		value = strconv.AppendUint(value, uint64(b), 10)
	}
	return append(value, 'Z')
}

// envelope is the JSON that is sealed under a record key.
type envelope struct {
	Revision uint64 `json:"revision"`
	record.Record
}

// sealedRecord is a record before it is opened.
type sealedRecord struct {
	at    position // the current term
	under position // the term whose key holds box
	box   []byte   // nil if nothing is stored
}

// own reports that the current term has a record of its own.
func (found sealedRecord) own() bool { return found.box != nil && found.under == found.at }

// version is a record and where it was read.
type version struct {
	record.Record
	at     position
	sealed sealedRecord
}

func (found sealedRecord) open(keys *seal.Ring) (v version, err error) {
	var opened envelope
	if found.box != nil {
		// The storage key is the label, so a box that is copied elsewhere does not open.
		if opened.SealedBy, err = keys.Open(found.under.recordKey(), found.box, &opened); err != nil {
			keyMissing := opened.SealedBy != seal.KeyID{} && !keys.Has(opened.SealedBy)
			opened, err = envelope{Record: record.Record{Unopened: true}}, &record.Unopened{Err: fmt.Errorf("the stored record %w", err), KeyMissing: keyMissing}
		}
	}
	v = version{opened.Record, found.at, found}
	v.Stored, v.Inherited, v.Generation, v.Term = found.box != nil, found.under != found.at, found.at.gen, found.at.term
	if !v.Inherited { // an inherited record begins its new term as revision 0
		v.at.rev = opened.Revision
	}
	return v, err
}

// open opens a record with the keys in use, and says in an error whether its holder can clear it.
func (s *store) open(found sealedRecord) (version, error) {
	v, err := found.open(s.Keys())
	if e, ok := errors.AsType[*record.Unopened](err); ok {
		if id := found.at.id; id.Holder != record.Nobody && id != person.ID(id.Holder, s.shared.key.gateway) && !s.sharedSessions[id.Name] {
			e.ClearAt = s.connectionsURL
		}
	}
	return v, err
}

// noteSessions tells the store which sessions are not their callers' own.
func (s *store) noteSessions(catalog *upstream.Catalog) {
	s.connectionsURL, s.sharedSessions = catalog.RouteURL(""), map[[16]byte]bool{}
	for _, server := range catalog.Servers {
		if server.Shared() {
			s.sharedSessions[upstream.Target{Server: server}.SessionName()] = true
		}
	}
}

// write seals v under its position's key. It makes one attempt: the first of two
// might land after the next owner's write.
func (s *store) write(ctx context.Context, v *version) error {
	v.Updated, v.Gateway = time.Now().UTC(), cmp.Or(v.Gateway, s.shared.key.gateway)
	term := v.at.inTerm(v.at.term)
	v.sealed = sealedRecord{term, term, s.Keys().Seal(term.recordKey(), envelope{v.at.rev, v.Record})}
	return s.putOnce(ctx, term.recordKey(), v.sealed.box)
}

func (s *store) Count(ctx context.Context, id record.ID, name string, why record.Purpose) (uint64, error) {
	return admitted(ctx, s, id, why, func() (uint64, error) {
		value, err := s.load(ctx, countKey(id, name))
		n, _ := strconv.ParseUint(string(value), 10, 64) // absent or damaged is zero
		return n, err
	})
}

func (s *store) SetCount(ctx context.Context, id record.ID, name string, n uint64) error {
	_, err := admitted(ctx, s, id, changing, func() (any, error) {
		return nil, s.put(ctx, countKey(id, name), strconv.AppendUint(nil, n, 10))
	})
	return err
}

func (s *store) DropCount(ctx context.Context, id record.ID, name string) error {
	return s.remove(ctx, countKey(id, name))
}

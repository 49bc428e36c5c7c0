package mcpoauth

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file is the stored format. Under mcp_oauth/v1/<shard>/<holder>/<name>/:
//
//	g<G>.ended            a disconnect ended generation G
//	g<G>.t<T>.ended       a takeover ended term T
//	g<G>.t<T>.record      the sealed record, which holds its revision R
//	g<G>.t<T>.r<R>.claim  who last asked to own revision R
//	g<G>.t<T>.r<R>.lease  until when it is owned
//
// Storage has no compare-and-swap. So whatever takes a record from its owner
// moves it to new keys, and the old owner's late write lands where nobody reads.
const (
	storageRoot = "mcp_oauth/v1"
	bellKey     = storageRoot + "/bell"
)

// store is the record.Store that one config makes of Caddy's storage.
type store struct {
	shared  *stores
	storage certmagic.Storage
	keys    *seal.Ring
	retired atomic.Bool  // its config has been replaced
	calls   task.Counter // that are running on storage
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

// lockName is never used twice: reusing a name is where backends' locks fail.
func (p position) lockName() string {
	return fmt.Sprintf("mcp_oauth_%s_g%d_t%d_r%d", p.id, p.gen, p.term, p.rev)
}

func (p position) inGen(gen uint64) position   { return position{id: p.id, gen: gen} }
func (p position) inTerm(term uint64) position { return position{id: p.id, gen: p.gen, term: term} }

func (p position) before(q position) bool {
	return cmp.Or(cmp.Compare(p.gen, q.gen), cmp.Compare(p.term, q.term), cmp.Compare(p.rev, q.rev)) < 0
}

// tombstone is not empty, as some backends take an empty value for none.
var tombstone = []byte("ended")

// envelope is the JSON that is sealed under a record key.
type envelope struct {
	Revision uint64 `json:"revision"`
	record.Record
}

// version is a record and where it was read.
type version struct {
	record.Record
	at        position
	inherited bool // from an earlier term
}

func (s *store) Read(ctx context.Context, id record.ID) (record.Record, error) {
	v, err := s.read(ctx, position{id: id})
	return v.Record, err
}

func (s *store) Generation(ctx context.Context, id record.ID, reached uint64) (uint64, error) {
	found, err := s.find(ctx, position{id: id, gen: reached})
	return found.at.gen, err
}

// read returns the current version of a record that is known to have reached from.
func (s *store) read(ctx context.Context, from position) (version, error) {
	found, err := s.find(ctx, from)
	if err != nil {
		return version{}, err
	}
	return found.open(s.Keys())
}

// sealedRecord is a record before it is opened.
type sealedRecord struct {
	at    position // the current term
	under position // the term whose key holds box
	box   []byte   // nil if nothing is stored
}

func (found sealedRecord) open(keys *seal.Ring) (v version, err error) {
	var opened envelope
	if found.box != nil {
		// The storage key is the label, so a box that is copied elsewhere does not open.
		if opened.SealedBy, err = keys.Open(found.under.recordKey(), found.box, &opened); err != nil {
			opened, err = envelope{}, fmt.Errorf("the stored record %w", err)
		}
	}
	v = version{opened.Record, found.at, found.under != found.at}
	v.Stored, v.Generation, v.Term = found.box != nil, found.at.gen, found.at.term
	if !v.inherited { // an inherited record begins its new term as revision 0
		v.at.rev = opened.Revision
	}
	return v, err
}

// find loads the record of the current term. It checks afterwards that the term
// has not ended, and if it has, tries again in a later one.
//
// If the term seems to have no record of its own, find believes that only when a
// second try agrees. The first may be wrong in two ways. The backend may have
// reported a failed read as absent, and recovered before that could be noticed.
// Or the term may have got its record, and the earlier one been pruned, between
// the loads of the two.
func (s *store) find(ctx context.Context, from position) (sealedRecord, error) {
	var last sealedRecord
	at := from.inTerm(from.term)
	for firstUse := true; ; {
		found, err := s.inherit(ctx, at)
		if err != nil {
			return found, err
		}
		now, err := s.locate(ctx, at)
		if firstUse && errors.Is(err, errBellWasAbsent) {
			firstUse = false
			continue
		}
		own := found.box != nil && found.under == at
		seenTwice := last.at == at && bytes.Equal(last.box, found.box)
		if err != nil || now == at && (own || seenTwice) {
			return found, err
		}
		at, last = now, found
	}
}

// inherit loads a term's record, or else the newest earlier one of its generation.
func (s *store) inherit(ctx context.Context, at position) (found sealedRecord, err error) {
	for found = (sealedRecord{at: at, under: at}); ; found.under.term-- {
		found.box, err = s.load(ctx, found.under.recordKey())
		if found.box != nil || err != nil || found.under.term == 0 {
			return found, err
		}
	}
}

// locate returns at if its term has not ended, and otherwise a later guess.
func (s *store) locate(ctx context.Context, at position) (position, error) {
	gen, err := s.firstAbsent(ctx, at.gen, func(n uint64) string { return at.inGen(n).genEndKey() })
	if err != nil || gen != at.gen {
		return at.inGen(gen), err
	}
	term, err := s.firstAbsent(ctx, at.term, func(n uint64) string { return at.inTerm(n).termEndKey() })
	if err != nil || term != at.term {
		return at.inTerm(term), err
	}
	return at, s.confirmAbsences(ctx)
}

// firstAbsent returns the first number, from a given one on, whose key is not
// stored. Tombstones have no gaps, so it can search by doubling, then halving.
func (s *store) firstAbsent(ctx context.Context, from uint64, key func(uint64) string) (uint64, error) {
	low, high := from, from // all below low exist
	for bounded := false; !bounded || low < high; {
		probe := high
		if bounded {
			probe = low + (high-low)/2
		}
		value, err := s.load(ctx, key(probe))
		switch {
		case err != nil:
			return 0, err
		case value == nil:
			high, bounded = probe, true
		case bounded:
			low = probe + 1
		default:
			low, high = probe+1, probe+max(1, probe-from)
		}
	}
	return low, nil
}

// write seals v under its position's key.
func (s *store) write(ctx context.Context, v *version) error {
	v.Updated, v.Gateway = time.Now().UTC(), cmp.Or(v.Gateway, s.shared.key.gateway)
	return s.put(ctx, v.at.recordKey(), s.Keys().Seal(v.at.recordKey(), envelope{v.at.rev, v.Record}))
}

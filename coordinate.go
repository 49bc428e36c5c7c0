package mcpoauth

import (
	"context"
	"errors"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Every change to a record is made by its one owner in the cluster: Own, then
// perhaps Save, then Release or Commit. Caddy's Lock keeps contenders apart,
// but nothing relies on it. If two nodes both think that they hold it, at most
// one wins the lease (coordinate_lease.go). If an owner freezes, its term is ended, and
// fencedWrite rejects what it writes when it wakes.

const (
	// takeoverDelay lets an owner that is back from an outage or a pause, and
	// may hold a new token, get in before those who would spend the old one.
	takeoverDelay = 3 * time.Second

	// An unsaved result is tried again at this interval. Once no config uses its
	// storage any more, it is given up after orphanPatience.
	rescueInterval = 200 * time.Millisecond
	orphanPatience = 5 * time.Minute
)

// owner has the right to write one revision of a record. It is the record.Lease.
type owner struct {
	store   *store
	lease   *lease
	version version // as read under the lease, and edited
	leave   func()  // lets this process's next caller in
}

func (s *store) Own(ctx context.Context, id record.ID, edit record.Edit) (record.Lease, record.Record, error) {
	ctx, cancel := record.WithMaxWait(ctx)
	defer cancel()
	edit = unlessNewer(edit)
	v, err := s.readAndEdit(ctx, position{id: id}, edit)
	if err != nil {
		return nil, record.Record{}, err
	}
	// The queue is per generation, so nobody waits behind an owner who has been disconnected.
	leave, err := s.shared.queues.Enter(ctx, v.at.inGen(v.at.gen))
	if err != nil {
		return nil, record.Record{}, err
	}
	o, err := s.acquire(ctx, v.at, edit, nil)
	if err != nil {
		leave()
		return nil, record.Record{}, err
	}
	o.leave = leave
	return o, o.version.Record, nil
}

// unlessNewer refuses what edit would change in a record of a later format.
func unlessNewer(edit record.Edit) record.Edit {
	return func(r *record.Record) error {
		err := edit(r)
		if err == nil && r.Newer() {
			return record.ErrNewer
		}
		return err
	}
}

func (s *store) readAndEdit(ctx context.Context, from position, edit record.Edit) (version, error) {
	v, err := s.read(ctx, from)
	if err == nil {
		err = edit(&v.Record)
	}
	return v, err
}

// acquire contends with other nodes. A caller with an unsaved result passes
// the position that it had to give up.
func (s *store) acquire(ctx context.Context, from position, edit record.Edit, abandoned *position) (*owner, error) {
	c := contender{store: s, begun: time.Now(), abandoned: abandoned}
	defer c.unlock()
	if abandoned != nil {
		c.littered = *abandoned
	}
	for pause := time.Millisecond; ; pause = min(pause*3/2, 100*time.Millisecond) {
		v, err := s.readAndEdit(ctx, from, edit)
		from = v.at
		c.sweep(v.at)
		if err != nil {
			return nil, err
		}
		won, err := c.try(ctx, v.at)
		if err != nil {
			return nil, err
		}
		if won != nil {
			o := &owner{store: s, lease: won}
			if current, err := o.begin(edit); current || err != nil {
				return o, err
			}
			continue
		}
		if !c.wait(ctx, pause) {
			return nil, context.Cause(ctx)
		}
	}
}

// begin reads the record again, now under the lease, and edits it. It reports
// false if the record has moved on to a revision that the lease is not for.
func (o *owner) begin(edit record.Edit) (current bool, err error) {
	at := o.lease.at
	if o.version, err = o.store.read(context.Background(), at); err != nil {
		o.lease.abandon()
		return false, err
	}
	if o.version.at != at {
		o.lease.finish()
		return false, nil
	}
	if !o.lease.valid() {
		o.lease.abandon()
		return false, record.ErrFenced
	}
	if refusal := edit(&o.version.Record); refusal != nil {
		// A revision is leased only once, so the unchanged record needs a new one.
		if o.version, err = o.store.read(context.Background(), at); err != nil || o.version.at != at {
			o.lease.abandon()
		} else {
			_ = o.handOn() // the refusal stands either way
		}
		return true, refusal
	}
	return true, nil
}

// Save gives the lease up after an error. A write that has failed may still
// land, so nothing more may be written in this term.
func (o *owner) Save(r record.Record) error {
	o.version.Record = r
	err := o.fencedWrite()
	if err != nil {
		o.lease.abandon()
		o.leave()
	}
	return err
}

func (o *owner) Release(r record.Record) error {
	defer o.leave()
	o.version.Record = r
	return o.handOn()
}

// handOn writes the record as the next revision, which anyone may then lease.
func (o *owner) handOn() error {
	o.version.at.rev = o.lease.at.rev + 1
	if err := o.fencedWrite(); err != nil {
		o.lease.abandon()
		return err
	}
	o.lease.finish()
	return nil
}

// fencedWrite is the only way in which a record is written. It writes first and
// checks afterwards that the term has not ended. If it has, the write went to a
// key that nobody reads any more, and counts as rejected.
func (o *owner) fencedWrite() error {
	ctx, at := context.Background(), o.lease.at.inTerm(o.lease.at.term)
	if !o.lease.valid() {
		return record.ErrFenced
	}
	if err := o.store.write(ctx, &o.version); err != nil {
		return err
	}
	now, err := o.store.locate(ctx, at)
	switch {
	case err != nil:
		return err
	case now.gen != at.gen:
		return errors.Join(record.ErrEnded, o.store.discard(ctx, at))
	case now != at:
		return record.ErrFenced
	}
	return nil
}

// Commit keeps this process's other callers queued until it returns, so that
// none of them spends the old token meanwhile.
func (o *owner) Commit(merge record.Edit) error {
	defer o.leave()
	s, gen := o.store, o.lease.at.gen
	if err := merge(&o.version.Record); err != nil {
		return errors.Join(err, o.handOn())
	}
	err := o.handOn()
	for lastHope := time.Now().Add(orphanPatience); err != nil && !errors.Is(err, record.ErrEnded); {
		if !s.orphaned() {
			lastHope = time.Now().Add(orphanPatience)
		} else if time.Now().After(lastHope) {
			return err
		}
		var refusal error
		next, failure := s.acquire(context.Background(), o.lease.at, func(r *record.Record) error {
			if refusal = record.ErrEnded; r.Generation == gen {
				refusal = unlessNewer(merge)(r)
			}
			return refusal
		}, &o.lease.at)
		switch err = failure; {
		case err == nil:
			o.lease, o.version = next.lease, next.version
			err = o.handOn()
		case errors.Is(refusal, record.ErrEnded):
			_ = s.discard(context.Background(), o.lease.at) // if this fails, prune removes it
			return refusal
		case refusal != nil:
			return refusal
		default:
			time.Sleep(rescueInterval)
		}
	}
	return err
}

// End writes the generation's tombstone, rings the bell, and deletes the record,
// in that order. A record in an ended generation thus shows that an End has
// failed halfway, and the next one finishes it.
func (s *store) End(ctx context.Context, id record.ID) (none record.Record, err error) {
	found, err := s.find(ctx, position{id: id})
	if err != nil {
		return none, err
	}
	ctx = context.WithoutCancel(ctx)
	if found.box != nil {
		if err := s.put(ctx, found.at.genEndKey(), tombstone); err != nil {
			return none, err
		}
		found.at.gen++
	}
	if found.at.gen == 0 {
		return none, nil
	}
	ended := found.at.inGen(found.at.gen - 1)
	left, err := s.lastIn(ctx, ended) // an owner may have saved newer tokens since find
	if err == nil && left.box == nil && found.box == nil {
		if err = s.confirmAbsences(ctx); err == nil {
			left, err = s.lastIn(ctx, ended) // as in find, an absence has to be seen twice
		}
		if left.box == nil {
			return none, err
		}
	}
	term := left.at.term
	if err == nil {
		err = s.ring(ctx, id.Holder)
	}
	if left.box == nil {
		left = found // an owner whose write was rejected has deleted it already
	}
	last, _ := left.open(s.Keys())
	for t := uint64(0); t <= term && err == nil; t++ {
		err = s.remove(ctx, ended.inTerm(t).recordKey())
	}
	return last.Record, err
}

// lastIn loads the record of a generation's last term.
func (s *store) lastIn(ctx context.Context, gen position) (sealedRecord, error) {
	term, err := s.firstAbsent(ctx, 0, func(n uint64) string { return gen.inTerm(n).termEndKey() })
	if err != nil {
		return sealedRecord{}, err
	}
	return s.inherit(ctx, gen.inTerm(term))
}

// discard removes a record of an ended generation. It rings first, since that
// record may be the only sign of a disconnect that failed halfway.
func (s *store) discard(ctx context.Context, at position) error {
	if err := s.ring(ctx, at.id.Holder); err != nil {
		return err
	}
	return s.remove(ctx, at.recordKey())
}

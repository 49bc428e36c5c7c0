package mcpoauth

import (
	"bytes"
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

	// Any other failed save is tried again this often, within this time.
	saveRetries  = 2
	savePatience = 8 * time.Second
)

// owner has the right to write one revision of a record. It is the record.Lease.
type owner struct {
	store   *store
	lease   *lease
	version version // as read under the lease, and edited
	leave   func()  // lets this process's next caller in
}

// versionEdit is a record.Edit that also sees how the record is stored.
type versionEdit func(*version) error

// unlessNewer refuses what edit would change in a record of a later format.
func unlessNewer(edit record.Edit) versionEdit {
	return func(v *version) error {
		err := edit(&v.Record)
		if err == nil && v.Newer() {
			return record.ErrNewer
		}
		return err
	}
}

func (s *store) Own(ctx context.Context, id record.ID, edit record.Edit) (record.Lease, record.Record, error) {
	ctx, cancel := record.WithMaxWait(ctx)
	defer cancel()
	arrived := time.Now()
	guess, leave, err := s.queueUp(ctx, id, unlessNewer(edit))
	if err != nil {
		return nil, record.Record{}, err
	}
	// If storage has failed the caller ahead, the others need not find that out one by one.
	if ahead := s.shared.failures.Get(guess.queue()); ahead.when.After(arrived) {
		leave()
		return nil, record.Record{}, ahead.err
	}
	o, err := (&contender{store: s}).acquire(ctx, guess, unlessNewer(edit))
	if errors.Is(err, errGaveUp) {
		s.shared.failures.Put(guess.queue(), failure{time.Now(), err})
	}
	if err != nil {
		leave()
		return nil, record.Record{}, err
	}
	s.shared.failures.Remove(guess.queue())
	o.leave = leave
	return o, o.version.Record, nil
}

// failure is an error of storage, and when it came.
type failure struct {
	when time.Time
	err  error
}

func (f failure) Expired() bool { return time.Since(f.when) > record.MaxWait }

// queue is where a process's callers wait for the record. There is one for each
// generation, so nobody waits behind an owner who has been disconnected.
func (seen sighting) queue() position { return seen.at.inGen(seen.at.gen) }

// queueUp waits behind this process's other callers, and returns what the record
// probably is. A guess is enough to go for the lease, since the winner checks it.
// To refuse the edit, or to wait for somebody, takes a real read.
func (s *store) queueUp(ctx context.Context, id record.ID, edit versionEdit) (guess sighting, leave func(), err error) {
	if guess = s.shared.sightings.Get(id); guess.Expired() {
		if guess, err = s.peek(ctx, id); err != nil {
			return guess, nil, err
		}
	}
	if _, err := s.openAndEdit(guess.sealedRecord, edit); err == nil {
		if leave = s.shared.queues.TryEnter(guess.queue()); leave != nil {
			return guess, leave, nil
		}
	}
	if guess, err = s.findShared(ctx, id); err == nil {
		_, err = s.openAndEdit(guess.sealedRecord, edit)
	}
	if err != nil {
		return guess, nil, err
	}
	if leave = s.shared.queues.TryEnter(guess.queue()); leave == nil {
		guess = outdated(guess.at) // those ahead will change it
		leave, err = s.shared.queues.Enter(ctx, guess.queue())
	}
	return guess, leave, err
}

func (s *store) openAndEdit(found sealedRecord, edit versionEdit) (version, error) {
	v, err := s.open(found)
	if err == nil {
		err = edit(&v)
	}
	return v, err
}

// outdated is a guess that says only which term the record has reached.
func outdated(at position) sighting {
	return sighting{sealedRecord: sealedRecord{at: at.inTerm(at.term)}}
}

// editGuess reads the record unless the guess is recent and the edit takes it.
func (s *store) editGuess(ctx context.Context, guess sighting, edit versionEdit) (version, error) {
	if !guess.Expired() {
		if v, err := s.openAndEdit(guess.sealedRecord, edit); err == nil {
			return v, nil
		}
	}
	found, err := s.find(ctx, guess.at)
	if err != nil {
		return version{}, err
	}
	return s.openAndEdit(found, edit)
}

// acquire contends with other nodes. One who has abandoned a lease does not wait for its turn at storage.
func (c *contender) acquire(ctx context.Context, guess sighting, edit versionEdit) (*owner, error) {
	s := c.store
	defer c.unlock()
	defer s.shared.sightings.Remove(guess.at.id)
	attempt := func() (*owner, error) {
		c.turnBegan = time.Now()
		v, err := s.editGuess(ctx, guess, edit)
		c.sweep(v.at)
		if err != nil {
			return nil, err
		}
		guess = outdated(v.at)
		won, current, err := c.try(ctx, v)
		if won == nil {
			return nil, err
		}
		return s.begin(won, v.sealed, current, edit)
	}
	for pause := time.Millisecond; ; pause = min(pause*3/2, 100*time.Millisecond) {
		var o *owner
		var err error
		switch {
		case c.abandoned != nil:
			o, err = attempt()
		case c.tried: // it does not go to the back of a crowd again
			o, err = admitted(ctx, s, guess.at.id, awaiting, attempt)
		default:
			o, err = admitted(ctx, s, guess.at.id, changing, attempt)
		}
		if o != nil || err != nil {
			return o, err
		}
		if !c.wait(ctx, pause) {
			return nil, context.Cause(ctx)
		}
	}
}

// begin edits the record under the lease, after reading it again unless found
// is known to be current. It returns nil if the record has moved on to a
// revision that the lease is not for.
func (s *store) begin(l *lease, found sealedRecord, current bool, edit versionEdit) (o *owner, err error) {
	if !current {
		found, err = s.find(context.Background(), l.at)
	}
	o = &owner{store: s, lease: l}
	if err == nil {
		o.version, err = s.open(found)
	}
	switch {
	case err != nil:
		l.abandon()
		return nil, err
	case o.version.at != l.at:
		l.finish()()
		return nil, nil
	case !l.valid():
		l.abandon()
		return nil, record.ErrFenced
	}
	edited, refusal := s.openAndEdit(found, edit)
	if refusal != nil {
		// A revision is leased only once, so the unchanged record needs a new one.
		_ = o.save(true) // the refusal stands either way
		return nil, refusal
	}
	o.version = edited
	return o, nil
}

func (o *owner) Save(r record.Record) error {
	o.version.Record = r
	err := o.save(false)
	if err != nil {
		o.leave()
	}
	return err
}

func (o *owner) Release(r record.Record) error {
	defer o.leave()
	o.version.Record = r
	return o.save(true)
}

// save is fencedWrite, tried again in a new term if storage fails, unless another
// owner has changed the record meanwhile.
func (o *owner) save(last bool) error {
	before, r := o.version.sealed, o.version.Record
	err := o.fencedWrite(last)
	ctx, cancel := context.WithTimeout(context.Background(), savePatience)
	defer cancel()
	for range saveRetries {
		if !errors.Is(err, record.ErrStorage) {
			break
		}
		written := o.version.sealed
		failure := o.regain(ctx, false, func(v *version) error {
			if !bytes.Equal(v.sealed.box, written.box) && !bytes.Equal(v.sealed.box, before.box) {
				return record.ErrFenced
			}
			before, v.Record = v.sealed, r
			return nil
		})
		switch {
		case errors.Is(failure, errLanded):
			return nil
		case errors.Is(failure, record.ErrEnded):
			return failure
		case failure != nil:
			return err
		}
		err = o.fencedWrite(last)
	}
	return err
}

var errLanded = errors.New("the save that seemed to fail has happened")

// regain gets the record back after a failed save. That write may still land, so
// nothing more may be written at its position: the owner takes over from itself.
func (o *owner) regain(ctx context.Context, holdsToken bool, edit versionEdit) error {
	s, lost := o.store, o.lease.at
	c := contender{store: s, abandoned: &lost, holdsToken: holdsToken, littered: lost}
	next, err := c.acquire(ctx, outdated(lost), func(v *version) error {
		switch {
		case v.at.gen != lost.gen:
			return record.ErrEnded
		case v.at.term == lost.term && v.at.rev > lost.rev: // nobody else could have made that revision
			return errLanded
		}
		return edit(v)
	})
	switch {
	case err == nil:
		o.lease, o.version = next.lease, next.version
	case errors.Is(err, record.ErrEnded):
		_ = s.discard(context.Background(), lost) // if this fails, prune removes it
	}
	return err
}

// fencedWrite is the only way in which a record is written. It writes first and
// checks afterwards that the term has not ended. If it has, the write went to a
// key that nobody reads any more, and counts as rejected.
//
// The last write makes the next revision, which anyone may then lease. After
// that, or after an error, the lease is over.
func (o *owner) fencedWrite(last bool) error {
	s, l, ctx, replaced := o.store, o.lease, context.Background(), o.version.sealed
	if o.version.at = l.at; last {
		o.version.at.rev++
	}
	err := record.ErrFenced
	if l.valid() {
		err = s.write(ctx, &o.version)
	}
	if err != nil {
		l.abandon()
		return err
	}
	if last {
		defer l.finish()()
	}
	if err := s.checkFence(ctx, o.version.sealed.at); err != nil {
		l.abandon()
		return err
	}
	s.sighted(o.version.sealed, nil)
	if replaced.box != nil && !replaced.own() {
		// Its tokens are out of date, and only a tombstone that a failing backend may hide says so.
		_ = s.remove(ctx, replaced.under.recordKey()) // if this fails, prune removes it
	}
	return nil
}

// checkFence sees that a term has not ended. Its record is the witness of that.
func (s *store) checkFence(ctx context.Context, term position) error {
	var now position
	err := retry(ctx, func() (err error) {
		if now, err = s.locate(ctx, term); err != nil || now != term {
			return err
		}
		_, err = s.loadPresent(ctx, term.recordKey())
		return err
	})
	switch {
	case err != nil:
		return err
	case now.gen != term.gen:
		return errors.Join(record.ErrEnded, s.discard(ctx, term))
	case now != term:
		return record.ErrFenced
	}
	return nil
}

// Commit keeps this process's other callers queued until it returns, so that
// none of them spends the old token meanwhile.
func (o *owner) Commit(merge record.Edit) error {
	defer o.leave()
	if err := merge(&o.version.Record); err != nil {
		return errors.Join(err, o.save(true))
	}
	err := o.fencedWrite(true)
	for lastHope := time.Now().Add(orphanPatience); err != nil && !errors.Is(err, record.ErrEnded); {
		if !o.store.orphaned() {
			lastHope = time.Now().Add(orphanPatience)
		} else if time.Now().After(lastHope) {
			return err
		}
		var refusal error
		err = o.regain(context.Background(), true, func(v *version) error {
			refusal = unlessNewer(merge)(v)
			return refusal
		})
		switch {
		case err == nil:
			err = o.fencedWrite(true)
		case errors.Is(err, errLanded):
			return nil
		case refusal != nil && errors.Is(err, refusal):
			return refusal
		case !errors.Is(err, record.ErrEnded):
			time.Sleep(rescueInterval)
		}
	}
	return err
}

func (s *store) End(ctx context.Context, id record.ID) (record.Record, error) {
	defer s.shared.sightings.Remove(id)
	return admitted(ctx, s, id, ending, func() (record.Record, error) { return s.end(ctx, id) })
}

// end writes the generation's tombstone, rings the bell, and deletes the record,
// in that order. A record in an ended generation thus shows that an end has
// failed halfway, and the next one finishes it.
func (s *store) end(ctx context.Context, id record.ID) (none record.Record, err error) {
	found, err := s.find(ctx, position{id: id})
	if err != nil {
		return none, err
	}
	ctx = context.WithoutCancel(ctx)
	if found.box != nil {
		if err := s.put(ctx, found.at.genEndKey(), tombstone()); err != nil {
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
		if err = s.witness(ctx, usualCare.witnesses); err == nil {
			left, err = s.lastIn(ctx, ended) // as in confirm, an absence has to be seen twice
		}
		if left.box == nil {
			return none, err
		}
	}
	term := left.at.term
	if err == nil {
		err = s.Ring(id.Holder)
	}
	if left.box == nil {
		left = found // an owner whose write was rejected has deleted it already
	}
	last, _ := s.open(left)
	for t := uint64(0); t <= term && err == nil; t++ {
		err = s.remove(ctx, ended.inTerm(t).recordKey())
	}
	return last.Record, err
}

// lastIn loads the record of a generation's last term.
func (s *store) lastIn(ctx context.Context, gen position) (sealedRecord, error) {
	term, err := s.firstAbsent(ctx, 0, gen.termEnds)
	if err != nil {
		return sealedRecord{}, err
	}
	return s.inherit(ctx, gen.inTerm(term))
}

// discard removes a record of an ended generation. It rings first, since that
// record may be the only sign of a disconnect that failed halfway.
func (s *store) discard(ctx context.Context, at position) error {
	if err := s.Ring(at.id.Holder); err != nil {
		return err
	}
	return s.remove(ctx, at.recordKey())
}

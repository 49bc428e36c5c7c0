package mcpoauth

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file finds the current version of a record, which takes no lock.
//
// A term is current if its tombstones are absent, but some backends report a
// failed read as absent too. So an absence counts only beside the read of a key
// that exists: the record itself, or else the witnesses.

// care is how much it takes to believe that a term has no record of its own.
type care struct{ witnesses, sightings int }

var (
	usualCare = care{witnesses: 4, sightings: 2}
	greatCare = care{witnesses: len(witnessNames), sightings: 3} // where the absence would sign somebody out
)

func (s *store) Read(ctx context.Context, id record.ID) (record.Record, error) {
	return s.opened(s.findShared(ctx, id))
}

func (s *store) opened(found sighting, err error) (record.Record, error) {
	if err != nil {
		return record.Record{}, err
	}
	v, err := found.open(s.Keys())
	return v.Record, err
}

// findShared is one find for all who ask for the record at about the same time.
func (s *store) findShared(ctx context.Context, id record.ID) (sighting, error) {
	return merged(ctx, s, &s.shared.traffic.reads, id, reading, "", func(ctx context.Context) (sighting, error) {
		found, err := s.find(ctx, position{id: id})
		return s.sighted(found, err), err
	})
}

func (s *store) ReadStamped(ctx context.Context, id record.ID, why record.Purpose) (record.Record, record.Stamp, error) {
	found, err := merged(ctx, s, &s.shared.traffic.reads, id, why, "", func(ctx context.Context) (sighting, error) {
		found, stamp, err := s.findStamped(ctx, id, why)
		seen := s.sighted(found, err)
		seen.stamp = stamp
		return seen, err
	})
	r, err := s.opened(found, err)
	return r, found.stamp, err
}

// findStamped takes the stamp beside the first load. That is early enough, since
// confirm looks at the tombstones and at the record after it.
func (s *store) findStamped(ctx context.Context, id record.ID, why record.Purpose) (found sealedRecord, stamp record.Stamp, err error) {
	takeStamp := s.Stamp
	if s.shared.bell.latest.Load() == nil { // then the bell and the shard would be two reads in a row
		takeStamp = s.RoughStamp
	}
	err = task.Together(
		func() (err error) { stamp, err = takeStamp(ctx, id.Holder); return err },
		func() (err error) { found, err = s.inherit(ctx, position{id: id}); return err },
	)
	if err == nil && why == record.FirstUse {
		found, err = s.confirm(ctx, found, usualCare)
	} else if err == nil {
		found, err = s.confirm(ctx, found, greatCare)
	}
	return found, stamp, err
}

func (s *store) Peek(ctx context.Context, id record.ID) (record.Record, error) {
	return s.opened(s.peek(ctx, id))
}

// peek loads the record where most stay for ever, and searches only if it is not there.
func (s *store) peek(ctx context.Context, id record.ID) (sighting, error) {
	return merged(ctx, s, &s.shared.traffic.reads, id, peeking, "", func(ctx context.Context) (sighting, error) {
		found, err := s.inherit(ctx, position{id: id})
		if err == nil && !found.own() {
			found, err = s.confirm(ctx, found, usualCare)
		}
		return s.sighted(found, err), err
	})
}

// sighting is a record as this node has read or written it.
type sighting struct {
	sealedRecord
	when  time.Time
	stamp record.Stamp // only from ReadStamped
}

// Expired reports that the record has probably changed since, if anyone wants to change it.
func (seen sighting) Expired() bool { return time.Since(seen.when) > 5*time.Second }

// sighted keeps what was found for a moment, as a change often follows a read.
func (s *store) sighted(found sealedRecord, err error) sighting {
	seen := sighting{sealedRecord: found, when: time.Now()}
	if err == nil {
		s.shared.sightings.Put(found.at.id, seen)
	}
	return seen
}

// maxSecondLooks keeps a survey of 50 records within 200 calls.
const maxSecondLooks = 12

// Survey reads the witnesses once for all records, before and after.
func (s *store) Survey(ctx context.Context, ids []record.ID) (records []record.Surveyed, err error) {
	if len(ids) == 0 {
		return nil, nil
	}
	found := make([]sealedRecord, len(ids))
	look := func(i int) error {
		leave, err := s.enter(ctx, lane{why: surveying})
		if err != nil {
			return err
		}
		defer leave()
		latest, err := s.inherit(ctx, position{id: ids[i]})
		if err == nil {
			latest, err = s.catchUp(ctx, latest)
		}
		if found[i].box == nil || latest.box != nil {
			found[i] = latest
		}
		return err
	}
	leave, err := s.shared.traffic.surveys.Enter(ctx, ids[0].Holder)
	if err != nil {
		return nil, err
	}
	defer leave()
	if err = s.witness(ctx, usualCare.witnesses); err == nil {
		err = task.Each(len(ids), look)
	}
	if err == nil {
		err = s.witness(ctx, usualCare.witnesses)
	}
	var missing []int
	for i := range found {
		if !found[i].own() {
			missing = append(missing, i)
		}
	}
	if err == nil && len(missing) <= maxSecondLooks {
		err = task.Each(len(missing), func(n int) error { return look(missing[n]) })
	}
	for _, sealed := range found {
		v, err := sealed.open(s.Keys())
		records = append(records, record.Surveyed{Record: v.Record, Unreadable: err})
	}
	return records, err
}

func (s *store) Generation(ctx context.Context, id record.ID, reached uint64) (record.Generation, error) {
	return merged(ctx, s, &s.shared.traffic.generations, id, watching, fmt.Sprint(reached), func(ctx context.Context) (g record.Generation, err error) {
		at := position{id: id}
		g.Number, err = s.firstAbsent(ctx, reached, at.genEnds)
		if err == nil {
			err = s.witness(ctx, 1)
		}
		if err == nil {
			g.Number, err = s.firstAbsent(ctx, g.Number, at.genEnds)
		}
		if err == nil && g.Number > reached {
			var ended []byte
			ended, err = s.load(ctx, at.genEnds(g.Number-1))
			g.Begun = dateOf(ended)
		}
		return g, err
	})
}

func (p position) genEnds(gen uint64) string   { return p.inGen(gen).genEndKey() }
func (p position) termEnds(term uint64) string { return p.inTerm(term).termEndKey() }

// read returns the current version of a record that is known to have reached from.
func (s *store) read(ctx context.Context, from position) (version, error) {
	found, err := s.find(ctx, from)
	if err != nil {
		return version{}, err
	}
	return found.open(s.Keys())
}

// find is read without opening the record.
func (s *store) find(ctx context.Context, from position) (sealedRecord, error) {
	found, err := s.inherit(ctx, from.inTerm(from.term))
	if err != nil {
		return found, err
	}
	return s.confirm(ctx, found, usualCare)
}

// confirm returns the current record, given one that has just been loaded.
//
// A term's own record is loaded again after its tombstones, as their witness.
// That a term has none must be seen more than once. The backend may have failed
// and recovered before that could be noticed. Or the term may have got its record,
// and the earlier one been deleted, between the loads of the two.
func (s *store) confirm(ctx context.Context, found sealedRecord, c care) (sealedRecord, error) {
	var last sealedRecord
	for sightings := 0; ; {
		var err error
		if found, err = s.catchUp(ctx, found); err != nil {
			return found, err
		}
		if sightings++; !found.same(last) {
			sightings = 1
		}
		switch {
		case sightings == c.sightings:
			return found, nil
		case sightings == 1 && !found.own():
			err = s.witness(ctx, c.witnesses)
		}
		if last = found; err == nil {
			found, err = s.inherit(ctx, found.at)
		}
		if err != nil || found.own() && found.same(last) {
			return found, err
		}
	}
}

func (found sealedRecord) same(other sealedRecord) bool {
	return found.at == other.at && bytes.Equal(found.box, other.box)
}

// catchUp checks that the term of a record that has been loaded has not ended.
// If it has, it tries again in a later one.
func (s *store) catchUp(ctx context.Context, found sealedRecord) (sealedRecord, error) {
	for {
		now, err := s.locate(ctx, found.at)
		if err != nil || now == found.at {
			return found, err
		}
		if found, err = s.inherit(ctx, now); err != nil {
			return found, err
		}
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
	var gen, term uint64
	err := task.Together(
		func() (err error) { gen, err = s.firstAbsent(ctx, at.gen, at.genEnds); return err },
		func() (err error) { term, err = s.firstAbsent(ctx, at.term, at.termEnds); return err },
	)
	if gen != at.gen {
		return at.inGen(gen), err
	}
	return at.inTerm(term), err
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

var errHidden = storageError(errors.New("a key that exists was reported absent"))

// witness shows that the backend can tell absent from failed just now. It reads
// several keys, as a backend that spreads keys over servers may have lost only one.
// Witnesses are stored on first use. A write, unlike a read, cannot hide a failure.
func (s *store) witness(ctx context.Context, n int) error {
	stored := make([]bool, n)
	err := task.Each(n, func(i int) error {
		value, err := s.load(ctx, witnessKey(i))
		if stored[i] = value == nil; err != nil || !stored[i] {
			return err
		}
		return s.put(ctx, witnessKey(i), []byte("here"))
	})
	i := slices.Index(stored, true)
	if err != nil || i < 0 {
		return err
	}
	return retry(ctx, func() error {
		value, err := s.loadOnce(ctx, witnessKey(i))
		if err == nil && value == nil {
			return errHidden
		}
		return err
	})
}

package mcpoauth

import (
	"bytes"
	"context"
	"slices"
	"strconv"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file finds the current version of a record, which takes no lock.
//
// A term is current if its tombstones are absent, but some backends report a
// failed read as absent too. So an absence counts only beside the read of a key
// that exists: the record itself, or else the witnesses.

// care is how much it takes to believe that a term has no record of its own.
type care struct{ witnesses, looks int }

var (
	usualCare = care{witnesses: 4, looks: 2}
	greatCare = care{witnesses: len(witnessNames), looks: 3} // where the absence would sign somebody out
)

func (p position) genEnds(gen uint64) string   { return p.inGen(gen).genEndKey() }
func (p position) termEnds(term uint64) string { return p.inTerm(term).termEndKey() }

// read returns the current version of a record that is known to have reached from.
func (s *store) read(ctx context.Context, from position) (version, error) {
	found, err := s.find(ctx, from)
	if err != nil {
		return version{}, err
	}
	return s.open(found)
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
	for looks := 0; ; {
		closing, working := looks == c.looks-1 && !found.own(), true
		err := task.Together(
			func() (err error) { found, err = s.catchUp(ctx, found); return err },
			func() error { working = !closing || s.working(ctx); return nil },
		)
		if err != nil {
			return found, err
		}
		if looks++; !found.same(last) || !working {
			looks = 1
		}
		switch {
		case looks == c.looks:
			return found, nil
		case looks == 1 && !found.own():
			err = s.witness(ctx, c.witnesses)
		}
		if last = found; err == nil {
			found, err = s.reload(ctx, found)
		}
		if err != nil || found.own() && found.same(last) {
			return found, err
		}
	}
}

// working is the closing witness of an absence. It gets one try, so that it speaks of this very moment.
func (s *store) working(ctx context.Context) bool {
	_, err := s.loadPresent(ctx, witnessKey(0))
	return err == nil
}

// reload loads a term's record again. It asks twice at once for one that was
// missing: where one read in a hundred fails, two failures in a row are not rare.
func (s *store) reload(ctx context.Context, last sealedRecord) (found sealedRecord, err error) {
	if last.own() {
		return s.inherit(ctx, last.at)
	}
	var both [2]sealedRecord
	err = task.Each(len(both), func(i int) (err error) {
		both[i], err = s.inherit(ctx, last.at)
		return err
	})
	if both[0].same(last) {
		return both[1], err
	}
	return both[0], err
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

// witness shows that the backend can tell absent from failed just now. It reads
// several keys, as a backend that spreads keys over servers may have lost only one.
func (s *store) witness(ctx context.Context, n int) error {
	_, err := s.shared.traffic.witnesses.Run(ctx, strconv.Itoa(n), func(begin func()) (any, error) {
		begin()
		return nil, s.readWitnesses(context.Background(), n)
	})
	return err
}

// readWitnesses stores those that are absent, as on first use. A write, unlike a read, cannot hide a failure.
func (s *store) readWitnesses(ctx context.Context, n int) error {
	stored := make([]bool, n)
	err := task.Each(n, func(i int) error {
		value, err := s.load(ctx, witnessKey(i))
		if stored[i] = value == nil; err != nil || !stored[i] {
			return err
		}
		return s.put(ctx, witnessKey(i), []byte(witnessValue))
	})
	i := slices.Index(stored, true)
	if err != nil || i < 0 {
		return err
	}
	return retry(ctx, func() error {
		_, err := s.loadPresent(ctx, witnessKey(i))
		return err
	})
}

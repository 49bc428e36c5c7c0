package mcpoauth

import (
	"context"
	"fmt"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// This file has the ways to read a record. They differ in cost, and in how sure they are.

func (s *store) Read(ctx context.Context, id record.ID) (record.Record, error) {
	return s.opened(s.findShared(ctx, id))
}

func (s *store) opened(found sighting, err error) (record.Record, error) {
	if err != nil {
		return record.Record{}, err
	}
	v, err := s.open(found.sealedRecord)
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

// maxSecondLooks keeps a survey of 50 records within its budget.
const maxSecondLooks = 6

// Survey reads the witnesses once for all records, before and after.
func (s *store) Survey(ctx context.Context, ids []record.ID) (records []record.Surveyed, err error) {
	if len(ids) == 0 {
		return nil, nil
	}
	found := make([]sealedRecord, len(ids))
	for i, id := range ids {
		found[i].at.id = id
	}
	look := func(i int, read func(context.Context, position) (sealedRecord, error)) error {
		leave, err := s.enter(ctx, lane{why: surveying})
		if err != nil {
			return err
		}
		defer leave()
		latest, err := read(ctx, found[i].at)
		if found[i].box == nil || latest.box != nil {
			found[i] = latest
		}
		return err
	}
	waiting, cancel := withPatience(ctx)
	defer cancel()
	leave, err := s.shared.traffic.surveys.Enter(waiting, ids[0].Holder)
	if err != nil {
		return nil, err
	}
	defer leave()
	if err = s.witness(ctx, usualCare.witnesses); err == nil {
		err = task.Each(len(ids), func(i int) error { return look(i, s.firstLook) })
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
		err = task.Each(len(missing), func(n int) error { return look(missing[n], s.secondLook) })
	}
	for _, sealed := range found {
		v, err := s.open(sealed)
		records = append(records, record.Surveyed{Record: v.Record, Unreadable: err})
	}
	return records, err
}

func (s *store) firstLook(ctx context.Context, at position) (sealedRecord, error) {
	found, err := s.inherit(ctx, at)
	if err != nil {
		return found, err
	}
	return s.catchUp(ctx, found)
}

// secondLook is firstLook in one round trip, as nothing has usually changed.
func (s *store) secondLook(ctx context.Context, at position) (found sealedRecord, err error) {
	var now position
	err = task.Together(
		func() (err error) { found, err = s.inherit(ctx, at); return err },
		func() (err error) { now, err = s.locate(ctx, at); return err },
	)
	if err != nil || now == at {
		return found, err
	}
	return s.firstLook(ctx, now)
}

func (s *store) Generation(ctx context.Context, id record.ID, reached uint64) (record.Generation, error) {
	return merged(ctx, s, &s.shared.traffic.generations, id, watching, fmt.Sprint(reached), func(ctx context.Context) (g record.Generation, err error) {
		at := position{id: id}
		g.Number, err = s.firstAbsent(ctx, reached, at.genEnds)
		if err == nil && g.Number == reached { // as in confirm, an absence has to be seen twice
			if err = s.witness(ctx, 1); err == nil {
				g.Number, err = s.firstAbsent(ctx, reached, at.genEnds)
			}
		}
		if err == nil && g.Number > reached {
			var ended []byte
			ended, err = s.load(ctx, at.genEnds(g.Number-1))
			g.Begun = dateOf(ended)
		}
		return g, err
	})
}

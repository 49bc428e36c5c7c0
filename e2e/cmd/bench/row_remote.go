package main

import (
	"errors"
	"fmt"
	"math"
	"time"
)

const (
	roundTrips metric = "Round trips in series"
	bellPolls  metric = "Bell polls"
)

func callsAt(delay time.Duration) metric { return metric(fmt.Sprintf("Calls at %g ms", ms(delay))) }
func timeAt(delay time.Duration) metric  { return metric(fmt.Sprintf("Time at %g ms (ms)", ms(delay))) }

// brisk is the delay of a storage that is remote, but not slow.
func (w *world) brisk() time.Duration { return w.delay / 5 }

func remoteRow(b *bench) {
	delays := []time.Duration{0, b.brisk(), b.delay}
	var calls, times []metric
	for _, delay := range delays {
		calls, times = append(calls, callsAt(delay)), append(times, timeAt(delay))
	}
	var t table
	for _, op := range b.operations() {
		for _, g := range b.builds {
			c := t.add(&contender{name: g.name + ", " + op.name, round: func() sample {
				s := sample{}
				for _, delay := range delays {
					b.onSite(g, func(site *site) { site.cost(op, delay, s) })
				}
				return s
			}})
			t.then(func() {
				var most float64
				for _, m := range calls {
					most = max(most, c.result[m])
				}
				b.atMost("Calls: "+c.name, most, op.calls)
				if op.trips != noBudget {
					b.figureAtMost(roundTrips, c, op.trips)
				}
				if c.result[failures] > 0 {
					b.figureAtMost(failures, c, 0)
				}
			})
		}
	}
	b.interleave(1, t.lines) // storage sets the pace, so the machine's drift does not show
	printTable(t.lines, append(append(calls, times...), roundTrips, bellPolls)...)
	t.judge()
}

// cost adds an operation's figures at one delay to the sample.
func (s *site) cost(op operation, delay time.Duration, figures sample) {
	act := op.prepare(s)
	callsBefore, pollsBefore := s.settle()
	s.slowDown(delay, 0)
	var err error
	took := timeOf(func() { err = act() })
	calls, polls := s.settle()

	if delay == 0 || errors.Is(err, errWrongPerson) {
		s.check(err)
	} else if err != nil {
		s.Logf("%s failed at %s a call: %v", op.name, delay, err)
		figures[failures]++
	}
	figures[callsAt(delay)], figures[timeAt(delay)] = calls-callsBefore, ms(took)
	if delay == s.delay {
		// What is left over after the last whole delay is the time of everything but storage.
		figures[roundTrips], figures[bellPolls] = math.Floor(ms(took)/ms(delay)), polls-pollsBefore
	}
}

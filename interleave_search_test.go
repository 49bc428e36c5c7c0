package mcpoauth

import (
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// simBound is how many moves of each kind a schedule may hold.
type simBound struct {
	switches, faults int
	only             simFault // if set, the one kind of fault
	at               string   // and the end of the keys that it befalls
	soon             bool     // no move comes after a wait
}

// simPlan is a schedule: its moves, by step.
type simPlan []plannedMove

type plannedMove struct {
	step int
	simMove
}

func (p simPlan) choose(index int, step *simStep) *simMove {
	for i, m := range p {
		if m.step == index && slices.Contains(step.moves(), m.simMove) {
			return &p[i].simMove
		}
	}
	return nil
}

func (step *simStep) moves() (moves []simMove) {
	for _, to := range step.others {
		moves = append(moves, simMove{to: to})
	}
	if step.call != nil {
		for _, f := range simFaults[step.call.op] {
			moves = append(moves, simMove{fault: f})
		}
	}
	return moves
}

// footprint is the keys that each node reads and writes, hashed into bits. A
// collision only makes the search try a switch that it could have spared.
type footprint [simLate + 1]struct{ read, written [4]uint64 }

func footprintOf(by int, c *simCall) (f footprint) {
	set, bit := &f[by].written, crc32.ChecksumIEEE([]byte(c.key))%256
	if c.reads() {
		set = &f[by].read
	}
	set[bit/64] = 1 << (bit % 64)
	return f
}

func (f *footprint) add(g footprint) {
	for n := range f {
		for i := range f[n].read {
			f[n].read[i] |= g[n].read[i]
			f[n].written[i] |= g[n].written[i]
		}
	}
}

// conflicts reports whether the order matters between a call and those of other nodes in f.
func (f *footprint) conflicts(by int, c *simCall) bool {
	own := footprintOf(by, c)[by]
	for n, other := range f {
		for i := range own.read {
			if n != by && (own.read[i]&other.written[i]|own.written[i]&(other.read[i]|other.written[i])) != 0 {
				return true
			}
		}
	}
	return false
}

// touched is what a step did to storage or the provider.
func (step *simStep) touched() (f footprint) {
	switch {
	case step.landed != nil:
		return footprintOf(simLate, step.landed)
	case step.call != nil && (step.move == nil || step.move.fault != noFault):
		return footprintOf(step.by, step.call)
	}
	return f
}

func (step *simStep) passesTime() bool { return step.call == nil && step.move == nil }

// simSearch tries every schedule of a scenario within a bound, except those that
// differ from another only in the order of calls that do not conflict.
type simSearch struct {
	t        *testing.T
	scenario *simScenario
	runs     int
}

// explore runs plan and all that add later moves to it. It returns what they
// touch between the plan's last move and the next passing of time.
func (x *simSearch) explore(plan simPlan, left simBound) (later footprint) {
	steps, from := x.scenario.play(x.t, plan.choose), 0
	x.runs++
	if len(plan) > 0 {
		from = plan[len(plan)-1].step + 1
	}
	if slices.ContainsFunc(plan, func(m plannedMove) bool { return m.step >= len(steps) || steps[m.step].move == nil }) {
		x.t.Fatalf("%s does not repeat itself under the schedule %v", x.scenario, plan)
	}
	asleep, end := sleepers(steps)
	for i := len(steps) - 1; i >= from; i-- {
		step := &steps[i]
		if step.passesTime() {
			later = footprint{}
		}
		later.add(step.touched())
		if step.settled || i >= end || left.soon && step.when > 0 {
			continue
		}
		// Putting a call off matters only if another node then touches its key.
		worthwhile := step.call == nil || later.conflicts(step.by, step.call)
		for _, m := range step.moves() {
			rest := left
			if m.fault != noFault && left.only != noFault && (m.fault != left.only || !strings.HasSuffix(step.call.key, left.at)) {
				continue
			} else if m.fault != noFault {
				rest.faults--
			} else if rest.switches--; !worthwhile || asleep[i]&(1<<m.to) != 0 {
				continue
			}
			if rest.faults >= 0 && rest.switches >= 0 {
				later.add(x.explore(append(slices.Clip(plan), plannedMove{i, m}), rest))
			}
		}
	}
	if from > 0 {
		later.add(steps[from-1].touched())
	}
	return later
}

// sleepers returns, for each step, the nodes whose call was put off and has met
// no conflict since. To go back to one would repeat a schedule in which it was
// not put off; from end on, this run does.
func sleepers(steps []simStep) (asleep []uint8, end int) {
	asleep = make([]uint8, len(steps))
	var putOff [simLate]*simCall
	for i := range steps {
		step := &steps[i]
		if step.call != nil && step.move != nil && step.move.fault == noFault {
			putOff[step.by] = step.call
		} else if step.call != nil && putOff[step.by] == step.call {
			return asleep, i
		}
		touched := step.touched()
		for n, c := range putOff {
			if c != nil {
				asleep[i] |= 1 << n
				if step.passesTime() || touched.conflicts(n, c) {
					putOff[n] = nil
				}
			}
		}
	}
	return asleep, len(steps)
}

// randomMoves injects up to three faults. It switches freely, but not for ever:
// where the lock does nothing, that could make all contenders lose every time.
func randomMoves(random *rand.Rand) func(int, *simStep) *simMove {
	faults, switchOdds := random.IntN(4), 2+random.IntN(12)
	return func(index int, step *simStep) *simMove {
		faultOdds := 10
		if step.call != nil && step.call.op == opLoad { // or most faults would hit a waiter's polls
			faultOdds = 60
		}
		switch {
		case step.call != nil && faults > 0 && random.IntN(faultOdds) == 0:
			faults--
			kinds := simFaults[step.call.op]
			return &simMove{fault: kinds[random.IntN(len(kinds))]}
		case len(step.others) > 0 && index < 1000 && random.IntN(switchOdds) == 0:
			return &simMove{to: step.others[random.IntN(len(step.others))]}
		}
		return nil
	}
}

package mcpoauth

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// simFault is what can befall a node at one of its calls.
type simFault string

const (
	noFault     simFault = ""
	faultPause  simFault = "pause"   // the node stops for longer than the bell is fresh
	faultFreeze simFault = "freeze"  // the node stops for longer than a lease
	faultCrash  simFault = "crash"   // the node stops for good, and keeps its locks
	faultFail   simFault = "fail"    // the call fails and does nothing
	faultLanded simFault = "landed"  // the write fails, but has happened
	faultLate   simFault = "late"    // the write fails, and happens later
	faultHang   simFault = "hang"    // the call never returns; a write happens later
	faultAbsent simFault = "absent"  // the node's calls fail until time passes; reads report their keys absent
	faultBlip   simFault = "blip"    // one read fails, and reports its key absent
	faultOutage simFault = "outage"  // storage is down for all nodes, for longer than a lease
	faultStall  simFault = "stall"   // the same, but its calls hang instead of failing
	faultSlow   simFault = "slow"    // the provider takes longer than a lease
	faultHangUp simFault = "hang-up" // the caller leaves
	faultReload simFault = "reload"  // the config is replaced, and its storage client closed

	simLongTime = leaseTime + 5*time.Second
)

// simFaults lists the faults by call. A crash before a read would leave behind
// the same as one before the next write.
var simFaults = map[string][]simFault{
	opLoad:   {faultPause, faultFreeze, faultFail, faultHang, faultAbsent, faultBlip},
	opStore:  {faultPause, faultFreeze, faultCrash, faultFail, faultLanded, faultLate, faultHang, faultOutage, faultStall, faultHangUp, faultReload},
	opDelete: {faultPause, faultFreeze, faultCrash, faultFail, faultLanded, faultLate, faultHang},
	opLock:   {faultPause, faultFreeze, faultCrash, faultFail, faultHangUp},
	opUnlock: {faultPause, faultFreeze, faultCrash, faultFail, faultHang},
	opAsk:    {faultFreeze, faultCrash},
	opHear:   {faultPause, faultFreeze, faultCrash, faultSlow, faultHangUp, faultReload},
}

// simMove departs from the plain schedule, in which a node runs until it has to
// wait, and time passes only when all do. It is a fault or a switch.
type simMove struct {
	fault simFault
	to    int // a node, or simLate
}

const (
	simProbe = 3 // the node that comes by when the others are done
	simLate  = 4 // in place of a node: the oldest write that has yet to land
)

// simStep is one decision of the scheduler.
type simStep struct {
	when    time.Duration
	call    *simCall // next on the plain schedule; nil if that is to let time pass
	by      int
	others  []int // who could go instead
	move    *simMove
	landed  *simCall // the late write, if the move was to it
	settled bool     // nothing is left to choose
}

// simNode is a gateway process.
type simNode struct {
	sim      *simulation
	index    int
	sessions *session.Manager
	store    *store
	tasks    task.Group
	backend  *simBackend
	ctx      context.Context // its caller's
	hangUp   func()

	calls      []*simCall
	running    int            // operations
	seen       map[string]int // the version of each key that it last read or wrote
	stopped    simFault
	until      time.Time
	blind      bool
	faulted    bool
	holdsToken bool // it has asked the provider, and not saved since
}

func (n *simNode) String() string { return simNames[n.index] }

var simNames = [...]string{"A", "B", "C", "probe", "late"}

// next returns the node's oldest call that can be served.
func (n *simNode) next() *simCall {
	now := time.Now()
	for _, c := range n.calls {
		if c.pending() && !now.Before(c.due) && !now.Before(n.until) && n.stopped != faultCrash {
			return c
		}
	}
	return nil
}

// simulation is one run of some nodes on one session, in a synctest bubble.
type simulation struct {
	mu sync.Mutex // the scheduler holds it except while nodes run
	simWorld
	simLedger
	noLock, reversed bool
	nodes            []*simNode
	choose           func(index int, step *simStep) *simMove

	steps     []simStep
	turn      int
	switches  int
	idle      int // how often time has passed since the last write
	downUntil time.Time
	stalls    bool        // until then
	timeOuts  []time.Time // of the calls that hang
	blipped   bool
	begun     time.Time
	settled   bool
	over      chan struct{} // lets go of the calls that hang
}

// simTicks is how far time moves when all wait. A call that is made meanwhile
// is served afterwards, which spares most of the polls of a long wait. The odd
// lengths keep the product's timers from falling due together.
var simTicks = [...]time.Duration{307 * time.Millisecond, 1103 * time.Millisecond, 4001 * time.Millisecond}

const simMaxSteps = 5000

// run schedules calls until the nodes that are not stopped have nothing left to do.
func (s *simulation) run(t *testing.T) {
	for quiet := false; ; {
		s.mu.Unlock()
		synctest.Wait()
		s.mu.Lock()
		if len(s.steps) > simMaxSteps {
			t.Fatalf("promise 6: the nodes never finish\n%s", s.trace())
		}
		step := s.nextStep()
		if step.call == nil && quiet && !s.busy() {
			return
		}
		if !s.settled {
			step.move = s.choose(len(s.steps), &step)
		}
		s.steps = append(s.steps, step)
		switch quiet = false; {
		case step.move != nil && step.move.fault != noFault:
			s.inject(step.call, step.move.fault)
		case step.move != nil && step.move.to == simLate:
			s.steps[len(s.steps)-1].landed = s.land()
		case step.move != nil:
			s.turn, s.switches = step.move.to, s.switches+1
			s.nodes[s.turn].stopped = noFault
		case step.call != nil:
			s.turn = step.by
			s.serve(step.call, noFault)
		default:
			s.tick()
			quiet = true
		}
	}
}

func (s *simulation) nextStep() simStep {
	step := simStep{when: time.Since(s.begun), settled: s.settled}
	for i := range s.nodes {
		n := s.nodes[(s.turn+i)%len(s.nodes)]
		switch c := n.next(); {
		case c == nil:
		case step.call == nil && n.stopped != faultFreeze: // only a switch wakes that early
			step.call, step.by = c, n.index
		default:
			step.others = append(step.others, n.index)
		}
	}
	if len(s.late) > 0 {
		step.others = append(step.others, simLate)
	}
	return step
}

func (s *simulation) busy() bool {
	return slices.ContainsFunc(s.nodes, func(n *simNode) bool {
		return n.stopped == noFault && (n.running > 0 || slices.ContainsFunc(n.calls, (*simCall).pending) || n.tasks.Busy() || n.store != nil && n.store.calls.Busy())
	})
}

// tick lets time pass, but not far beyond the time-out of a call that hangs: a
// long tick would take from its node the margin that the product leaves it.
func (s *simulation) tick() {
	d := simTicks[min(s.idle, len(simTicks)-1)]
	if s.idle++; len(s.timeOuts) > 0 && time.Until(s.timeOuts[0]) < d {
		d, s.idle = time.Until(s.timeOuts[0])+7*time.Millisecond, 0
		s.timeOuts = slices.DeleteFunc(s.timeOuts, time.Now().Add(d).After)
	}
	s.pass(d)
}

func (s *simulation) pass(d time.Duration) {
	s.mu.Unlock()
	time.Sleep(d)
	s.mu.Lock()
	for _, n := range s.nodes {
		n.blind = false
	}
}

// land lets the oldest failed write happen.
func (s *simulation) land() *simCall {
	c := s.late[0]
	s.late = s.late[1:]
	s.write(c)
	return c
}

func (s *simulation) inject(c *simCall, f simFault) {
	n, now := c.node, time.Now()
	s.faults, n.faulted, s.idle = append(s.faults, f), true, 0
	switch f {
	case faultPause:
		n.until = now.Add(record.Freshness + record.Freshness/4)
	case faultFreeze, faultCrash:
		n.stopped, n.until = f, now.Add(leaseTime)
		s.mayReuse = s.mayReuse || n.holdsToken
	case faultOutage, faultStall:
		s.stalls = f == faultStall
		s.downUntil = now.Add(simLongTime)
	case faultSlow:
		c.due = now.Add(simLongTime)
	case faultHang:
		s.timeOuts = append(s.timeOuts, now.Add(storageTimeout))
		s.serve(c, f)
	case faultHangUp:
		n.hangUp()
	case faultReload:
		old, client := n.store, n.backend
		n.configure(old.shared, n.sessions.Memory)
		old.retire()
		client.closed.Store(true)
	default:
		s.serve(c, f)
	}
}

// wake lets the nodes go on that were stopped in the given way.
func (s *simulation) wake(t *testing.T, how simFault) {
	for _, n := range s.nodes {
		if n.stopped == how {
			n.stopped = noFault
			s.run(t)
		}
	}
}

// start runs an operation on a node.
func (n *simNode) start(op func(*simNode)) {
	n.running++
	go func() {
		op(n)
		n.sim.note(func() { n.running-- })
	}()
}

// note lets an operation look at the simulation.
func (s *simulation) note(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *simulation) trace() string {
	var b strings.Builder
	for i, step := range s.steps[:min(len(s.steps), 400)] {
		what := "time passes"
		if c := step.call; c != nil {
			what = fmt.Sprintf("%s %s %s", c.node, c.op, strings.TrimPrefix(path.Base(c.key), "mcp_oauth_"+s.id.String()))
			if c.err != nil {
				what += " (" + c.err.Error() + ")"
			}
		}
		if m := step.move; m != nil && m.fault != noFault {
			what = strings.ToUpper(string(m.fault)) + " at " + what
		} else if m != nil {
			what = "SWITCH to " + simNames[m.to]
		}
		fmt.Fprintf(&b, "%4d %6.1fs %s\n", i, step.when.Seconds(), what)
	}
	return b.String()
}

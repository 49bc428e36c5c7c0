package mcpoauth

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// These tests run the product's own forwarding loop, sessions and store on several
// nodes, over a storage and a provider whose every call waits for a scheduler. Time is simulated.
// docs/clustering.md states the bounds.

var interleaveDeep = flag.Bool("interleave.deep", false, "search many more interleavings")

var simOps = map[string]func(*simNode){
	"request":        (*simNode).request,
	"rejected":       (*simNode).rejected,
	"anonymous":      (*simNode).anonymous,
	"latecomer":      (*simNode).latecomer,
	"rejected-later": (*simNode).rejectedLater,
	"relogin":        (*simNode).relogin,
	"outdated":       (*simNode).outdated,
	"begin":          (*simNode).begin,
	"start-over":     (*simNode).startOver,
	"callback":       (*simNode).callback,
	"stray":          (*simNode).strayCallback,
	"login":          (*simNode).login,
	"disconnect":     (*simNode).disconnect,
	"edit":           (*simNode).edit,
	"read":           (*simNode).read,
	"listen":         (*simNode).listen,
}

// simRow is a start, an operation for each of two nodes, and how far to search.
type simRow struct {
	scenario    string
	usual, deep []simBound
}

func simRows() []simRow {
	usual, deep := []simBound{{switches: 2}, {faults: 1}}, []simBound{{switches: 4}, {switches: 1, faults: 1}}
	lessDeep := []simBound{{switches: 4}, {faults: 1}}
	rows := []simRow{
		{"expired request request", []simBound{{switches: 3}, {faults: 1}}, []simBound{{switches: 6}, {switches: 2, faults: 1}, {faults: 2}}},
		{"orphaned request request", usual, deep},
		{"expired callback login", usual, deep},
		{"expired stray callback", usual, deep},
		{"pending callback disconnect", usual, deep},
		{"half-ended disconnect read", usual, deep},
		{"empty begin begin", usual, deep},
		{"empty begin disconnect", usual, deep},
		{"pending anonymous callback", usual, deep},
		{"empty anonymous login", usual, deep},
		{"awaited anonymous login", usual, deep},
		{"announced anonymous callback", usual, deep},
		{"succeeded request request", []simBound{{faults: 1}}, lessDeep},
		{"valid anonymous relogin", []simBound{{switches: 2}}, lessDeep},
		{"expired request latecomer", []simBound{{faults: 1}}, lessDeep},
		{"lingering rejected-later read", []simBound{{faults: 1}}, lessDeep},
		{"lingering callback read", []simBound{{faults: 1}}, lessDeep},
		{"pending callback disconnect", []simBound{{switches: 1, faults: 1, only: faultAbsent, at: ".ended"}}, nil},
		{"empty anonymous login", []simBound{{switches: 1, faults: 1, only: faultFreeze, at: ".record"}}, nil},
		{"valid request read", []simBound{{faults: 2, only: faultAbsent, at: ".record"}}, nil},
		{"empty edit edit", []simBound{{switches: 1, faults: 1, only: faultBlip, at: ".record"}}, deep},
		{"expired edit edit", []simBound{{switches: 3, faults: 1, only: faultLate, at: ".claim", soon: true}}, nil},
		{"expired edit edit", []simBound{{switches: 2, faults: 1, only: faultLate, at: ".record", soon: true}}, nil},
		{"valid listen disconnect", usual, deep},
		{"valid request login", []simBound{{switches: 2}}, deep},
		{"valid rejected rejected", []simBound{{switches: 2}}, deep},
		{"valid outdated rejected", usual, deep},
		{"expired edit edit", usual, deep},
		{"haunted read edit", usual, deep},
		{"haunted edit edit", []simBound{{switches: 2}}, lessDeep},
	}
	ops := []string{"request", "callback", "start-over", "disconnect"}
	for _, a := range ops {
		for _, b := range ops {
			if a != "request" || b != "request" {
				rows = append(rows,
					simRow{"expired " + a + " " + b, usual, deep},
					simRow{"orphaned " + a + " " + b, []simBound{{switches: 1}}, lessDeep})
			}
		}
	}
	return rows
}

func TestInterleaveTwoNodes(t *testing.T) {
	simSetUp(t)
	total := 0
	for _, row := range simRows() {
		bounds, words := row.usual, strings.Fields(row.scenario)
		if *interleaveDeep {
			bounds = slices.Concat(row.deep, slices.DeleteFunc(slices.Clone(bounds), func(b simBound) bool { return b.only == noFault }))
		} else if simInAHurry() {
			bounds = []simBound{{switches: 1}}
		}
		for _, scenario := range []*simScenario{{}, {noLock: true, reversed: true}, {reversed: true}, {noLock: true}} {
			scenario.start, scenario.ops = words[0], words[1:]
			bounds := bounds
			if scenario.noLock != scenario.reversed { // these two only add the other order
				if bounds = row.usual; !*interleaveDeep {
					continue
				}
			}
			t.Run(scenario.String(), func(t *testing.T) {
				for _, bound := range bounds {
					search := simSearch{t: t, scenario: scenario}
					search.explore(nil, bound)
					t.Logf("%+v: %d schedules", bound, search.runs)
					total += search.runs
				}
			})
		}
	}
	t.Logf("%d schedules in all", total)
}

func TestInterleaveThreeNodes(t *testing.T) {
	simSetUp(t)
	seeds := uint64(2000)
	if *interleaveDeep {
		seeds = 50_000
	} else if simInAHurry() {
		seeds = 300
	}
	starts := []string{"expired", "expired", "valid", "pending", "orphaned", "haunted", "announced", "succeeded", "lingering"}
	ops := append(slices.Sorted(maps.Keys(simOps)), "request", "request", "rejected", "callback")
	for seed := range seeds {
		random := rand.New(rand.NewPCG(seed, 0))
		scenario := &simScenario{start: starts[random.IntN(len(starts))], noLock: random.IntN(2) == 0, reversed: random.IntN(2) == 0}
		for range 3 {
			scenario.ops = append(scenario.ops, ops[random.IntN(len(ops))])
		}
		t.Run("", func(t *testing.T) { scenario.play(t, randomMoves(random)) })
	}
}

// simInAHurry is true under -short, and under -race, which is ten times slower.
func simInAHurry() bool {
	build, _ := debug.ReadBuildInfo()
	return testing.Short() || slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// simWorld is what outlasts a run.
type simWorld struct {
	id      record.ID
	values  map[string]simValue
	version int
	locks   map[string]*simNode
	late    []*simCall
	grants  []simGrant // from 1 on
	age     time.Duration

	connected bool
	pending   int // the grant of the pending login
	deadOwner bool
	halfEnded bool
	haunted   bool
}

var (
	simCatalogs [simProbe + 1]*upstream.Catalog
	simLog      = telemetry.NewLog(zap.NewNop())
	simStarts   map[string]simWorld
)

const simBase = "https://gateway.test"

// simSetUp has the product itself make the worlds that runs start from.
func simSetUp(t *testing.T) {
	// Only one goroutine runs at a time anyway, and hand-overs within a thread are cheap.
	procs, gc := runtime.GOMAXPROCS(1), debug.SetGCPercent(800)
	ctx, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	t.Cleanup(func() {
		cancel()
		runtime.GOMAXPROCS(procs)
		debug.SetGCPercent(gc)
	})
	for i := range simCatalogs {
		h := &Handler{PublicURL: simBase, Servers: []*Server{{Name: "demo", URL: simOrigin + "/mcp", ClientID: "gateway", Issuer: simOrigin}}}
		assert.NoError(t, h.provisionCatalog(ctx))
		simCatalogs[i] = h.catalog
	}
	simStarts = map[string]simWorld{"empty": {
		id:     record.ID{Holder: simAlice.HolderID(), Name: upstream.Target{Server: simCatalogs[0].Servers[0]}.SessionName()},
		grants: make([]simGrant, 1), pending: 1, values: map[string]simValue{}, locks: map[string]*simNode{},
	}}
	derive := func(name, from string, op func(*simNode)) {
		synctest.Test(t, func(t *testing.T) {
			s := (&simScenario{start: from}).simulation()
			s.settled = true
			s.boot(0).start(op)
			s.run(t)
			s.age = time.Since(s.begun) + s.age
			simStarts[name] = s.simWorld
		})
	}
	connect := func(wait time.Duration) func(*simNode) {
		return func(n *simNode) {
			n.login()
			time.Sleep(wait)
			grant := n.connect(true)
			n.sim.note(func() { n.sim.connected, n.sim.pending = true, grant })
		}
	}
	derive("pending", "empty", (*simNode).begin) // a first login
	derive("valid", "empty", connect(0))
	derive("expired", "empty", connect(time.Hour))
	derive("orphaned", "expired", func(n *simNode) { // its owner died a lease ago
		o, _, _ := n.currentStore().Own(n.ctx, n.sim.id, func(*record.Record) error { return nil })
		o.(*owner).lease.abandon()
		n.sim.note(func() { n.sim.deadOwner = true })
		time.Sleep(leaseTime)
	})
	derive("awaited", "empty", (*simNode).anonymous)
	derive("announced", "awaited", (*simNode).begin)
	derive("succeeded", "orphaned", func(n *simNode) { // its record is in a later term
		n.edit()
		n.sim.note(func() { n.sim.deadOwner = false })
	})
	derive("lingering", "orphaned", func(n *simNode) { // and the earlier term's, with a spent token, was never deleted
		s, key := n.sim, position{id: n.sim.id}.recordKey()
		var old simValue
		s.note(func() { old = s.values[key] })
		n.request()
		grant := n.connect(true)
		s.note(func() { s.values[key], s.pending, s.deadOwner = old, grant, false })
	})
	derive("half-ended", "valid", func(n *simNode) { // a disconnect failed after its tombstone
		_ = n.currentStore().put(n.ctx, position{id: n.sim.id}.genEndKey(), tombstone())
		n.sim.note(func() { n.sim.halfEnded = true })
	})
	derive("haunted", "orphaned", func(n *simNode) { // and its last write is still on the way
		s := n.sim
		s.note(func() {
			now := s.current()
			v, ses, key := assert.Must(now.open(simKeys)), now.session(), now.at.recordKey()
			ses.Wanted = []string{"dead"}
			session.Part.Put(&v.Record, ses)
			s.haunted = true
			s.late = []*simCall{{node: n, op: opStore, key: key, value: simKeys.Seal(key, envelope{v.at.rev + 1, v.Record}), base: s.values[key].version}}
		})
	})
}

// simScenario is an operation for each node, all begun at once.
type simScenario struct {
	start  string
	ops    []string
	noLock bool // Lock does nothing

	reversed bool // calls that a node makes side by side are served in the opposite order
}

func (sc *simScenario) String() string {
	lock := "lock"
	if sc.noLock {
		lock = "no-lock"
	}
	if sc.reversed {
		lock += ",reversed"
	}
	return fmt.Sprintf("%s,%s,%s", sc.start, strings.Join(sc.ops, ","), lock)
}

// simulation returns with the scheduler's mutex held.
func (sc *simScenario) simulation() *simulation {
	s := &simulation{simWorld: simStarts[sc.start], noLock: sc.noLock, reversed: sc.reversed, over: make(chan struct{})}
	s.values, s.locks, s.grants = maps.Clone(s.values), maps.Clone(s.locks), slices.Clone(s.grants)
	s.history = []sealedRecord{s.current()}
	for i := range simCatalogs {
		s.nodes = append(s.nodes, &simNode{sim: s, index: i})
	}
	time.Sleep(s.age)
	s.begun = time.Now()
	s.mu.Lock()
	return s
}

func (s *simulation) boot(index int) *simNode {
	n := s.nodes[index]
	n.seen, n.tasks.Exiting = map[string]int{}, caddy.Exiting
	n.ctx, n.hangUp = context.WithCancel(context.Background())
	server := simCatalogs[index].Servers[0]
	server.Transport, server.HTTP.Direct = n, n
	n.configure(newStores(nodeKey{gateway: simBase}), session.NewMemory())
	return n
}

// configure loads a config into a process that has the given state.
func (n *simNode) configure(shared *stores, memory *session.Memory) {
	n.backend = &simBackend{node: n}
	n.store = shared.attach(n.backend, simKeys, zap.NewNop())
	n.store.storage = simGate{n.store.storage, n.backend}
	n.sessions = &session.Manager{Store: n.store, Memory: memory, Catalog: simCatalogs[n.index], Tasks: &n.tasks, Log: simLog}
}

// play runs the scenario once, and fails the test if a promise is broken. The
// bubble fails it if a goroutine is left.
func (sc *simScenario) play(t *testing.T, choose func(int, *simStep) *simMove) []simStep {
	var s *simulation
	synctest.Test(t, func(t *testing.T) {
		s = sc.simulation()
		s.choose = choose
		for i, op := range sc.ops {
			if op == "callback" || op == "login" {
				s.callbacks++
			}
			s.boot(i).start(simOps[op])
		}
		for s.run(t); len(s.late) > 0 || slices.ContainsFunc(s.nodes, func(n *simNode) bool { return n.stopped == faultFreeze }); {
			for len(s.late) > 0 {
				s.land()
			}
			s.wake(t, faultFreeze)
		}
		s.settled = true
		s.checkOutcome()
		s.checkLeftovers()
		if len(s.faults) > 0 { // whatever is left must not block the session
			s.boot(simProbe).start((*simNode).edit)
			s.run(t)
		}
		// A crashed node's goroutines have to end, so it is in truth frozen until now.
		if s.suffered(faultCrash) {
			s.wake(t, faultCrash)
			s.checkOutcome()
		}
		close(s.over)
		clear(s.locks) // a request for a lock is never withdrawn, so those that a fault has left must expire
		s.run(t)
		s.pass(time.Minute)
	})
	if s.broken != nil {
		t.Fatalf("%s with %v breaks %s\n%s", sc, s.faults, strings.Join(s.broken, "\nand "), s.trace())
	}
	return s.steps
}

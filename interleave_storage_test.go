package mcpoauth

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/certmagic"
)

// simCall is a call to storage or to the provider, waiting for its turn.
type simCall struct {
	node    *simNode
	op, key string
	value   []byte
	ctx     context.Context
	via     *simBackend
	effect  func() // what it does at the provider or in storage
	hangs   bool

	issued  int       // the step at which it was made
	base    int       // the version of key that its node had last seen
	due     time.Time // of a slow call
	waiting bool      // for a lock that is held

	err  error
	done chan struct{}
}

const (
	opLoad   = "load"
	opStore  = "store"
	opDelete = "delete"
	opLock   = "lock"
	opUnlock = "unlock"
	opAsk    = "ask"  // a request reaches the provider
	opHear   = "hear" // its reply reaches the node
)

// reads counts a witness's write too, which changes nothing.
func (c *simCall) reads() bool    { return c.op == opLoad || c.op == opHear || c.witness() }
func (c *simCall) witness() bool  { return strings.Contains(c.key, "/witnesses/") }
func (c *simCall) provider() bool { return c.op == opAsk || c.op == opHear }

// pending is false for a request for a lock that is held.
func (c *simCall) pending() bool { return !c.waiting || c.node.sim.locks[c.key] == nil }

var errSimFault = errors.New("injected fault")

// A storage call passes three layers: a simGate, the product's limitedStorage,
// and a simBackend.
//
// The gate holds the call until the scheduler serves it. It stands in front of
// the time limits because it is also where a node is frozen, and a frozen node
// notices no time-out.
type simGate struct {
	certmagic.Storage
	backend *simBackend
}

type simCallKey struct{}

func (g simGate) pass(ctx context.Context, op, key string, value []byte) context.Context {
	c := &simCall{op: op, key: key, value: value, ctx: ctx, via: g.backend}
	if n := g.backend.node; !n.sim.noLock || op != opLock && op != opUnlock {
		n.await(c)
	}
	return context.WithValue(ctx, simCallKey{}, c)
}

func (g simGate) Load(ctx context.Context, key string) ([]byte, error) {
	return g.Storage.Load(g.pass(ctx, opLoad, key, nil), key)
}

func (g simGate) Store(ctx context.Context, key string, value []byte) error {
	return g.Storage.Store(g.pass(ctx, opStore, key, value), key, value)
}

func (g simGate) Delete(ctx context.Context, key string) error {
	return g.Storage.Delete(g.pass(ctx, opDelete, key, nil), key)
}

// Exists only asks whether an unlock has left a key.
func (simGate) Exists(context.Context, string) bool { return false }

func (g simGate) Lock(ctx context.Context, name string) error {
	return g.Storage.Lock(g.pass(ctx, opLock, name, nil), name)
}

func (g simGate) Unlock(ctx context.Context, name string) error {
	return g.Storage.Unlock(g.pass(ctx, opUnlock, name, nil), name)
}

// simBackend is one config's client of the simulated storage. It does what the
// scheduler has decided for a call, and ignores deadlines, as file storage does.
type simBackend struct {
	certmagic.Storage // the request path needs no more than the methods below
	node              *simNode
	closed            atomic.Bool
}

func (b *simBackend) do(ctx context.Context) ([]byte, error) {
	c := ctx.Value(simCallKey{}).(*simCall)
	if c.effect != nil {
		b.node.sim.note(c.effect)
	}
	if c.hangs {
		<-b.node.sim.over
	}
	return c.value, c.err
}

func (b *simBackend) change(ctx context.Context) error {
	_, err := b.do(ctx)
	return err
}

func (b *simBackend) Load(ctx context.Context, _ string) ([]byte, error)  { return b.do(ctx) }
func (b *simBackend) Store(ctx context.Context, _ string, _ []byte) error { return b.change(ctx) }
func (b *simBackend) Delete(ctx context.Context, _ string) error          { return b.change(ctx) }
func (b *simBackend) Lock(ctx context.Context, _ string) error            { return b.change(ctx) }
func (b *simBackend) Unlock(ctx context.Context, _ string) error          { return b.change(ctx) }

// await hands a call to the scheduler. A node's calls are served in the order
// of the steps that caused them, whichever goroutine got here first.
func (n *simNode) await(c *simCall) *simCall {
	s := n.sim
	s.mu.Lock()
	c.node, c.issued, c.base, c.done = n, len(s.steps), n.seen[c.key], make(chan struct{})
	if c.op == opAsk && c.key == simTokenPath {
		n.holdsToken = true
	}
	at := slices.IndexFunc(n.calls, func(other *simCall) bool {
		return other.issued == c.issued && other.op+other.key > c.op+c.key != s.reversed
	})
	if at < 0 {
		at = len(n.calls)
	}
	n.calls = slices.Insert(n.calls, at, c)
	s.mu.Unlock()
	<-c.done
	return c
}

// serve decides what becomes of a call, and lets its goroutine go on.
func (s *simulation) serve(c *simCall, f simFault) {
	n := c.node
	switch {
	case c.provider():
		if c.ctx.Err() == context.Canceled { //nolint:errorlint // a context returns it bare
			c.err = context.Canceled
		} else if c.op == opAsk {
			c.effect()
		}
	case c.ctx.Err() == context.Canceled: //nolint:errorlint // as above
		c.err = context.Canceled
	case f == faultLate || f == faultHang:
		if c.hangs, c.err = f == faultHang, errSimFault; c.op == opStore || c.op == opDelete {
			c.effect = func() { s.late = append(s.late, c) }
		}
	case f == faultAbsent || n.blind:
		if n.blind, c.err = true, errSimFault; c.op == opLoad {
			c.err = fs.ErrNotExist
		}
	case f == faultBlip && s.mayHide(c.key):
		s.blipped, c.err = true, fs.ErrNotExist
	case s.stalls && time.Now().Before(s.downUntil) && c.op != opLock:
		c.hangs, c.err, s.timeOuts = true, errSimFault, append(s.timeOuts, time.Now().Add(storageTimeout))
	case f == faultFail || f == faultBlip || c.via.closed.Load() || time.Now().Before(s.downUntil):
		c.err = errSimFault
	case c.op == opLoad:
		v, ok := s.values[c.key]
		if c.value, n.seen[c.key] = v.data, v.version; !ok {
			c.err = fs.ErrNotExist
		}
	case c.op == opLock:
		if c.waiting = s.locks[c.key] != nil; c.waiting {
			return
		}
		c.effect = func() { s.locks[c.key] = n }
	case c.op == opUnlock:
		c.effect = func() { delete(s.locks, c.key) }
	default:
		c.effect = func() {
			s.write(c)
			n.seen[c.key] = s.values[c.key].version
		}
		if f == faultLanded {
			c.err = errSimFault
		}
	}
	n.calls = slices.DeleteFunc(n.calls, func(other *simCall) bool { return other == c })
	close(c.done)
}

// mayHide leaves out the false absences that nothing could tell from true ones:
// a second one, and that of a tombstone or lease between two good calls.
func (s *simulation) mayHide(key string) bool {
	fence := strings.HasSuffix(key, ".ended") || strings.HasSuffix(key, ".lease")
	return !s.blipped && (!fence || s.values[key].data == nil)
}

type simValue struct {
	data    []byte
	version int
}

func (s *simulation) write(c *simCall) {
	if c.op == opDelete {
		delete(s.values, c.key)
	} else {
		if strings.HasSuffix(c.key, ".record") {
			s.checkSave(c)
		}
		s.version++
		s.values[c.key] = simValue{c.value, s.version}
	}
	if strings.HasSuffix(c.key, ".record") || strings.HasSuffix(c.key, ".ended") {
		s.history = append(s.history, s.current())
	}
	if !strings.HasSuffix(c.key, ".lease") && !c.witness() { // those are written while all wait
		s.idle = 0
	}
}

// current finds the session's record the slow and obvious way.
func (s *simulation) current() sealedRecord {
	has := func(key string) bool { return s.values[key].data != nil }
	at := position{id: s.id}
	for has(at.genEndKey()) {
		at.gen++
	}
	for has(at.termEndKey()) {
		at.term++
	}
	under := at
	for under.term > 0 && !has(under.recordKey()) {
		under.term--
	}
	return sealedRecord{at: at, under: under, box: s.values[under.recordKey()].data}
}

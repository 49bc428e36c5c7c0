package main

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

const connections = 32

// load is a closed loop: each client sends its next request when it has a reply. The callers take
// turns, carrying on from one round to the next.
type load struct {
	to      *proxy
	clients []*client
	callers []caller
	pause   time.Duration // after each reply
	turn    atomic.Int64

	// meanwhile, if set, runs beside the load until its context ends.
	meanwhile func(context.Context) error
}

func (b *bench) newLoad(to *proxy, w work, clients int, callers ...caller) *load {
	l := &load{to: to, callers: callers}
	for range clients {
		c := newClient(to, w)
		b.Cleanup(c.close)
		l.clients = append(l.clients, c)
	}
	return l
}

// outcome holds the time of every right reply, and counts the rest.
type outcome struct {
	mu     sync.Mutex
	times  []time.Duration
	failed int
	err    error // the first, or the worst

	elapsed time.Duration
}

func (o *outcome) add(took time.Duration, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case err == nil:
		o.times = append(o.times, took)
		return
	case errors.Is(err, errWrongPerson):
		o.err = err
	}
	o.failed, o.err = o.failed+1, cmp.Or(o.err, err)
}

// tolerate logs failures, which a target then judges.
func (b *bench) tolerate(o *outcome) {
	if errors.Is(o.err, errWrongPerson) {
		b.check(o.err)
	} else if o.err != nil {
		b.Logf("%d requests failed: %v", o.failed, o.err)
	}
}

// connect opens new connections before the clock starts: a proxy may have closed idle ones.
func (l *load) connect() (err error) {
	for _, c := range l.clients {
		c.close()
		err = cmp.Or(err, c.dial())
	}
	return err
}

// run sends requests until ctx ends or, if limit is not zero, that many have been sent.
func (l *load) run(ctx context.Context, limit int) *outcome {
	o, first := new(outcome), l.turn.Load()
	ctx, cancel := context.WithCancel(ctx)
	var clients, beside sync.WaitGroup
	if l.meanwhile != nil {
		beside.Go(func() {
			if err := l.meanwhile(ctx); err != nil {
				o.add(0, err)
			}
		})
	}
	begun := time.Now()
	for _, c := range l.clients {
		clients.Go(func() {
			for more := true; more; more = ctx.Err() == nil {
				turn := l.turn.Add(1) - 1
				if limit > 0 && turn-first >= int64(limit) {
					return
				}
				o.add(c.call(l.callers[turn%int64(len(l.callers))]))
				time.Sleep(l.pause)
			}
		})
	}
	clients.Wait()
	o.elapsed = time.Since(begun)
	cancel()
	beside.Wait()
	return o
}

// pass sends one request for each caller.
func (b *bench) pass(l *load) {
	b.check(l.connect())
	b.check(l.run(context.Background(), len(l.callers)).err)
}

// burst has every client of the loads send one request, all at once. Call connect first.
func burst(loads ...*load) *outcome {
	o, begun := new(outcome), time.Now()
	var clients sync.WaitGroup
	for _, l := range loads {
		for i, c := range l.clients {
			clients.Go(func() { o.add(c.call(l.callers[i%len(l.callers)])) })
		}
	}
	clients.Wait()
	o.elapsed = time.Since(begun)
	return o
}

// timed measures one round of a load.
func (b *bench) timed(l *load) sample {
	b.check(l.connect())
	ctx, cancel := context.WithTimeout(context.Background(), b.round)
	defer cancel()
	return b.measure(ctx, l)
}

// measure runs a connected load until ctx ends. Only a peer may fail a request, and only seldom.
func (b *bench) measure(ctx context.Context, l *load) sample {
	p := l.to
	calls, cpu := b.storageCalls(p).Calls, b.cpu(p)
	o := l.run(ctx, 0)
	cpu, calls = b.cpu(p)-cpu, b.storageCalls(p).Calls-calls
	count := float64(len(o.times))
	if o.err != nil && (!p.peer || errors.Is(o.err, errWrongPerson) || o.failed > 1+len(o.times)/20) {
		b.Fatalf("%s failed %d of %d requests: %v", p.name, o.failed, o.failed+len(o.times), o.err)
	}
	s := sample{rate: count / o.elapsed.Seconds(), p50: ms(quantile(o.times, 0.5)), p99: ms(quantile(o.times, 0.99))}
	if p.process != nil {
		s[cpuEach], s[resident] = float64(cpu.Microseconds())/count, b.resident(p)/(1<<20)
	}
	if p.counted {
		s[callRate] = calls / o.elapsed.Seconds()
	}
	if o.failed > 0 {
		b.Logf("%s failed %d requests: %v", p.name, o.failed, o.err)
		s[failures] = float64(o.failed)
	}
	return s
}

// loaded is the contender whose rounds are l.
func (b *bench) loaded(name string, l *load) *contender {
	return &contender{name: name, proxy: l.to, round: func() sample { return b.timed(l) }}
}

package main

import (
	"context"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	slowest   metric = "Slowest (ms)"
	refreshes metric = "Refreshes"

	shortLife = 2 * time.Second
)

// shortenTokens has the provider say that new tokens last for shortLife. They stay good for longer,
// so that a request that was held up is not rejected as well.
func (b *bench) shortenTokens() { b.Cleanup(b.claimLifetime(shortLife)) }

func (w *world) claimLifetime(life time.Duration) (undo func()) {
	return w.provider.Intercept(testbed.TokenPath, testbed.EditJSON(func(doc map[string]any) { doc["expires_in"] = life.Seconds() }))
}

// expiring is a burst of requests whose tokens have run out.
type expiring struct {
	loads []*load
	due   time.Time
}

func expiringNow(loads ...*load) *expiring { return &expiring{loads, time.Now().Add(shortLife)} }

// await returns when the burst is ready to be sent.
func (b *bench) await(e *expiring) {
	time.Sleep(time.Until(e.due))
	for _, l := range e.loads {
		b.check(l.connect())
	}
}

func (e *expiring) send() *outcome {
	o := burst(e.loads...)
	e.due = time.Now().Add(shortLife)
	return o
}

// refreshed sends a burst, and adds its figures to those that meanwhile takes before it is over.
func (b *bench) refreshed(e *expiring, meanwhile func(context.Context) sample) sample {
	b.await(e)
	before := b.provider.Counts().Refreshes
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan *outcome, 1)
	go func() {
		defer cancel()
		done <- e.send()
	}()
	s := meanwhile(ctx)
	o := <-done
	s[slowest], s[failures], s[refreshes] = ms(o.elapsed), float64(o.failed), float64(b.provider.Counts().Refreshes-before)
	if s[refreshes] == 0 {
		b.Fatalf("no token was refreshed: %v", o.err)
	}
	b.tolerate(o)
	return s
}

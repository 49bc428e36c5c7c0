package upgrade

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// beginCalls has each account call each node, all at once. The result waits until all are served.
func (w *world) beginCalls(accounts []account, nodes ...*node) (wait func()) {
	var calls sync.WaitGroup
	for _, a := range accounts {
		for _, n := range nodes {
			calls.Go(func() {
				if err := a.servedBy(n); err != nil {
					w.Error(err)
				}
			})
		}
	}
	w.Cleanup(calls.Wait) // no call may report to a test that has ended
	return func() {
		if calls.Wait(); w.Failed() {
			w.FailNow()
		}
	}
}

func TestNodeWaitsForTheOthersRefresh(t *testing.T) {
	const waits = "lease_waits_total"
	onMixedClusters(t, func(w *world) {
		alice := []account{w.person("alice").account("demo").connect()}
		w.beginCalls(alice, w.serving, w.other)() // now both have the token cached
		waitsBefore := w.metric(w.other, waits)

		w.provider.ExpireAccessTokens()
		gate := w.provider.Hold(testbed.TokenPath, testbed.After)
		defer gate.Release()
		w.expectAtProvider(testbed.Counts{Refreshes: 1}, func() {
			owner := w.beginCalls(alice, w.serving)
			rig.Await(w, "the refresh to reach the provider", gate.Arrived)
			waiter := w.beginCalls(alice, w.other)
			rig.Eventually(w, func() error {
				w.equal("spent tokens sent", w.provider.Counts().Reuses, 0)
				if w.metric(w.other, waits) == waitsBefore {
					return fmt.Errorf("the other node does not see the lease: %s is still %d", waits, waitsBefore)
				}
				return nil
			})
			gate.Release()
			owner()
			waiter()
		})

		w.handOver()
		w.expectKept(alice...)
	})
}

func TestLoadWithRejectedTokens(t *testing.T) {
	onMixedClusters(t, func(w *world) { w.expectNoReuseUnderLoad(w.provider.ExpireAccessTokens) })
}

func TestLoadWithExpiringTokens(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		// The server goes on accepting them, so that a slow machine cannot make a new token fail.
		w.provider.Intercept(testbed.TokenPath, testbed.EditJSON(func(reply map[string]any) { reply["expires_in"] = 1 }))
		w.expectNoReuseUnderLoad(func() { time.Sleep(time.Second) })
	})
}

// expectNoReuseUnderLoad sends rounds of calls, and ends everyone's token before each round.
func (w *world) expectNoReuseUnderLoad(endTokens func()) {
	var accounts []account
	for i := range 8 {
		accounts = append(accounts, w.person(fmt.Sprint("person", i)).account("demo").connect())
	}
	w.provider.Intercept(testbed.TokenPath, testbed.Delay(testbed.After, 50*time.Millisecond)) // for a second sender to fall into

	// Each node also has a round to itself, since the faster one might win every race.
	a, b := w.serving, w.other
	race := []*node{a, b, a, b, a, b}
	for _, nodes := range [][]*node{race, {a, a}, race, race, {b, b}, race, race} {
		// Both nodes first catch up. If the released version is two rejected tokens behind,
		// and another call refreshes meanwhile, it gives up and answers with the connect link.
		w.beginCalls(accounts, a, b)()
		endTokens()
		w.beginCalls(accounts, nodes...)()
	}

	w.equal("spent tokens sent", w.provider.Counts().Reuses, 0)
	for _, n := range []*node{a, b} {
		if w.metric(n, `refreshes_total{outcome="ok",server="demo"}`) == 0 {
			w.Fatalf("the node on %s made no refresh", n.site)
		}
	}
}

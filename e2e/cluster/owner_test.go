package cluster

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// outwait has callers on all nodes but the first wait for that one's lease to run out.
func (p *person) outwait() *job[[]outcome] {
	return begin(p.c, func() []outcome { return atOnce(p.c.nodes[1:], 20, p.insist) })
}

// expectLoginLost is the outcome that no protocol can prevent: the provider has rotated the token,
// and the only node that knows is gone. The spent token is tried once, and callers are told what to do.
func (p *person) expectLoginLost() {
	p.c.Helper()
	for _, got := range p.outwait().wait() {
		if !got.asksToConnect() {
			p.c.Fatalf("got %v, want the connect link", got)
		}
	}
	p.c.equal("spent tokens sent", p.c.provider.Counts().Reuses, 1)
}

func TestOwnerKilledBeforeProviderActs(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		alice, bob := c.connected("alice"), c.connected("bob")
		alice.stallRefresh(c.nodes[0], testbed.Before)
		c.nodes[0].Kill()

		waiters := alice.outwait()
		bob.expectServed(c.nodes[1:]...)
		waiters.expectRunning()
		for _, got := range waiters.wait() {
			alice.expect(got)
		}
		c.check(c.nodes[0].Start())
		c.expectKept(alice, 3) // the dead owner's, its successor's and bob's
	})
}

func TestOwnerKilledAfterProviderActs(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		alice := c.connected("alice")
		alice.stallRefresh(c.nodes[0], testbed.After)
		c.nodes[0].Kill()

		alice.expectLoginLost()
		c.check(c.nodes[0].Start())
		alice.connect(c.nodes[0])
		c.expectKept(alice, 2)
	})
}

func TestOwnerKilledAfterSaving(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice := c.connected("alice")
		c.provider.ExpireAccessTokens()
		alice.expectServed(c.nodes[0])
		c.nodes[0].Kill()

		alice.expectServed(c.nodes[1])
		c.check(c.nodes[0].Start())
		c.expectKept(alice, 1)
		c.equal("takeovers", c.total("lease_takeovers_total"), 0)
	})
}

func TestOwnerFrozenWithinItsLease(t *testing.T) {
	moments := map[string]testbed.Moment{"before provider acts": testbed.Before, "after provider acts": testbed.After}
	onClustersWith(t, 2, moments, func(c *cluster, when testbed.Moment) {
		alice := c.connected("alice")
		gate, call := alice.stallRefresh(c.nodes[0], when)
		c.check(c.nodes[0].Pause())
		gate.release()

		waiters := alice.outwait()
		time.Sleep(13 * time.Second) // file storage gives a silent holder's lock away after ten
		c.check(c.nodes[0].Resume())
		for _, got := range append(waiters.wait(), call.wait()) {
			alice.expect(got)
		}
		c.expectKept(alice, 1)
	})
}

func TestOwnerFrozenPastItsLeaseSavesItsToken(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice := c.connected("alice")
		gate, call := alice.stallRefresh(c.nodes[0], testbed.After)
		c.check(c.nodes[0].Pause())
		gate.release()

		time.Sleep(lease + moment)
		c.check(c.nodes[0].Resume())
		alice.expect(call.wait())
		c.equal("takeovers", c.total("lease_takeovers_total"), 1)
		c.expectKept(alice, 1)
	})
}

func TestReplacedOwnerCannotClearTokens(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		alice := c.connected("alice")
		// This lies behind the gate, so the owner's request is the second to get here.
		var seen atomic.Int64
		c.provider.Intercept(testbed.TokenPath, testbed.Respond(http.StatusBadRequest, `{"error":"invalid_grant"}`).
			When(func(*http.Request) bool { return seen.Add(1) == 2 }))
		gate, call := alice.stallRefresh(c.nodes[0], testbed.Before)
		c.check(c.nodes[0].Pause())
		for _, got := range alice.outwait().wait() {
			alice.expect(got)
		}

		gate.release()
		alice.resumeReplacedOwner(call)
		c.expectKept(alice, 2)
	})
}

func TestReplacedOwnerCannotOverwriteNewLogin(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		alice := c.connected("alice")
		gate, call := alice.stallRefresh(c.nodes[0], testbed.After)
		c.check(c.nodes[0].Pause())
		gate.release()
		alice.expectLoginLost()

		again := alice.as("alice again")
		again.connect(c.nodes[1])
		again.resumeReplacedOwner(call)
		c.expectKept(again, 2)
	})
}

// resumeReplacedOwner returns when the first node has done what it will with its stale result.
func (p *person) resumeReplacedOwner(call *job[outcome]) {
	p.c.Helper()
	p.c.check(p.c.nodes[0].Resume())
	if got := call.wait(); !got.asksToRetry() { // its time may have run out meanwhile
		p.expect(got)
	}
	time.Sleep(moment)
	p.c.check(p.c.nodes[0].Restart()) // so that it reads the storage, not its cache
}

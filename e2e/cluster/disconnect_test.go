package cluster

import (
	"net/http"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// refuseRevocation leaves it to the gateway alone to make a disconnect hold.
func (c *cluster) refuseRevocation() {
	c.provider.Intercept(testbed.RevokePath, testbed.Respond(http.StatusServiceUnavailable, ""))
}

// disconnectAt names the node that disconnects, when the first is the owner.
var disconnectAt = map[string]int{"on the owner": 0, "on another node": 1}

func TestDisconnectDuringRefresh(t *testing.T) {
	onClustersWith(t, 2, disconnectAt, func(c *cluster, at int) {
		c.refuseRevocation()
		alice := c.connected("alice")
		gate, owner := alice.stallRefresh(c.nodes[0], testbed.After)
		waiter := alice.beginCall(c.nodes[1])

		alice.disconnect(c.nodes[at])
		owner.expectRunning()
		if got := waiter.wait(); !got.asksToConnect() {
			c.Fatalf("the waiter got %v, want the connect link", got)
		}
		alice.expectNotConnected(c.nodes...)

		gate.release()
		if got := owner.wait(); !got.asksToConnect() {
			c.Fatalf("the owner's caller got %v, want the connect link", got)
		}
		alice.expectNotConnected(c.nodes...)
		alice.connect(c.nodes[1])
		c.expectKept(alice, 1)
	})
}

func TestDisconnectDuringCallback(t *testing.T) {
	onClustersWith(t, 2, disconnectAt, func(c *cluster, at int) {
		c.refuseRevocation()
		alice := c.person("alice")
		gate, visit := alice.stallCallback(c.nodes[0])

		alice.disconnect(c.nodes[at])
		visit.expectRunning()
		gate.release()
		c.equal("the callback's status", visit.wait().status(), http.StatusGone)
		alice.expectNotConnected(c.nodes...)
		if len(c.provider.Requests(testbed.RevokePath)) == 0 {
			c.Fatal("the provider was not asked to revoke the late token")
		}
	})
}

func TestNewLoginDoesNotWaitForDisconnectedOwner(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.refuseRevocation()
		alice := c.connected("alice")
		gate, call := alice.stallRefresh(c.nodes[0], testbed.After)

		alice.disconnect(c.nodes[1])
		again := alice.as("alice again")
		again.connect(c.nodes[0])
		again.expectServed(c.nodes...)
		call.expectRunning()

		gate.release()
		again.expect(call.wait())
		c.expectKept(again, 1)
	})
}

func TestDisconnectDoesNotWaitForFrozenOwner(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.refuseRevocation()
		alice := c.connected("alice")
		gate, call := alice.stallRefresh(c.nodes[0], testbed.After)
		c.check(c.nodes[0].Pause())
		gate.release()

		alice.disconnect(c.nodes[1])
		again := alice.as("alice again")
		again.connect(c.nodes[1])
		c.equal("waits for a lease", c.nodes[1].metric("lease_waits_total"), 0)

		again.resumeReplacedOwner(call)
		c.expectKept(again, 1)
	})
}

func TestDisconnectReachesEveryNode(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		c.refuseRevocation()
		alice, bob := c.connected("alice"), c.connected("bob")
		var hers, his []*stream
		for _, n := range c.nodes {
			hers, his = append(hers, alice.listen(n), alice.subscribe(n)), append(his, bob.listen(n))
		}

		alice.disconnect(c.nodes[0])
		alice.expectNotConnected(c.nodes[2], c.nodes[1], c.nodes[0])
		for _, s := range hers {
			s.expectClosed()
		}
		time.Sleep(moment)
		for _, s := range his {
			s.expectOpen()
		}
		c.expectKept(bob, 0)
	})
}

func TestFrozenNodeWakesToDisconnect(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.refuseRevocation()
		alice := c.connected("alice")
		stream := alice.listen(c.nodes[1])
		c.check(c.nodes[1].Pause())
		alice.disconnect(c.nodes[0])
		c.check(c.nodes[1].Resume())
		alice.expectNotConnected(c.nodes[1])
		stream.expectClosed()
	})
}

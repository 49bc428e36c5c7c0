package cluster

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

var reloads = map[string]func(*cluster){
	"unchanged":    func(c *cluster) { c.reloadWithKeys(oldKey) },
	"key rotation": (*cluster).rotateKeys,
	"refused": func(c *cluster) {
		// The broken handler comes after the gateway, which has been provisioned by then.
		n := c.nodes[0]
		err := n.Reload(strings.TrimSuffix(n.caddyfile(), "}") + "reverse_proxy {\nheader_up Name ( broken\n}\n}")
		if err == nil || !strings.Contains(err.Error(), "missing closing )") {
			c.Fatalf("got %v, want the config refused for its regexp", err)
		}
	},
}

func TestReloadKeepsCacheAndStreams(t *testing.T) {
	onClustersWith(t, 2, reloads, func(c *cluster, reload func(*cluster)) {
		alice, n := c.connected("alice"), c.nodes[0]
		stream := alice.listen(n)
		misses := n.metric("cache_misses_total")

		reload(c)
		c.equal("cache entries", n.metric("cache_entries"), 1)
		alice.expectServed(n)
		c.equal("cache misses", n.metric("cache_misses_total"), misses)
		time.Sleep(moment)
		stream.expectOpen()
		c.expectKept(alice, 0)

		// The stream is still watched, although its config is gone.
		alice.disconnect(c.nodes[1])
		stream.expectClosed()
	})
}

func TestReloadKeepsQueues(t *testing.T) {
	onClustersWith(t, 2, reloads, func(c *cluster, reload func(*cluster)) {
		alice, n := c.connected("alice"), c.nodes[0]
		gate, before := alice.stallRefresh(n, testbed.After)

		reload(c)
		after := alice.beginCall(n)
		login := begin(c, func() outcome { return alice.open(n, http.MethodGet, connectPath) })
		time.Sleep(moment)
		login.expectRunning()
		gate.release()

		alice.expect(before.wait())
		alice.expect(after.wait())
		c.equal("the connect link's status", login.wait().status(), http.StatusFound)
		// Callers in a new queue would have met the old config's lease in storage.
		c.equal("waits for a lease", n.metric("lease_waits_total"), 0)
		c.expectKept(alice, 1)
	})
}

// A reload closes the old config's storage client. A write that fails for that reason costs a
// takeover, and at some points a whole lease of waiting.
func TestReloadLetsStorageCallsFinish(t *testing.T) {
	onClusters(t, 1, func(c *cluster) {
		alice, n := c.connected("alice"), c.nodes[0]
		gate, call := alice.stallRefresh(n, testbed.After)
		if c.storage.stallWrites != nil {
			c.check(c.storage.stallWrites())
		}
		gate.release()
		n.reload()
		alice.expect(call.wait())
		c.equal("takeovers", n.metric("lease_takeovers_total"), 0)
		c.expectKept(alice, 1)
	})
}

func TestReloadThatDropsOldKeyKeepsStreams(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice := c.connected("alice")
		stream := alice.listen(c.nodes[0])
		gate, call := alice.stallRefresh(c.nodes[0], testbed.After)
		c.rotateKeys()
		gate.release()
		alice.expect(call.wait())

		// The refresh began under the old key, but must have been sealed with the new one.
		c.reloadWithKeys(newKey)
		c.expectKept(alice, 1)
		stream.expectOpen()
		alice.disconnect(c.nodes[1])
		stream.expectClosed()
	})
}

func (n *node) moveTo(storage *backend) {
	n.c.Helper()
	n.storage = storage
	n.reload()
}

func TestReloadToAnotherStorageSharesNothing(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice, bob, moved, stayed := c.connected("alice"), c.person("bob"), c.nodes[0], c.nodes[1]
		callback := bob.beginLogin(moved)
		stream := alice.listen(moved)

		moved.moveTo(c.storage.another(c.T))
		c.equal("cache entries", moved.metric("cache_entries"), 0)
		alice.expectNotConnected(moved)
		bob.expectStatus(moved, http.MethodGet, callback, http.StatusBadRequest)
		stream.expectClosed() // no disconnect could reach it any more

		elsewhere := alice.as("alice elsewhere")
		elsewhere.connect(moved)
		c.equal("registrations", c.provider.Counts().Registrations, 2)
		elsewhere.expectServed(moved)
		alice.expectServed(stayed)

		moved.moveTo(c.storage)
		bob.expectStatus(moved, http.MethodGet, callback, http.StatusSeeOther)
		c.expectKept(alice, 0)
	})
}

func TestRefreshStaysWithItsStorage(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice, moved := c.connected("alice"), c.nodes[0]
		gate, _ := alice.stallRefresh(moved, testbed.After)
		moved.moveTo(c.storage.another(c.T))
		gate.release()
		time.Sleep(moment)
		names, err := moved.storage.stored()
		c.check(err)
		if len(names) > 0 {
			c.Fatalf("the new storage holds %q", names)
		}
		alice.expectNotConnected(moved)

		moved.moveTo(c.storage)
		alice.expect(alice.insist(c.nodes[1]))
		c.expectKept(alice, 1)
	})
}

func TestStopIsNotStalledByStreams(t *testing.T) {
	onClusters(t, 1, func(c *cluster) {
		alice, n := c.connected("alice"), c.nodes[0]
		ofEarlierConfig := alice.listen(n)
		n.reload()
		streams := []*stream{ofEarlierConfig, alice.listen(n), alice.subscribe(n)}

		c.check(n.Restart()) // Caddy's grace period has no end
		for _, s := range streams {
			s.expectClosed()
		}
		c.expectKept(alice, 0)
	})
}

package cluster

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"testing"
)

var transient = regexp.MustCompile(`lock|\.claim$|\.lease$`)

// awaitQuiet waits until the storage holds no lock, claim or lease but the old ones, and returns
// what else is new.
func (c *cluster) awaitQuiet(old []string) (added []string) {
	c.Helper()
	c.eventually(func() error {
		names, err := c.storage.stored()
		added = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(old, name) })
		if left := slices.DeleteFunc(slices.Clone(added), func(name string) bool { return !transient.MatchString(name) }); len(left) > 0 {
			return fmt.Errorf("left in storage: %q", left)
		}
		return err
	})
	return added
}

func TestNothingPilesUp(t *testing.T) {
	const people, rounds = 5, 8
	onClusters(t, 3, func(c *cluster) {
		var idle []int
		for _, n := range c.nodes {
			count, _ := n.goroutines()
			idle = append(idle, count)
		}
		var regulars []*person
		for i := range people {
			regulars = append(regulars, c.connected(fmt.Sprint("person", i)))
		}
		c.check(regulars[0].listen(c.nodes[0]).body.Close()) // the first stream makes the signing key
		before, err := c.storage.stored()
		c.check(err)
		if c.storage.keys == nil {
			c.Log("set MCP_OAUTH_STORAGE_KEYS to check the storage too, and not only the nodes")
		} else if len(before) < people {
			c.Fatalf("the storage shows only the keys %q", before)
		}

		for round := range rounds {
			n := c.nodes[round%len(c.nodes)]
			stream := regulars[0].listen(n)
			c.provider.ExpireAccessTokens()
			for _, p := range regulars {
				for _, got := range atOnce(c.nodes, 9, func(n *node) outcome { return p.call(n) }) {
					p.expect(got)
				}
				p.expectStatus(n, http.MethodPost, connectPath, http.StatusSeeOther)
			}
			n.reload()
			c.check(stream.body.Close())
		}
		c.equal("refreshes sent", c.refreshesSent(), people*rounds)
		if added := c.awaitQuiet(before); len(added) > 0 {
			c.Fatalf("refreshes and logins added the keys %q", added)
		}

		for i := range 20 {
			c.person(fmt.Sprint("stranger", i)).expectNotConnected(c.nodes...)
		}
		c.equal("cache entries", c.total("cache_entries"), people*len(c.nodes))
		regulars[0].disconnect(c.nodes[0])
		regulars[0].expectNotConnected(c.nodes...)
		c.equal("cache entries after a disconnect", c.total("cache_entries"), (people-1)*len(c.nodes))
		c.awaitQuiet(before)

		for i, n := range c.nodes {
			n.reload() // the loaded config may keep idle connections, but no earlier one may
			c.eventually(func() error {
				if count, stacks := n.goroutines(); count > idle[i] {
					return fmt.Errorf("%d goroutines, up from %d:\n%s", count, idle[i], stacks)
				}
				return nil
			})
		}
		c.equal("open streams", c.total("open_streams"), 0)
	})
}

package cluster

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// command runs "caddy mcp-oauth" against the node, and decodes its result.
func (n *node) command(result any, args ...string) {
	n.c.Helper()
	text, err := n.Run(slices.Concat([]string{"mcp-oauth"}, args, []string{"--json"})...)
	n.c.check(err)
	n.c.check(json.Unmarshal([]byte(text), result))
}

// manage returns a command's counts. Those of a sweep include the records of other tests.
func (n *node) manage(args ...string) map[string]int {
	n.c.Helper()
	var result struct{ Counts map[string]int }
	n.command(&result, args...)
	return result.Counts
}

type listing struct {
	Connections []struct{ Actor, Server, Account, Status string }
	Clients     []struct{ Actor, Connection string }
	Next        string
}

func (l listing) lines() (lines []string) {
	for _, c := range l.Connections {
		lines = append(lines, c.Actor+"/"+strings.TrimSuffix(c.Server+"@"+c.Account, "@")+" "+c.Status)
	}
	for _, c := range l.Clients {
		lines = append(lines, c.Actor+"/"+c.Connection+" client")
	}
	return lines
}

// list shows the test's own tenant only.
func (n *node) list(filter ...string) []string {
	n.c.Helper()
	var all listing
	n.command(&all, append([]string{"list", "--tenant", n.c.tenant}, filter...)...)
	return all.lines()
}

// listInPages asks another node for each page of two.
func (c *cluster) listInPages() (lines []string) {
	c.Helper()
	query := url.Values{"tenant": {c.tenant}, "limit": {"2"}}
	for i := range 100 {
		text, err := c.nodes[i%len(c.nodes)].Admin("/mcp-oauth/connections?" + query.Encode())
		c.check(err)
		var page listing
		c.check(json.Unmarshal([]byte(text), &page))
		if len(page.lines()) > 2 {
			c.Fatalf("a page of two holds %q", page.lines())
		}
		if lines = append(lines, page.lines()...); page.Next == "" {
			return lines
		}
		query.Set("after", page.Next)
	}
	c.Fatalf("the pages do not end, and hold %q", lines)
	return nil
}

func (c *cluster) expectLines(got []string, want ...string) {
	c.Helper()
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		c.Fatalf("got the list %q, want %q", got, want)
	}
}

func TestListPagesAndFilters(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.neighbour().connected("alice")
		c.connected("alice").at("demo@work").connected()
		c.member("alice").connected()
		c.person("bob").approve()
		c.person("carol").beginLogin(c.nodes[0])

		all := []string{"alice/demo connected", "alice/demo@work connected", "/team connected", "bob/demo connected", "bob/demo client", "carol/demo pending"}
		n := c.nodes[1]
		c.expectLines(n.list(), all...)
		c.expectLines(c.listInPages(), all...)
		c.expectLines(n.list("--actor", "bob"), "bob/demo connected", "bob/demo client")
		c.expectLines(n.list("--server", "team"), "/team connected")
		c.expectLines(n.list("--status", "pending"), "carol/demo pending")
		c.expectLines(n.list("--actor", "nobody"))
	})
}

func TestOperatorDisconnectsOneConnection(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.refuseRevocation()
		alice := c.connected("alice")
		work, team := alice.at("demo@work").connected(), c.member("alice").connected()
		for p, which := range map[*person][]string{
			work: {"--actor", "alice", "--server", "demo", "--account", "work"},
			team: {"--server", "team"},
		} {
			stream := p.listen(c.nodes[0])
			counts := c.nodes[1].manage(append([]string{"disconnect", "--tenant", c.tenant}, which...)...)
			c.equal("connections ended", counts["disconnected"], 1)
			p.expectNotConnected(c.nodes...)
			stream.expectClosed()
		}
		c.expectKept(alice, 0)
	})
}

func TestRemoveEndsAllOfOnePerson(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.refuseRevocation()
		alice, bob := c.connected("alice"), c.connected("bob")
		work, cl := bob.at("demo@work").connected(), bob.approve()
		stream := cl.listen(c.nodes[0])

		counts := c.nodes[1].manage("remove", "--tenant", c.tenant, "--actor", "bob")
		c.equal("connections ended", counts["disconnected"], 2)
		c.equal("clients revoked", counts["clients_revoked"], 1)
		c.expectLines(c.nodes[0].list(), "alice/demo connected")
		cl.expectEnded()
		bob.expectNotConnected(c.nodes...)
		work.expectNotConnected(c.nodes...)
		stream.expectClosed()
		c.expectKept(alice, 0)
	})
}

// Reseal fails on a record that it cannot open. It meets none, because all tests use these two keys.
func TestResealLetsOldKeyGo(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		neighbour := c.neighbour()
		stranger := neighbour.connected("alice")
		alice, bob, member := c.connected("alice"), c.person("bob"), c.member("alice").connected()
		cl, callback, session := alice.approve(), bob.beginLogin(c.nodes[0]), member.sessionIn(member.initialize(c.nodes[0]))

		c.rotateKeys()
		if counts := c.nodes[0].manage("reseal"); counts["resealed"] == 0 {
			c.Fatalf("got %v, want records resealed", counts)
		}
		c.equal("records resealed by a second run", c.nodes[1].manage("reseal")["resealed"], 0)
		c.reloadWithKeys(newKey)
		c.restart()

		bob.expectStatus(c.nodes[1], http.MethodGet, callback, http.StatusSeeOther)
		cl.refreshed(c.nodes[1]).expectServed(c.nodes...)
		member.expectSession(session)
		c.connected("carol")
		c.equal("registrations, for two servers", c.provider.Counts().Registrations, 2)
		c.expectKept(alice, 0)
		neighbour.expectKept(stranger, 0)
	})
}

func TestPruneTakesOnlyWhatItShould(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		neighbour := c.neighbour()
		readable := neighbour.connected("alice")
		neighbour.rotateKeys()
		unreadable := neighbour.connected("bob")

		retired := "server retired " + c.upstream.Endpoint
		c.reloadWithExtra(retired)
		alice, bob := c.connected("alice"), c.person("bob")
		former, cl, callback := alice.at("retired").connected(), alice.approve(), bob.beginLogin(c.nodes[0])
		c.reloadWithExtra("")

		c.nodes[0].manage("prune")
		c.expectLines(c.nodes[1].list("--status", "unconfigured"), "alice/retired unconfigured")
		c.equal("connections revoked", c.nodes[1].manage("prune", "--unconfigured")["revoked"], 1)
		c.expectLines(c.nodes[0].list("--status", "unconfigured"))

		c.reloadWithExtra(retired)
		former.expectNotConnected(c.nodes...)
		bob.expectStatus(c.nodes[1], http.MethodGet, callback, http.StatusSeeOther)
		cl.refreshed(c.nodes[0]).expectServed(c.nodes...)
		c.expectKept(alice, 0)
		neighbour.restart()
		readable.expectServed(neighbour.nodes...)
		unreadable.expectServed(neighbour.nodes...)
	})
}

func TestResetClientMakesEveryNodeRegisterAgain(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice := c.connected("alice")
		c.nodes[1].manage("reset-client", "--server", "demo")
		for i, name := range []string{"bob", "carol"} {
			c.person(name).connect(c.nodes[i])
			c.equal("registrations", c.provider.Counts().Registrations, 2)
		}
		c.expectKept(alice, 0)
	})
}

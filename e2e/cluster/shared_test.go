package cluster

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	sessionHeader  = "Mcp-Session-Id"
	serversSession = "the-servers-own-id"
)

// member uses the shared account, which alice manages and connects as herself.
func (c *cluster) member(name string) *person { return c.person(name).as("alice").at("team") }

// expectCrowdServed has many different people call at once, on all nodes.
func (c *cluster) expectCrowdServed(server, as string) {
	c.Helper()
	var named atomic.Int64
	for _, got := range atOnce(c.nodes, 60, func(n *node) outcome {
		return c.person(fmt.Sprint("person", named.Add(1))).at(server).call(n)
	}) {
		c.person(as).expect(got)
	}
}

func (p *person) initialize(n *node) outcome {
	reply, err := p.via(n).Call(p.mcpPath(), "initialize", nil)
	return outcome{reply, err}
}

func (p *person) sessionIn(got outcome) string {
	p.c.Helper()
	p.expect(got)
	return got.reply.Header.Get(sessionHeader)
}

// expectSession shows that every node takes a session ID, and hands the server its own.
func (p *person) expectSession(id string) {
	p.c.Helper()
	for _, n := range p.c.nodes {
		p.expect(p.call(n, sessionHeader, id))
		seen := p.c.upstream.Requests(testbed.MCPPath)
		if got := seen[len(seen)-1].Header.Get(sessionHeader); got != serversSession {
			p.c.Fatalf("the server got the session ID %q, want %q", got, serversSession)
		}
	}
}

func TestSharedAccountIsRefreshedOnce(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		c.member("alice").connected()
		c.provider.ExpireAccessTokens()
		c.expectCrowdServed("team", "alice")
		c.expectKept(c.member("bob"), 1)
	})
}

func TestMachineTokenIsRequestedOnce(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		for round := range 2 {
			c.expectCrowdServed("machine", machine.ID)
			c.equal("token requests", len(c.provider.Requests(testbed.TokenPath)), round+1)
			c.provider.ExpireAccessTokens()
		}
	})
}

func TestSessionIDHoldsOnEveryNodeUntilReset(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		c.member("alice").connected()
		bob, id := c.member("bob"), ""
		for _, got := range atOnce(c.nodes, len(c.nodes), bob.initialize) { // they race to make the signing key
			id = bob.sessionIn(got)
			bob.expectSession(id)
		}
		c.member("carol").expectRefused(http.StatusNotFound, sessionHeader, id)

		c.nodes[0].manage("reset-signing-key")
		bob.expectRefused(http.StatusNotFound, sessionHeader, id)
		bob.expectSession(bob.sessionIn(bob.initialize(c.nodes[1])))
	})
}

func TestRemovalClosesOnlyThatPersonsSharedStreams(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		c.member("alice").connected()
		bob, carol := c.member("bob"), c.member("carol")
		var his, hers []*stream
		for _, n := range c.nodes {
			his, hers = append(his, bob.listen(n)), append(hers, carol.listen(n))
		}

		c.nodes[0].manage("remove", "--tenant", c.tenant, "--actor", "bob")
		for _, s := range his {
			s.expectClosed()
		}
		time.Sleep(moment)
		for _, s := range hers {
			s.expectOpen()
		}
		c.expectKept(carol, 0)
	})
}

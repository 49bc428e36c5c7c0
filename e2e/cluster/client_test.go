package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// client is an MCP client at one moment. Its gateway token is its only identity.
type client struct {
	*person
	approval rig.Approval
}

// anonymous is served as p would be, but does not say who it is.
func (p *person) anonymous() *person {
	nobody := p.c.person(p.browser.User).at(p.server)
	nobody.browser.Header.Del("X-User")
	return nobody
}

// holding takes the results of a token request as they come.
func (p *person) holding(approval rig.Approval, err error) client {
	p.c.Helper()
	p.c.check(err)
	bearer := p.anonymous()
	bearer.browser.Header.Set("Authorization", "Bearer "+approval.AccessToken)
	return client{bearer, approval}
}

// approve has the person approve on the first node, and the client redeem its code on the last.
func (p *person) approve() client {
	p.c.Helper()
	nodes := p.c.nodes
	cl := p.holding(rig.Approve(p.via(nodes[0]), p.anonymous().via(nodes[len(nodes)-1]), p.mcpPath()))
	cl.expectServed(nodes...)
	return cl
}

func (cl client) tryRefresh(n *node) (rig.Approval, error) {
	return cl.approval.Refresh(cl.anonymous().via(n))
}

func (cl client) refreshed(n *node) client {
	cl.c.Helper()
	return cl.holding(cl.tryRefresh(n))
}

func (cl client) expectInvalidGrant(n *node) {
	cl.c.Helper()
	if _, err := cl.tryRefresh(n); !errors.Is(err, rig.ErrInvalidGrant) {
		cl.c.Fatalf("the refresh ended with %v, want invalid_grant", err)
	}
}

// expectEnded shows that no node takes either token.
func (cl client) expectEnded() {
	cl.c.Helper()
	cl.expectRefused(http.StatusUnauthorized)
	for _, n := range cl.c.nodes {
		cl.expectInvalidGrant(n)
	}
}

func TestGatewayTokensMoveBetweenNodes(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		cl := c.person("alice").approve()
		for _, n := range c.nodes {
			cl = cl.refreshed(n)
			cl.expectServed(c.nodes...)
		}
		c.expectKept(cl.person, 0)
	})
}

func TestRacingClientsGetOneSuccessor(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		cl := c.person("alice").approve()
		for range 10 {
			var successors [2]rig.Approval
			var refreshes []*job[error]
			for i, n := range c.nodes {
				refreshes = append(refreshes, begin(c, func() (err error) {
					successors[i], err = cl.tryRefresh(n)
					return err
				}))
			}
			err := errors.Join(refreshes[0].wait(), refreshes[1].wait())
			spent := cl.approval.RefreshToken
			for _, successor := range successors {
				cl = cl.holding(successor, err)
				cl.expectServed(c.nodes...)
			}
			if first, second := successors[0].RefreshToken, successors[1].RefreshToken; first != second || first == spent {
				c.Fatalf("%q was followed by %q and %q, want one new token", spent, first, second)
			}
		}
	})
}

func TestOlderRefreshTokenEndsApproval(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		alice := c.person("alice")
		oldest, other := alice.approve(), alice.approve()
		newest := oldest.refreshed(c.nodes[0]).refreshed(c.nodes[1])
		stream := newest.listen(c.nodes[0])

		oldest.expectInvalidGrant(c.nodes[2])
		stream.expectClosed()
		for _, n := range c.nodes { // unlike a revocation, the refusal does not promise that all have heard
			c.eventually(func() error {
				if got := newest.call(n); got.status() != http.StatusUnauthorized {
					return fmt.Errorf("got %v, want 401", got)
				}
				return nil
			})
		}
		newest.expectEnded()
		other.refreshed(c.nodes[0]).expectServed(c.nodes...)
	})
}

func TestRevocationReachesEveryNode(t *testing.T) {
	onClusters(t, 2, func(c *cluster) {
		alice := c.person("alice")
		revoked, other := alice.approve(), alice.approve()
		ending, lasting := []*stream{revoked.listen(c.nodes[0]), revoked.listen(c.nodes[1])}, other.listen(c.nodes[1])

		c.check(revoked.approval.Revoke(revoked.anonymous().via(c.nodes[0])))
		revoked.expectEnded()
		for _, s := range ending {
			s.expectClosed()
		}
		other.refreshed(c.nodes[1]).expectServed(c.nodes...)
		lasting.expectOpen()
	})
}

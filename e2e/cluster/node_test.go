package cluster

import (
	"fmt"
	"net"
	"regexp"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	oldKey = rig.Key
	newKey = rig.OtherKey
)

// machine is the configured client of the server with that name.
var machine = testbed.Client{ID: "machine", Secret: "for-tests-only"}

// node is one Caddy process. Its settings take effect with the next reload.
type node struct {
	*rig.Caddy
	c       *cluster
	site    string // host and port
	storage *backend
	keys    string
	extra   string // further lines for mcp_oauth
}

func (c *cluster) startNode() *node {
	n := &node{c: c, site: rig.Addr(), storage: c.storage, keys: oldKey}
	n.Caddy = rig.StartCaddy(c, n.caddyfile())
	c.Cleanup(func() {
		if trouble := regexp.MustCompile(`(?s)(panic|DATA RACE).{0,1000}`).FindString(n.Log()); trouble != "" {
			c.Error(trouble)
		}
	})
	return n
}

func (n *node) caddyfile() string {
	return fmt.Sprintf(`{
		%s
	}
	http://:%s {
		mcp_oauth {
			public_url %s
			encryption_key %s
			tenant %s
			actor {header.X-User}
			authenticate {
				request_header X-User {header.X-User}
			}
			authorization_server
			%s

			server demo %[7]s
			server team %[7]s {
				shared alice
			}
			server machine %[7]s {
				grant client_credentials
				issuer %s
				client_id %s
				client_secret %s
			}
		}
	}`, n.storage.option, rig.Port(n.site), n.c.publicURL, n.keys, n.c.tenant, n.extra,
		n.c.upstream.Endpoint, n.c.provider.Issuer, machine.ID, machine.Secret)
}

func (n *node) reload() {
	n.c.Helper()
	n.c.check(n.Reload(n.caddyfile()))
}

func (c *cluster) reloadWithKeys(keys ...string) {
	c.Helper()
	for _, n := range c.nodes {
		n.keys = strings.Join(keys, " ")
		n.reload()
	}
}

func (c *cluster) reloadWithExtra(lines string) {
	c.Helper()
	for _, n := range c.nodes {
		n.extra = lines
		n.reload()
	}
}

// restart leaves the nodes nothing but what is in storage.
func (c *cluster) restart() {
	c.Helper()
	for _, n := range c.nodes {
		c.check(n.Restart())
	}
}

// rotateKeys takes two steps, so that no node meets a record that it cannot open.
func (c *cluster) rotateKeys() {
	c.Helper()
	c.reloadWithKeys(oldKey, newKey)
	c.reloadWithKeys(newKey, oldKey)
}

// beginStop returns once a graceful stop is under way.
func (n *node) beginStop() *job[error] {
	n.c.Helper()
	stop := begin(n.c, n.Stop)
	n.c.eventually(func() error {
		conn, err := net.Dial("tcp", n.site)
		if err != nil {
			return nil
		}
		conn.Close()
		return fmt.Errorf("%s still listens after SIGTERM", n.site)
	})
	return stop
}

func (n *node) metric(name string) int {
	n.c.Helper()
	value, err := n.Metric(name)
	n.c.check(err)
	return value
}

func (n *node) goroutines() (count int, stacks string) {
	n.c.Helper()
	stacks, err := n.Admin("/debug/pprof/goroutine?debug=1")
	n.c.check(err)
	_, err = fmt.Sscanf(stacks, "goroutine profile: total %d", &count)
	n.c.check(err)
	return count, stacks
}

func (c *cluster) total(metric string) (sum int) {
	c.Helper()
	for _, n := range c.nodes {
		sum += n.metric(metric)
	}
	return sum
}

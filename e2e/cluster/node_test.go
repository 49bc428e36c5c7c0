package cluster

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

const (
	oldKey = rig.Key
	newKey = rig.OtherKey
)

// node is one Caddy process. Its settings take effect with the next reload.
type node struct {
	*rig.Caddy
	c       *cluster
	site    string // host and port
	storage *backend
	keys    string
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
			server demo %s
		}
	}`, n.storage.option, rig.Port(n.site), n.c.publicURL, n.keys, n.c.tenant, n.c.upstream.Endpoint)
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

// stored names the gateway's keys and locks in the node's storage.
func (n *node) stored() (names []string, err error) {
	path := filepath.Join(n.Dir, "export.tar")
	if _, err := n.Run("storage", "export", "--config", "Caddyfile", "--output", path); err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if n.storage.hiddenLocks != nil {
		names, err = n.storage.hiddenLocks()
	}
	for archive := tar.NewReader(file); err == nil; {
		var entry *tar.Header
		if entry, err = archive.Next(); err == nil {
			names = append(names, entry.Name)
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return slices.DeleteFunc(names, func(name string) bool { return !strings.Contains(name, "mcp_oauth") }), nil
}

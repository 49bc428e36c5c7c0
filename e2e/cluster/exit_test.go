package cluster

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// This takes the whole of the exit's patience, so it runs on one backend only.
func TestHandlersShareOneDeadlineAtExit(t *testing.T) {
	const exitPatience = 90 * time.Second
	t.Parallel()
	c := newCluster(t, fileBackend(t), 1)
	alice, n := c.connected("alice"), c.nodes[0]
	config := strings.TrimSuffix(n.caddyfile(), "}")
	for i := range 3 {
		config += fmt.Sprintf("mcp_oauth {\npublic_url %s-%d\nencryption_key %s\nserver demo %s\n}\n", c.publicURL, i, oldKey, c.upstream.Endpoint)
	}
	c.check(n.Reload(config + "}"))

	c.provider.ExpireAccessTokens()
	gate := c.holdNextTokenCall(testbed.After)
	hangUp := alice.beginAndLeave(n, http.MethodPost, mcpPath, whoami)
	gate.awaitArrival()
	hangUp()
	c.beginOutage()
	gate.release()

	begun := time.Now()
	c.check(syscall.Kill(n.PID(), syscall.SIGTERM))
	for !strings.Contains(n.Log(), "shutdown complete") {
		if time.Since(begun) >= 2*exitPatience {
			c.Fatal("a second handler has waited too")
		}
		time.Sleep(moment)
	}
	if waited := time.Since(begun); waited < exitPatience {
		c.Fatalf("the token was given up after %v", waited)
	}
}

package integration

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// This follows the operations page, from its Caddyfile on.
func TestKeyRotationUnderTraffic(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	hash := w.write("hash", string(assert.Must(bcrypt.GenerateFromPassword([]byte("password"), bcrypt.MinCost))))
	oldKey, newKey, nodes := w.keys, seal.NewKey(), []*gateway{w.gateway, w.peer()}
	config := func(g *gateway, keys string) string {
		return manualExample(t, "file_system", "/mnt/shared/caddy", g.storage+"\ndefault_bind 127.0.0.1", ":8080", strings.TrimPrefix(g.origin, "http://127.0.0.1"),
			"https://mcp.example.com", g.publicURL, "/etc/caddy/mcp-oauth.keys", g.write("keys", keys+"\n"), "/etc/caddy/alice.hash", hash,
			"https://mcp.linear.app/mcp", w.upstream.Endpoint, "https://mcp.sentry.dev/mcp", w.upstream.Endpoint, "https://mcp.notion.com/mcp", w.upstream.Endpoint)
	}
	for _, g := range nodes {
		g.startWith(config(g, oldKey))
	}
	alice := w.person("alice")
	alice.SetBasicAuth("alice", "password")
	client := assert.Must(alice.SignIn(t.Context(), w.publicURL+"/mcp/sentry"))
	defer client.Close()
	connect(t, alice, "linear")
	connect(t, alice, "notion")
	callback := assert.Must(alice.UntilCallback("/oauth/mcp/connect/linear@late"))
	// Tokens keep expiring, so that records are rewritten all along.
	var calls atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	var traffic sync.WaitGroup
	defer traffic.Wait()
	defer stop()
	traffic.Go(func() {
		for i := 0; task.Sleep(ctx, 10*time.Millisecond); i++ {
			if i%3 == 0 {
				w.provider.ExpireAccessTokens()
			}
			reply, err := alice.Via(nodes[i%2].origin).CallTool("/mcp/"+[]string{"linear", "notion"}[i/2%2], "whoami", nil)
			if err != nil || reply.Text() != "alice" {
				t.Errorf("call %d: %v, %v", i, reply, err)
			}
			calls.Add(1)
		}
	})
	useKeys := func(keys string) {
		for _, g := range nodes {
			g.write("keys", keys+"\n")
			g.manage(0, "reload-keys")
			enough := calls.Load() + 8
			assert.Eventually(t, "both nodes have been called", func() bool { return calls.Load() >= enough })
		}
	}

	useKeys(oldKey + " " + newKey)
	useKeys(newKey + " " + oldKey)
	assert.Contains(t, nodes[1].manage(0, "reseal"), "resealed: ")
	assert.Lacks(t, w.manage(0, "reseal"), "resealed")
	useKeys(newKey)
	w.write("keys", "half a ke")
	assert.Contains(t, w.manage(1, "reload-keys"), "unchanged")
	stop()
	traffic.Wait()

	assert.Lacks(t, fmt.Sprintf("%s", w.stored()), string(new(assert.Must(seal.Parse([]string{oldKey})).First())[:]))
	assert.Equal(t, "spent tokens sent", w.provider.Counts().Reuses, 0)
	answers(t, assert.Must(alice.Get(callback)), http.StatusOK)
	assert.Equal(t, "unreadable records", w.listing("status=unreadable"), "")
	_, err := client.ListTools(t.Context(), nil) // its gateway token was under the old key
	assert.NoError(t, err)
	assert.Contains(t, w.manage(0, "remove", "--actor", "alice"), "disconnected: 3, revoked: 3, shared kept: 1")
}

func TestALostKey(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob := w.connected("alice"), w.connected("bob")
	w.connected("carol")
	w.keys = seal.NewKey()
	w.reload(w.settings("", ""))

	assert.Equal(t, "her records", w.listing("actor=alice"), admin.Unreadable)
	assert.Contains(t, w.manage(1, "reseal"), "not in encryption_key", "prune --unreadable")
	w.finishes("prune?unconfigured=true", "unreadable_kept:4")
	answers(t, assert.Must(bob.Get("/oauth/mcp/")), http.StatusOK, "restore the key", "Disconnect")
	w.finishes("remove?actor=carol", "unreadable_deleted:1")
	assert.Equal(t, "the result", w.manage(0, "prune", "--unreadable"), "unreadable deleted: 3")
	connect(t, alice, "demo")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	w.finishes("reseal", "current:2")
}

func TestRestoringABackup(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob, backup := w.connected("alice"), w.connected("bob"), filepath.Join(w.home, "backup")
	assert.NoError(t, os.CopyFS(backup, os.DirFS(w.storage)))
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")

	w.stop()
	w.storage = backup
	w.start(w.settings("", ""))
	assert.Contains(t, whoami(alice, "demo"), "has ended", "/oauth/mcp/connect/demo")
	assert.Equal(t, "whose token had not rotated", whoami(bob, "demo"), "bob")
	connect(t, alice, "demo")
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

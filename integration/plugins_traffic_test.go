package integration

import (
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/plugins"
)

func TestALostContentionMakesNoPluginSpin(t *testing.T) {
	onPlugins(t, []string{"s3-techknowlogick"}, "", func(t *testing.T, w *pluginWorld) {
		peer := w.peer()
		peer.start(w.settings(""))
		alice := w.connected("alice")
		assert.Equal(t, "caller", whoami(alice.Via(peer.origin), "demo"), "alice")
		w.provider.Intercept(testbed.TokenPath, testbed.Delay(testbed.After, time.Second))
		w.provider.ExpireAccessTokens()
		var owner sync.WaitGroup
		owner.Go(func() { assert.Contains(t, whoami(alice, "demo"), "alice") })
		assert.Eventually(t, "the refresh is under way", func() bool { return w.provider.Counts().Refreshes == 1 })
		assert.Equal(t, "the loser's caller", whoami(alice.Via(peer.origin), "demo"), "alice")
		owner.Wait()
		assert.Eventually(t, "no lock is left", func() bool { return !slices.ContainsFunc(w.Keys(""), isLock) })
		assert.Equal(t, "spins", w.Count(plugins.Spins), 0)
		assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 1)
	})
}

func isLock(key string) bool { return strings.Contains(key, "mcp_oauth_") }

func TestNoLockLeavesAKey(t *testing.T) {
	onPlugins(t, plugins.Names, "", func(t *testing.T, w *pluginWorld) {
		alice := w.connected("alice")
		for range 3 {
			w.provider.ExpireAccessTokens()
			assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
		}
		assert.Eventually(t, "no lock is left", func() bool { return !slices.ContainsFunc(w.Keys(""), isLock) })
	})
}

func TestFullStorageIsNamedInTheLog(t *testing.T) {
	onPlugins(t, plugins.Names, "", func(t *testing.T, w *pluginWorld) {
		alice := w.connected("alice")
		w.provider.ExpireAccessTokens()
		w.On(plugins.WritesFail)
		assert.Contains(t, whoami(alice, "demo"), "503 from", "storage is unavailable")
		assert.Contains(t, w.log(), "storage is unavailable: the backend does not answer")
		w.Off(plugins.WritesFail)
		assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	})
}

func TestARedisMasterThatIsDownSignsNobodyOut(t *testing.T) {
	onPlugins(t, []string{"redis"}, signInByHeader(""), func(t *testing.T, w *pluginWorld) {
		var clients []*stockClient
		for i := range 12 {
			clients = append(clients, signedInClient(t, w.gateway, w.person(fmt.Sprint("p", i)), "demo"))
		}
		everyone := func(do func(c *stockClient, name string)) {
			var all sync.WaitGroup
			for i, c := range clients {
				all.Go(func() { do(c, fmt.Sprint("p", i)) })
			}
			all.Wait()
		}
		for master := range 3 {
			w.stop()
			w.start(w.settings(signInByHeader("")))
			w.On(plugins.MasterDown(master))
			everyone(func(c *stockClient, name string) {
				if page := c.renew(); page.Status != http.StatusServiceUnavailable {
					c.keep(page)
				}
				for _, got := range []string{whoami(c.net, "demo", "Authorization", "Bearer "+c.access), whoami(w.person(name), "demo"), statusOf(w.person(name), "demo")} {
					if got != name && got != "connected" && !strings.HasPrefix(got, "503 from") {
						t.Errorf("with master %d down, %s got %s", master, name, got)
					}
				}
			})
			w.Off(plugins.MasterDown(master))
			everyone(func(c *stockClient, name string) { c.keep(c.renew()).actsAs(name) })
		}
	})
}

func TestOneWriteASecondToAKeyIsEnough(t *testing.T) {
	onPlugins(t, []string{"gcs"}, signInByHeader(""), func(t *testing.T, w *pluginWorld) {
		w.On(plugins.LimitWrites)
		alice := w.person("alice")
		client := signedInClient(t, w.gateway, alice, "demo")
		connect(t, alice, "demo@work")
		for range 2 {
			w.provider.ExpireAccessTokens()
			client.keep(client.renew()).actsAs("alice")
		}
		w.finishes("remove?actor=alice", "clients_revoked:1 disconnected:2 revoked:2")
		client.isSignedOut()
	})
}

func TestAStorageThatShowsNoConfigIsKnownAfterAReload(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	on := func(dir string) string {
		return strings.Replace(w.caddyfile(w.settings("", "")), "storage probed "+w.storage, "storage like gcs "+dir, 1)
	}
	cached := func() string { return w.adminCall(http.MethodGet, "/metrics", "").Body }
	w.startWith(on(w.storage))
	alice := w.connected("alice")
	w.stop()
	w.startWith(on(w.storage))
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")

	answers(t, w.load(on(w.storage)), http.StatusOK)
	assert.Contains(t, cached(), "\ncaddy_mcp_oauth_cache_entries 1\n")

	answers(t, w.load(on(t.TempDir())), http.StatusOK)
	assert.Contains(t, whoami(alice, "demo"), "You have not connected")
}

func TestPruneDeletesOnlyTheCountsOfEndedApprovals(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	client := signedInClient(t, w.gateway, w.person("alice"), "demo")
	first := client.refresh
	client.keep(client.renew()).keep(client.renew())
	w.put(fmt.Sprintf("%s/%x.count", path.Dir(w.personOf("alice").key), record.Hash("an approval that has ended")), []byte("7"))
	w.finishes("prune", "leftovers:1")
	isOAuthError(t, client.renew("refresh_token", first), http.StatusBadRequest, "invalid_grant", "already used")
}

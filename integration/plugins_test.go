package integration

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/plugins"
)

// pluginWorld is a world on the double of a published storage plugin.
type pluginWorld struct {
	*world
	plugins.Dir
	plugin string
}

func newPluginWorld(t *testing.T, plugin, settings string) *pluginWorld {
	w := &pluginWorld{world: newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{}), plugin: plugin}
	w.Dir = plugins.Dir(w.storage)
	w.start(w.settings(settings))
	return w
}

func (w *pluginWorld) settings(settings string) string {
	return w.world.settings(fmt.Sprintf("storage like %s %s\n%s", w.plugin, w.Dir, settings), "")
}

func onPlugins(t *testing.T, names []string, settings string, test func(*testing.T, *pluginWorld)) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newPluginWorld(t, name, settings))
		})
	}
}

// populate stores a session for each of so many people, and returns their listing.
func (w *pluginWorld) populate(people int) string {
	var rows []string
	for i := range people {
		who := record.Identity{Actor: fmt.Sprint("p", i)}
		r := w.newRecord(record.ID{Holder: who.HolderID()})
		session.Part.Put(&r.Record, session.Session{Identity: who, Server: "old"})
		r.save()
		rows = append(rows, who.Actor+" old unconfigured")
	}
	slices.Sort(rows)
	return strings.Join(rows, ", ")
}

func (w *pluginWorld) markers() (keys []string) {
	return slices.DeleteFunc(w.Keys(storageRoot), func(key string) bool { return !strings.Contains(key, "/zz-") })
}

func TestAdminOnEveryPlugin(t *testing.T) {
	const team = "server team $UPSTREAM {\nshared alice\n}\n"
	onPlugins(t, plugins.Names, team+"server old $UPSTREAM", func(t *testing.T, w *pluginWorld) {
		assert.Equal(t, "an empty storage", w.listing(""), "")
		alice, bob := w.connected("alice"), w.connected("bob")
		for _, name := range []string{"demo@work", "team", "old"} {
			connect(t, alice, name)
		}
		connect(t, bob, "old")
		connect(t, w.person("carol"), "old")
		assert.Equal(t, "caller", whoami(alice, "demo@work"), "alice")
		// Another deployment's record, below this one's prefix.
		w.put("other/"+w.newRecord(record.ID{Holder: record.HolderID{1}}).key, []byte("x"))

		oldKey := w.keys
		w.keys = seal.NewKey() + " " + oldKey
		w.reload(w.settings(team))
		const hers = "alice demo connected, alice demo@work connected, alice old unconfigured"
		const all = hers + ", bob demo connected, bob old unconfigured, carol old unconfigured, team connected"
		for query, want := range map[string]string{"": all, "limit=2": all, "actor=alice&limit=2": hers, "actor=nobody": ""} {
			assert.Equal(t, query, w.listing(query), want)
		}
		w.finishes("reseal", "resealed:11")
		w.keys = strings.TrimSuffix(w.keys, " "+oldKey)
		w.reload(w.settings(team))
		w.finishes("reseal", "current:11")

		w.finishes("disconnect?actor=bob&server=old", "disconnected:1 revoked:1")
		w.finishes("remove?actor=alice", "disconnected:3 revoked:3 shared_kept:1")
		w.finishes("remove?actor=nobody", "not_found:1")
		assert.Contains(t, whoami(alice, "demo@work"), "not connected")
		w.put(w.sessionOf("bob", "demo").keyEnding("r0.claim"), []byte("x")) // as a crash would leave it
		w.finishes("prune?unconfigured=true", "disconnected:1 leftovers:1 revoked:1")
		w.finishes("reset-client?server=demo", "reset:1")
		assert.Equal(t, "caller", whoami(bob, "demo"), "bob")
		w.finishes("disconnect?actor=bob&server=demo", "disconnected:1 revoked:1")
		assert.Equal(t, "what is left", w.listing(""), "team connected")
		assert.Equal(t, "markers left", len(w.markers()), 0)
	})
}

func TestListingWorkIsLinear(t *testing.T) {
	onPlugins(t, plugins.Names, "", func(t *testing.T, w *pluginWorld) {
		work := func(people int) (lists, keys int) {
			want := w.populate(people)
			lists, keys = w.Count(plugins.Lists), w.Count(plugins.KeysScanned)
			assert.Equal(t, "the listing", w.listing("limit=5"), want)
			w.finishes("reseal", fmt.Sprint("current:", people))
			w.finishes("prune", fmt.Sprint("unconfigured_kept:", people))
			return w.Count(plugins.Lists) - lists, w.Count(plugins.KeysScanned) - keys
		}
		fewLists, fewKeys := work(30)
		lists, keys := work(120)
		if lists > 6*fewLists || keys > 6*fewKeys {
			t.Errorf("four times the people took %d listings of %d keys, up from %d of %d", lists, keys, fewLists, fewKeys)
		}
	})
}

func TestAListingThatIsCutShortFails(t *testing.T) {
	onPlugins(t, []string{"postgres", "gcs"}, "", func(t *testing.T, w *pluginWorld) {
		want := w.populate(60)
		assert.Equal(t, "the listing", w.listing(""), want)
		for _, order := range []plugins.Order{plugins.Sorted, plugins.OldestFirst, plugins.NewestFirst, plugins.Shuffled} {
			for _, keys := range []int{0, 1, 40} {
				w.CutListings(order, keys)
				answers(t, w.adminCall(http.MethodGet, adminPath+"connections", ""), http.StatusServiceUnavailable, "listing")
			}
			assert.Contains(t, w.lastLine("reseal").Error, "stop short", "query_timeout")
			assert.Contains(t, w.lastLine("prune").Error, "stop short")
		}
		w.MendListings()
		assert.Equal(t, "the listing", w.listing(""), want)
		assert.Equal(t, "markers left", len(w.markers()), 0)
	})
}

func TestPagesShowWhatWasStoredBeforeTheFirst(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "postgres", "")
	other := w.peer()
	other.start(w.settings(""))
	w.populate(2)
	other.listing("") // which leaves it an index
	w.populate(20)
	var first struct{ Next string }
	assert.NoError(t, w.adminCall(http.MethodGet, adminPath+"connections?limit=1", "").JSON(&first))
	rest := other.adminCall(http.MethodGet, adminPath+"connections?after="+first.Next, "")
	assert.Equal(t, "the rest, from another node", strings.Count(rest.Body, "unconfigured"), 19)
}

func TestPruneRemovesOnlyStaleMarkers(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "postgres", "")
	marker := func(dir string, age time.Duration) string {
		key := fmt.Sprintf("%s/zz-%d-x", dir, time.Now().Add(-age).Unix())
		w.put(key, []byte("marker"))
		return key
	}
	marker(storageRoot, 2*time.Hour)
	marker(holderDir(record.Nobody), 2*time.Hour)
	inUse := marker(storageRoot, time.Minute)
	w.finishes("prune", "leftovers:2")
	assert.Equal(t, "markers left", strings.Join(w.markers(), " "), inUse)
}

func TestRemoveNeedsNoListing(t *testing.T) {
	t.Parallel()
	const kept = withSignIn + "server team $UPSTREAM {\nshared alice\n}\n"
	for _, c := range []struct {
		plugin string
		fault  plugins.Fault
	}{{"redis", plugins.ListFails}, {"s3-ss098", plugins.ListFails}, {"dynamodb", plugins.ListHangs}} {
		t.Run(c.plugin, func(t *testing.T) {
			t.Parallel()
			w := newPluginWorld(t, c.plugin, kept+"server old $UPSTREAM")
			alice, bob := w.person("alice"), w.connected("bob")
			client := assert.Must(alice.SignIn(t.Context(), w.publicURL+"/mcp/demo"))
			defer client.Close()
			for _, name := range []string{"demo@work", "team", "old"} {
				connect(t, alice, name)
			}
			w.reload(w.settings(kept))

			w.On(c.fault)
			stdout, stderr, err := w.run("mcp-oauth", "remove", "--actor", "alice")
			assert.NoError(t, err)
			assert.Equal(t, "the result", stdout, "clients revoked: 1, disconnected: 2, revoked: 2, shared kept: 1, unconfigured not searched: 1\n")
			assert.Contains(t, stderr, "Warning", "no longer configured")
			assert.Contains(t, whoami(alice, "demo@work"), "not connected")
			w.finishes("disconnect?actor=bob&server=demo", "disconnected:1 revoked:1 unconfigured_not_searched:1")
			assert.Contains(t, whoami(bob, "demo"), "not connected")

			w.Off(c.fault)
			w.finishes("remove?actor=alice", "disconnected:1 revoked:1 shared_kept:1")
		})
	}
}

func TestRemoveCanBeKeptFromListing(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "dynamodb", "")
	w.connected("alice")
	w.On(plugins.ListFails) // a listing would end Caddy
	w.finishes("remove?actor=alice&search=0", "disconnected:1 revoked:1 unconfigured_not_searched:1")
	w.finishes("remove?actor=Alice&search=0", "not_found:1 unconfigured_not_searched:1")
	answers(t, w.adminCall(http.MethodPost, adminPath+"disconnect?actor=alice&server=mistyped&search=0", ""), http.StatusNotFound, "search is 0")
	answers(t, w.adminCall(http.MethodPost, adminPath+"disconnect?server=demo&search=0", ""), http.StatusBadRequest, "give an actor")
	connect(t, w.person("carol"), "demo@work")
	w.put(w.personOf("carol").key, []byte("damaged"))
	assert.Contains(t, w.lastLine("remove?actor=carol&search=0").Error, "only a listing")
	answers(t, w.adminCall(http.MethodPost, adminPath+"remove?actor=alice&search=soon", ""), http.StatusBadRequest, "search must be")
}

func TestRemoveFailsIfNothingNamesTheAccounts(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "postgres", "")
	alice := w.person("alice")
	connect(t, alice, "demo@work")
	w.put(w.personOf("alice").key, []byte("damaged"))
	w.On(plugins.ListFails)
	for range 2 {
		assert.Contains(t, w.lastLine("remove?actor=alice").Error, "listing")
	}
	w.Off(plugins.ListFails)
	assert.Equal(t, "the error", w.lastLine("remove?actor=alice").Error, "")
	assert.Contains(t, whoami(alice, "demo@work"), "not connected")
}

func TestACutThatHidesNothingButRecordsFails(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "postgres", "")
	w.populate(20)
	time.Sleep(20 * time.Millisecond) // so that the files' times differ
	for shard := range 16 {
		w.put(fmt.Sprintf("%s/bells/%02x", storageRoot, shard), []byte("x"))
	}
	w.CutListings(plugins.NewestFirst, 16)
	assert.Contains(t, w.lastLine("reseal").Error, "stop short")
}

func TestARemovalThatFailedHalfwayNeedsNoListingEither(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "postgres", "")
	alice := w.person("alice")
	connect(t, alice, "demo@work")
	w.On(plugins.ListFails)
	// A folder in place of its tombstone makes the account's record fail, and no other.
	obstacle := filepath.Join(w.storage, path.Dir(w.sessionOf("alice", "demo@work").key), "g0.ended")
	assert.NoError(t, os.Mkdir(obstacle, 0o700))
	assert.Contains(t, w.lastLine("remove?actor=alice").Error, "safe to run again")
	assert.NoError(t, os.Remove(obstacle))
	w.finishes("remove?actor=alice", "disconnected:1 revoked:1 unconfigured_not_searched:1")
}

func TestACallerWhoLeavesDoesNotEndCaddy(t *testing.T) {
	t.Parallel()
	w := newPluginWorld(t, "dynamodb", "")
	w.connected("alice")
	w.On(plugins.ListHangs)
	ctx, hangUp := context.WithCancel(t.Context())
	list := w.command(ctx, "mcp-oauth", "list")
	assert.NoError(t, list.Start())
	assert.Eventually(t, "the listing has begun", func() bool { return w.Count(plugins.Lists) > 0 })
	hangUp()
	_ = list.Wait()
	assert.Eventually(t, "Caddy has noticed", func() bool { return strings.Contains(w.log(), "context canceled") })
	w.Off(plugins.ListHangs)
	assert.Eventually(t, "the listing that hung has ended", func() bool { return w.Count(plugins.KeysScanned) > 0 })
	assert.Equal(t, "the listing", w.listing(""), "alice demo connected")

	w.On(plugins.Down) // nothing may be listed now
	assert.Contains(t, w.lastLine("remove?actor=alice").Error, "storage is unavailable")
	assert.Contains(t, w.lastLine("prune").Error, "storage is unavailable")
}

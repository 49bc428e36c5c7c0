package upgrade

import (
	"fmt"
	"net/http"
	"reflect"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// The clients that the provider knows beforehand.
const (
	configuredClient = "configured-client"
	machineClient    = "machine-client"
	clientSecret     = "client-secret"
)

// world is one test's gateway, with the provider and the MCP servers behind it.
type world struct {
	*testing.T
	provider *testbed.Provider
	upstream *testbed.Upstream
	stateful *testbed.Upstream // gives out session IDs

	publicURL string // the load balancer's, whose part the tests play
	serving   *node  // where requests go
	other     *node  // runs the other version; nil outside a cluster
	reversed  bool   // the current version serves first

	settings
}

func newWorld(t *testing.T) *world {
	w := &world{T: t, publicURL: "http://" + rig.Addr(), provider: testbed.NewProvider(testbed.ProviderOptions{})}
	t.Cleanup(w.provider.Close)
	w.provider.AddClient(testbed.Client{ID: machineClient, Secret: clientSecret})
	w.provider.AddClient(testbed.Client{ID: configuredClient, Secret: clientSecret, RedirectURIs: []string{w.publicURL + "/oauth/mcp/callback/configured"}})

	w.upstream = testbed.NewUpstream(w.provider, testbed.UpstreamOptions{})
	t.Cleanup(w.upstream.Close)
	w.upstream.Intercept(testbed.MCPPath, testbed.Interceptor(serveStream).When(func(r *http.Request) bool {
		return r.Method == http.MethodGet && r.Header.Get("Authorization") != ""
	}))
	w.stateful = testbed.NewUpstream(w.provider, testbed.UpstreamOptions{Stateful: true})
	t.Cleanup(w.stateful.Close)
	return w
}

// acrossVersions runs a test for each way in which one version takes over from the other.
// The test calls handOver at that point.
func acrossVersions(t *testing.T, test func(*world)) {
	for name, tenant := range map[string]string{"restart": "", "restart with tenant": "acme"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newSingleNode(t, tenant))
		})
	}
	onMixedClusters(t, test)
}

func newSingleNode(t *testing.T, tenant string) *world {
	w := newWorld(t)
	w.tenant = tenant
	w.serving = w.startNode(releasedBinary(t))
	return w
}

// onMixedClusters runs a test on a node of each version, for each storage, and with each node
// serving first.
func onMixedClusters(t *testing.T, test func(*world)) {
	t.Parallel()
	for name, start := range storages {
		for direction, reversed := range map[string]bool{"released to current": false, "current to released": true} {
			t.Run(name+"/"+direction, func(t *testing.T) {
				t.Parallel()
				w := newWorld(t)
				w.storage = start(t)
				w.serving, w.other = w.startNode(releasedBinary(t)), w.startNode(rig.CaddyBinary(t))
				if w.reversed = reversed; reversed {
					w.handOver()
				}
				test(w)
			})
		}
	}
}

var storages = map[string]func(rig.T) string{
	"file":  func(t rig.T) string { return fmt.Sprintf("storage file_system %q", t.TempDir()) },
	"redis": func(t rig.T) string { return "storage redis " + rig.StartRedis(t).Addr },
}

// handOver has the other node serve from now on. A single node restarts from the current binary.
func (w *world) handOver() {
	w.Helper()
	if w.other == nil {
		w.check(w.serving.RestartFrom(rig.CaddyBinary(w)))
		return
	}
	w.serving, w.other = w.other, w.serving
}

func (w *world) check(err error) {
	w.Helper()
	rig.Check(w, err)
}

func (w *world) equal(what string, got, want any) {
	w.Helper()
	if !reflect.DeepEqual(got, want) {
		w.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

// expectStatus takes the results of a request as they come.
func (w *world) expectStatus(want int) func(*testbed.Page, error) *testbed.Page {
	return func(page *testbed.Page, err error) *testbed.Page {
		w.Helper()
		w.check(err)
		if page.Status != want {
			w.Fatalf("got %d from %s, want %d: %s", page.Status, page.URL, want, page.Words())
		}
		return page
	}
}

// expectAtProvider fails unless the provider does just this while act runs.
// Discoveries and revocations are left out, because their number is not promised.
func (w *world) expectAtProvider(want testbed.Counts, act func()) {
	w.Helper()
	before := w.provider.Counts()
	act()
	after := w.provider.Counts()
	w.equal("what the provider did", testbed.Counts{
		Registrations:     after.Registrations - before.Registrations,
		Authorizations:    after.Authorizations - before.Authorizations,
		Exchanges:         after.Exchanges - before.Exchanges,
		Refreshes:         after.Refreshes - before.Refreshes,
		ClientCredentials: after.ClientCredentials - before.ClientCredentials,
		Reuses:            after.Reuses - before.Reuses,
	}, want)
}

// expectKept shows that the serving node has each account's tokens: the access token works as it
// is, and once that has expired, one refresh replaces it.
func (w *world) expectKept(accounts ...account) {
	w.Helper()
	callAll := func() {
		w.Helper()
		for _, a := range accounts {
			a.expectServed()
		}
	}
	w.expectAtProvider(testbed.Counts{}, callAll)

	var renewals testbed.Counts
	for _, a := range accounts {
		if a.user == machineClient {
			renewals.ClientCredentials++
		} else {
			renewals.Refreshes++
		}
	}
	w.provider.ExpireAccessTokens()
	w.expectAtProvider(renewals, callAll)
}

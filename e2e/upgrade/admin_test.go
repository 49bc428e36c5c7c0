package upgrade

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// outcome is the result of a command that changes storage.
type outcome struct{ Counts map[string]int }

// list returns a sorted line for each connection and approved client.
// It picks the fields, so that a later version may add others.
func (w *world) list(filter ...string) (lines []string) {
	w.Helper()
	type entry struct {
		Tenant, Actor           string
		Server, Account, Status string
		Scopes                  []string
		ConnectedBy             string `json:"connected_by"`
		Name, Connection        string // of a client
	}
	listing := manage[struct{ Connections, Clients []entry }](w, append([]string{"list"}, filter...)...)
	for _, e := range slices.Concat(listing.Connections, listing.Clients) {
		lines = append(lines, fmt.Sprintf("%+v", e))
	}
	slices.Sort(lines)
	return lines
}

// shownTo returns the connections on the person's own page.
func (w *world) shownTo(p person) any {
	w.Helper()
	var status struct {
		Connections []struct{ Server, Account, Status string }
	}
	w.check(w.expectStatus(http.StatusOK)(p.web().Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).JSON(&status))
	return status.Connections
}

func TestListShowsTheSame(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice")
		connected, _ := w.storeEveryKind()
		alice.account("demo").approvedClient()
		alice.account("staff").beginLogin()
		listed, shown := w.list(), w.shownTo(alice)
		if least := len(connected) + 2; len(listed) < least {
			w.Fatalf("got the list %q, want the client, the pending login and %d connections", listed, len(connected))
		}

		w.handOver()
		w.equal("the list", w.list(), listed)
		w.equal("alice's connections", w.shownTo(alice), shown)
	})
}

func TestOlderKeyOpensAndResealReplacesIt(t *testing.T) {
	acrossVersions(t, func(w *world) {
		underOldKey := w.person("alice").account("demo").connect()
		idle := w.person("bob").account("demo") // nothing but reseal rewrites its records
		client := idle.approvedClient()
		w.keys = rig.OtherKey + " " + rig.Key
		w.reload()
		underNewKey := w.person("carol").account("demo").connect()

		w.handOver()
		w.expectAtProvider(testbed.Counts{}, func() {
			underOldKey.expectServed()
			underNewKey.expectServed()
			client.caller().expectServed()
		})
		if first := manage[outcome](w, "reseal"); first.Counts["resealed"] == 0 {
			w.Fatalf("got %v, want records resealed", first)
		}
		w.equal("records resealed by a second run", manage[outcome](w, "reseal").Counts["resealed"], 0)

		w.keys = rig.OtherKey
		w.reload()
		w.handOver()
		client.refresh()
		w.expectKept(underOldKey, underNewKey, client.caller())
	})
}

func TestPruneTakesOnlyWhatItShould(t *testing.T) {
	acrossVersions(t, func(w *world) {
		w.extra = "server retired " + w.upstream.Endpoint
		w.reload()
		connected, disconnected := w.storeEveryKind()
		client := connected[0].approvedClient()
		w.person("alice").account("retired").connect()
		w.extra = ""
		w.reload()

		w.handOver()
		manage[outcome](w, "prune")
		w.equal("unconfigured connections after a plain prune", len(w.list("--status", "unconfigured")), 1)
		w.expectRevocation(func() { manage[outcome](w, "prune", "--unconfigured") })
		w.equal("unconfigured connections", len(w.list("--status", "unconfigured")), 0)

		w.expectKept(connected...)
		disconnected.expectNotConnected()
		client.refresh()
		client.caller().expectServed()
	})
}

func TestRemoveEndsAllOfOnePerson(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice, bob := w.person("alice").account("demo").connect(), w.person("bob")
		usual, named := bob.account("demo").connect(), bob.account("demo@work").connect()
		client := usual.approvedClient()
		who := []string{"--actor", "bob"}
		if w.tenant != "" {
			who = append(who, "--tenant", w.tenant)
		}

		w.handOver()
		w.expectRevocation(func() { manage[outcome](w, append([]string{"remove"}, who...)...) })
		w.equal("what is listed for bob", w.list(who...), []string(nil))
		for range 2 { // in a cluster, once on each node
			usual.expectNotConnected()
			named.expectNotConnected()
			client.expectEnded()
			w.expectKept(alice)
			w.handOver()
		}
	})
}

func (w *world) expectRevocation(act func()) {
	w.Helper()
	before := w.provider.Counts().Revocations
	if act(); w.provider.Counts().Revocations == before {
		w.Fatal("nothing was revoked at the provider")
	}
}

package mcpoauth

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// cost is storage calls, those in the background too, and the round trips that the caller waits for.
type cost struct{ calls, roundTrips int }

// costs pins what an operation costs after a quiet while, and sees that this is within its budget.
// Polls of the bell count only as far as the caller waits for them.
func (r *remote) costs(what string, want, budget cost, operation func()) {
	r.Helper()
	time.Sleep(10 * time.Second)
	r.costsNow(what, want, budget, operation)
}

func (r *remote) costsNow(what string, want, budget cost, operation func()) {
	r.Helper()
	r.set(func() { r.calls, r.delay = 0, roundTrip })
	begun := time.Now()
	operation()
	got := cost{roundTrips: int((time.Since(begun) + roundTrip - 1) / roundTrip)}
	time.Sleep(2 * time.Second)
	r.set(func() { got.calls, r.delay = r.calls, 0 })
	if got != want || got.calls > budget.calls || got.roundTrips > budget.roundTrips {
		r.Errorf("%s costs %+v, want %+v within %+v", what, got, want, budget)
	}
}

// inUse returns a node on a storage that has the keys which are written only once.
func (r *remote) inUse(more int) remoteNode {
	n := r.start(more)
	n.connect("first", "demo", n)
	return n
}

func TestBudgetOfAFirstRequest(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, people := cost{5, 3}, r.inUse(0).connectMany("p", 2)
		n := r.start(0)
		r.costs("a node's first", cost{4, 3}, budget, func() { n.expectServed(people[0]) })
		r.costs("another person's", cost{5, 3}, budget, func() { n.expectServed(people[1]) })
		r.costs("further ones, after one poll", cost{0, 1}, cost{0, 1}, func() {
			for range 100 {
				n.expectServed(people[0])
				n.expectServed(people[1])
			}
		})
	})
}

func TestBudgetWithoutAToken(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, n := cost{30, 14}, r.inUse(0)
		refused := func(person string) { n.expect(n.call(person, "demo"), "/oauth/mcp/connect/demo") }
		further := func(what string, request func()) {
			request() // this one may wait for the bell
			r.costsNow(what, cost{}, cost{}, func() {
				for range 100 {
					request()
				}
			})
		}
		r.costs("a first request while not connected", cost{30, 14}, budget, func() { refused("alice") })
		further("further ones", func() { refused("alice") })
		r.costs("a first handshake", cost{30, 14}, budget, func() {
			n.expect(n.do("bob", http.MethodPost, "/mcp/demo", `{"jsonrpc":"2.0","id":1,"method":"initialize"}`), "/oauth/mcp/connect/demo")
		})
		r.costs("a first request to a server with no sign-in", cost{30, 6}, budget, func() { n.expect(n.call("carol", "open"), "served") })
		further("further ones there", func() { n.expect(n.call("carol", "open"), "served") })

		other := r.start(0)
		other.connect("alice", "demo", other)
		n.expectServed("alice")
		assert.Equal(r, "the disconnect", other.do("alice", http.MethodPost, "/oauth/mcp/disconnect/demo", "").Code, http.StatusNoContent)
		further("further ones after a disconnect", func() { refused("alice") })
		other.connect("alice", "demo", other)
		n.expectServed("alice")
	})
}

func TestBudgetOfARefresh(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, n := cost{24, 12}, r.inUse(0)
		people := n.connectMany("p", 2)
		n.expect(n.call("p0", "jobs"), "served")
		time.Sleep(time.Hour)
		r.costs("of a token that was cached long ago", cost{19, 11}, budget, func() { n.expectServed(people[0]) })
		r.costs("on a new node", cost{21, 11}, budget, func() { r.start(0).expectServed(people[1]) })
		r.costs("of a machine token", cost{20, 12}, budget, func() { n.expect(n.call("p0", "jobs"), "served") })

		rejected := false
		r.set(func() {
			r.serve = func(*http.Request) (resp *http.Response) {
				if !rejected {
					rejected, resp = true, reply(http.StatusUnauthorized, "")
				}
				return resp
			}
		})
		r.costs("of a token that is rejected", cost{16, 10}, budget, func() { n.expectServed(people[0]) })
	})
}

func TestBudgetOfALogin(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, n, other := cost{60, 28}, r.inUse(0), r.start(0)
		r.costs("on one node", cost{53, 27}, budget, func() { n.connect("alice", "demo", n) })
		r.costs("on two", cost{55, 28}, budget, func() { n.connect("bob", "demo", other) })
		n.call("carol", "demo")
		r.costs("after a refusal", cost{46, 28}, budget, func() { n.connect("carol", "demo", other) })
	})
}

func TestBudgetOfAClientsRefresh(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, n := cost{8, 4}, r.inUse(0)
		g := n.approve("first")
		r.costs("the first", cost{7, 4}, budget, func() { g = n.keep(g, n.refresh(g)) })
		r.costs("on a new node", cost{7, 4}, budget, func() { n.keep(g, r.start(0).refresh(g)) })
		r.costs("a retry", cost{6, 4}, budget, func() { n.keep(g, n.refresh(g)) })
	})
}

func TestBudgetOfTheConnectionsPage(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, n := cost{200, 12}, r.inUse(46)
		connected := func(want int) func() {
			return func() {
				w := n.do("alice", http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")
				assert.Equal(r, "servers", strings.Count(w.Body.String(), `"status"`), 50)
				assert.Equal(r, "connected", strings.Count(w.Body.String(), `"connected"`), want+1) // the machine's always is
			}
		}
		r.costs("with nothing connected", cost{161, 10}, budget, connected(0))
		for i := range 46 {
			n.connect("alice", fmt.Sprint("more", i), n)
		}
		r.costs("with most connected", cost{176, 11}, budget, connected(46))
	})
}

func TestBudgetOfACrowdOnOneToken(t *testing.T) {
	onRemote(t, func(r *remote) {
		budget, first := cost{50, 30}, r.inUse(0)
		first.connect("manager", "team", first)
		crowd := func(server, user string) func() {
			return func() {
				n := r.start(0)
				all(make([]string, 1000), func(i int, _ string) {
					time.Sleep(time.Duration(i) * time.Microsecond)
					n.expect(n.call(fmt.Sprint("p", i), server), "served "+user)
				})
			}
		}
		r.costs("on a shared account", cost{9, 6}, budget, crowd("team", "manager"))
		r.costs("on a machine token that has yet to be got", cost{42, 13}, budget, crowd("jobs", "machine"))
		time.Sleep(time.Hour)
		r.costs("on a machine token that has expired", cost{26, 12}, budget, crowd("jobs", "machine"))
	})
}

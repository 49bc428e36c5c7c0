package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func (r *remote) atMost(what string, got, limit time.Duration) {
	if r.Helper(); got > limit {
		r.Errorf("%s: got %s, want at most %s", what, got, limit)
	}
	r.Logf("%s: %s", what, got)
}

func timed(work func()) time.Duration {
	begun := time.Now()
	work()
	return time.Since(begun)
}

// crowdOf keeps the race detector's run short.
func crowdOf(people int) int {
	if simInAHurry() {
		return people / 4
	}
	return people
}

// undisturbed has a person with a cached token call all the time while work runs.
func (n remoteNode) undisturbed(person string, work func()) {
	var over atomic.Bool
	var calling sync.WaitGroup
	n.expectServed(person)
	n.expectServed(person)
	calling.Go(func() {
		var longest time.Duration
		for ; !over.Load(); time.Sleep(50 * time.Millisecond) {
			longest = max(longest, timed(func() { n.expectServed(person) }))
		}
		n.r.atMost("the longest wait with a cached token", longest, 0)
	})
	time.Sleep(time.Second)
	work()
	over.Store(true)
	calling.Wait()
}

func TestACrowdOfExpiredTokensDrains(t *testing.T) {
	onRemote(t, func(r *remote) {
		nodes := []remoteNode{r.start(1), r.start(1)}
		people := r.start(0).connectMany("p", crowdOf(2000))
		nodes[0].connect("elsewhere", "more0", nodes[0])
		time.Sleep(time.Hour)
		nodes[0].connect("cached", "demo", nodes[0])
		r.set(func() { r.delay = roundTrip })
		nodes[0].undisturbed("cached", func() {
			time.AfterFunc(15*time.Second, func() {
				r.atMost("a refresh at another server", timed(func() { nodes[0].expect(nodes[0].call("elsewhere", "more0"), "served") }), 4*time.Second)
			})
			r.atMost("the drain", timed(func() {
				all(people, func(i int, person string) {
					time.Sleep(10 * time.Second * time.Duration(i) / time.Duration(len(people)))
					nodes[i%2].insist(person)
				})
			}), time.Duration(len(people))*time.Second/15)
		})
	})
}

func madeUp(holder record.HolderID) remoteGrant {
	return remoteGrant{ClientID: "https://client.test/id", Refresh: "mcpt_" + holder.String() + ".book.1.tag"}
}

func TestOneCallerCannotUseUpStorage(t *testing.T) {
	for name, request := range map[string]func(remoteNode, int){
		"a server with no sign-in": func(n remoteNode, _ int) { n.call("agent", "open") },
		"made-up accounts":         func(n remoteNode, i int) { n.call("agent", fmt.Sprint("demo@", i)) },
		"the connections page":     func(n remoteNode, _ int) { n.do("agent", http.MethodGet, "/oauth/mcp/", "") },
		"disconnects": func(n remoteNode, i int) {
			n.do("agent", http.MethodPost, fmt.Sprint("/oauth/mcp/disconnect/demo@", i), "")
		},
		"made-up refresh tokens": func(n remoteNode, i int) { n.refresh(madeUp(record.Hash(fmt.Sprint(i)))) },
		"some in another's name": func(n remoteNode, _ int) { n.refresh(madeUp(record.Identity{Actor: "first"}.HolderID())) },
		"some in nobody's name":  func(n remoteNode, _ int) { n.refresh(madeUp(record.Nobody)) },
	} {
		t.Run(name, func(t *testing.T) {
			onRemote(t, func(r *remote) {
				n := r.inUse(20)
				g := n.approve("first")
				time.Sleep(time.Hour)
				n.connect("cached", "demo", n)
				r.set(func() { r.delay = roundTrip })
				n.undisturbed("cached", func() {
					time.AfterFunc(3*time.Second, func() { r.atMost("another's refresh", timed(func() { n.expectServed("first") }), 5*time.Second) })
					time.AfterFunc(3*time.Second, func() { r.atMost("a client's refresh", timed(func() { n.keep(g, n.refresh(g)) }), 5*time.Second) })
					time.AfterFunc(3*time.Second, func() { r.atMost("a login", timed(func() { n.connect("new", "demo", n) }), 15*time.Second) })
					all(make([]string, crowdOf(1500)), func(i int, _ string) { request(n, i) })
					time.Sleep(20 * time.Second)
				})
			})
		})
	}
}

func TestFailuresThatDoNotLastHoldNobodyUp(t *testing.T) {
	for seed := range uint64(crowdOf(8)) {
		t.Run("", func(t *testing.T) {
			onRemote(t, func(r *remote) {
				nodes := []remoteNode{r.start(0), r.start(0)}
				people := nodes[0].connectMany("p", 100)
				grants := make([]remoteGrant, len(people))
				for i, person := range people {
					grants[i] = nodes[0].approve(person)
				}
				time.Sleep(time.Hour)
				r.set(func() { r.delay = roundTrip / 5 })
				r.failOneIn(100, seed)
				waits := make([]time.Duration, 2*len(people))
				all(append(people, people...), func(i int, person string) { waits[i] = nodes[i/len(people)].insist(person) })
				r.atMost("the longest wait", slices.Max(waits), 10*time.Second)
				all(people, func(i int, _ string) { nodes[1].keep(grants[i], nodes[1].refresh(grants[i])) })
			})
		})
	}
}

func TestTwoNodesRaceWithoutALock(t *testing.T) {
	onRemote(t, func(r *remote) {
		r.noLock = true
		nodes := []remoteNode{r.inUse(0), r.start(0)}
		r.set(func() { r.delay = roundTrip })
		for lead := time.Millisecond; lead < 10*roundTrip; lead += roundTrip / 4 {
			time.Sleep(time.Hour + time.Minute)
			all(make([]string, 2), func(i int, _ string) {
				time.Sleep(time.Duration(i) * lead)
				r.atMost("the wait", nodes[i].insist("first"), 3*time.Second)
			})
		}
	})
}

// Every call of a login fails once, in each way that it can.
func TestALoginGetsOverAnyOneFailure(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		for _, failure := range []error{errSimFault, errReplyLost, fs.ErrNotExist} {
			for at, calls := 0, 1; at < calls; at++ {
				person := fmt.Sprint(len(failure.Error()), "at", at)
				r.set(func() {
					calls, r.fault = 0, func(op, _ string) error {
						if calls++; calls != at+1 || errors.Is(failure, fs.ErrNotExist) && op != opLoad {
							return nil
						}
						return failure
					}
				})
				if took := timed(func() { n.connect(person, "demo", n) }); took > 2*time.Second {
					r.Errorf("%v at call %d: the login took %s", failure, at, took)
				}
				synctest.Wait()
				r.set(func() { r.fault = nil })
				r.start(0).expectServed(person)
			}
		}
	})
}

// The session is in its second generation, so it is found by a tombstone and a record.
func TestThePageGetsOverAnyOneFalseAbsence(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		n.do("first", http.MethodPost, "/oauth/mcp/disconnect/demo", "")
		n.connect("first", "demo", n)
		page := func() string {
			return n.do("first", http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json").Body.String()
		}
		want := page()
		assert.Equal(r, "connected, with the machine's", strings.Count(want, `"connected"`), 2)
		for _, hidden := range []string{position{id: n.connection("first").ID}.genEndKey(), position{id: n.connection("first").ID, gen: 1}.recordKey()} {
			r.set(func() {
				r.fault = func(_, key string) error {
					if key != hidden {
						return nil
					}
					hidden = ""
					return fs.ErrNotExist
				}
			})
			assert.Equal(r, "the page", page(), want)
			r.set(func() { assert.Equal(r, "the key that was not read", hidden, "") })
		}
	})
}

func TestTwoProcessesRefreshAPersonsClients(t *testing.T) {
	onRemote(t, func(r *remote) {
		nodes := []remoteNode{r.inUse(0), r.start(0)}
		grants, next := make([]remoteGrant, 12), make([]remoteGrant, 24)
		for i := range grants {
			grants[i] = nodes[0].approve("first")
		}
		r.set(func() { r.delay = roundTrip })
		all(make([]string, len(next)), func(i int, _ string) {
			time.Sleep(time.Duration(i/12) * time.Second)
			next[i] = nodes[i/12].keep(grants[i%12], nodes[i/12].refresh(grants[i%12]))
		})
		for i := range grants {
			assert.Equal(r, "both have the same successor", next[i].Refresh, next[i+12].Refresh)
			nodes[0].keep(next[i], nodes[0].refresh(next[i]))
		}
	})
}

// listen opens a stream, and returns a function that reports whether it has closed.
func (n remoteNode) listen(person, server string) (closed func() bool) {
	n.r.set(func() {
		n.r.serve = func(req *http.Request) *http.Response {
			body, events := io.Pipe()
			context.AfterFunc(req.Context(), func() { events.Close() })
			return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {eventStream}}, Body: body}
		}
	})
	var over atomic.Bool
	go func() {
		n.do(person, http.MethodGet, "/mcp/"+server, "")
		over.Store(true)
	}()
	return over.Load
}

func (r *remote) expectClosed(streams []func() bool, want int) {
	r.Helper()
	assert.Equal(r, "closed streams", len(slices.DeleteFunc(slices.Clone(streams), func(closed func() bool) bool { return !closed() })), want)
}

func TestStreamsClosePromptlyInACrowd(t *testing.T) {
	onRemote(t, func(r *remote) {
		n, other := r.start(0), r.start(0)
		people := n.connectMany("p", crowdOf(1000))
		n.connect("manager", "team", n)
		var own, shared []func() bool
		for _, person := range people {
			own = append(own, n.listen(person, "demo"))
		}
		for _, person := range people[:len(people)/2] {
			shared = append(shared, n.listen(person, "team"))
		}
		time.Sleep(5 * time.Second)
		r.set(func() { r.delay = roundTrip })

		all(people[:5], func(i int, person string) {
			time.Sleep(time.Duration(i) * 300 * time.Millisecond)
			other.do(person, http.MethodPost, "/oauth/mcp/disconnect/demo", "")
			r.atMost("the stream's end", timed(func() {
				for end := time.Now().Add(time.Minute); !own[i]() && time.Now().Before(end); {
					time.Sleep(10 * time.Millisecond)
				}
			}), 2*time.Second)
		})
		time.Sleep(5 * time.Second)
		r.expectClosed(append(own, shared...), 5)

		r.set(func() { r.delay = roundTrip / 5 })
		other.do("manager", http.MethodPost, "/oauth/mcp/disconnect/team", "")
		time.Sleep(time.Second)
		r.expectClosed(shared, len(shared))
	})
}

func TestANodeThatIsCutOffClosesItsStreams(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		streams := []func() bool{n.listen("first", "demo")}
		for _, outage := range []struct {
			lasts  time.Duration
			closed int
		}{{55 * time.Second, 0}, {55 * time.Second, 0}, {62 * time.Second, 1}} {
			time.Sleep(5 * time.Second)
			r.set(func() { n.client.cutOff = true })
			time.Sleep(outage.lasts)
			r.expectClosed(streams, outage.closed)
			r.set(func() { n.client.cutOff = false })
		}
	})
}

func TestOnlyALaterRemovalClosesASharedStream(t *testing.T) {
	onRemote(t, func(r *remote) {
		n, other := r.inUse(0), r.start(0)
		n.connect("manager", "team", n)
		id := person.ID(record.Identity{Actor: "alice"}.HolderID(), simBase)
		remove := func() {
			assert.NoError(r, record.Change(r.Context(), other.h.store, id, touch))
			assert.Must(other.h.store.End(r.Context(), id))
		}
		remove()
		time.Sleep(time.Minute)

		// Each of these comes between the request and the stream's first check.
		for closed, meanwhile := range []func(){func() { assert.NoError(r, other.h.store.Ring(id.Holder)) }, remove} {
			streams := []func() bool{n.listen("alice", "team")}
			synctest.Wait()
			time.Sleep(time.Millisecond)
			meanwhile()
			assert.NoError(r, n.h.store.poll(r.Context()))
			time.Sleep(5 * time.Second)
			r.expectClosed(streams, closed)
		}
	})
}

func TestAResultNeedsNoStorage(t *testing.T) {
	for _, method := range []string{"initialize", "tools/call"} {
		t.Run(method, func(t *testing.T) {
			onRemote(t, func(r *remote) {
				n := r.inUse(0)
				n.connect("manager", "team", n)
				r.set(func() {
					r.serve = func(*http.Request) *http.Response {
						r.set(func() { n.client.cutOff = true })
						time.Sleep(5 * time.Second)
						resp := reply(http.StatusOK, "the result")
						resp.Header.Set(sessionHeader, "the server's own")
						return resp
					}
				})
				w := n.do("alice", http.MethodPost, "/mcp/team", `{"jsonrpc":"2.0","id":1,"method":"`+method+`"}`)
				n.expect(w, "the result")
				id := w.Header().Get(sessionHeader)
				assert.Equal(r, "it has a signed session ID", strings.HasPrefix(id, "the server's own."), method == "initialize")
				assert.Equal(r, "it has the bare one", id == "the server's own", false)
			})
		})
	}
}

func readOnly(op, _ string) error {
	if op == opLoad {
		return nil
	}
	return errors.New("no space left")
}

func TestReadOnlyStorageRefusesPromptly(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		time.Sleep(time.Hour)
		r.set(func() { r.fault = readOnly })
		r.atMost("the refusal", timed(func() { n.expect(n.call("first", "demo"), "storage is unavailable") }), 3*time.Second)
		r.atMost("those of a queue", timed(func() {
			all(make([]string, 40), func(int, string) {
				n.expect(n.do("alice", http.MethodGet, "/oauth/mcp/connect/demo", ""), "storage is unavailable")
			})
		}), 3*time.Second)
		assert.Contains(r, fmt.Sprint(r.log.FilterMessage("request failed").All()), "no space left")
		r.set(func() { r.fault = nil })
		r.atMost("the wait afterwards", n.insist("first"), 0)
	})
}

func TestAStreamNeedsNoWrite(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		n.connect("manager", "team", n)
		n.expect(n.do("manager", http.MethodGet, "/mcp/team", ""), "served manager") // this stores the signing key
		r.set(func() { r.fault = readOnly })
		streams := []func() bool{n.listen("first", "demo"), n.listen("alice", "team")}
		time.Sleep(5 * time.Minute)
		r.expectClosed(streams, 0)
	})
}

func TestAnEditKeepsAnInheritedMark(t *testing.T) {
	onRemote(t, func(r *remote) {
		n := r.inUse(0)
		n.do("alice", http.MethodPost, "/mcp/demo", `{"jsonrpc":"2.0","id":1,"method":"initialize"}`)
		n.redirect(n.do("alice", http.MethodGet, "/oauth/mcp/connect/demo", ""))
		c := n.connection("alice")
		r.set(func() { r.values[position{id: c.ID}.termEndKey()] = tombstone() })
		r.start(0).call("alice", "demo")
		ses := assert.Must(c.Read(r.Context()))
		assert.Equal(r, "it has been edited", ses.Challenge != nil, true)
		assert.Equal(r, "it is still marked", ses.Awaited, true)
	})
}

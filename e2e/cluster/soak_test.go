package cluster

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

var (
	rotations = flag.Int("rotations", 100, "how many token rotations the soak lasts at least")
	seed      = flag.Uint64("seed", 1, "chooses the soak's callers, reloads and restarts")
)

const (
	soakPeople  = 8
	soakCallers = 12

	// rejectHeader has the server reject a call once. Expiring tokens at the provider instead could
	// also hit the replay, after which the gateway rightly gives up.
	rejectHeader = "Mcp-Reject-Once"
)

// soak is load on a cluster whose nodes come and go.
type soak struct {
	*cluster
	people []*person

	served, cutOff, hangUps atomic.Int64
}

func TestSoak(t *testing.T) {
	onClusters(t, 3, func(c *cluster) {
		s := &soak{cluster: c}
		s.prepare()
		random, began := rand.New(rand.NewPCG(*seed, 0)), time.Now()

		ctx, cancel := context.WithCancel(c.Context())
		var callers sync.WaitGroup
		stop := func() {
			cancel()
			callers.Wait()
		}
		defer stop()
		for i := range uint64(soakCallers) {
			callers.Go(func() { s.keepCalling(ctx, rand.New(rand.NewPCG(*seed, i+1))) })
		}
		var reloads, restarts int
		for !c.Failed() && (c.provider.Counts().Refreshes < *rotations || reloads == 0 || restarts == 0) {
			time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
			if n := c.nodes[random.IntN(len(c.nodes))]; random.IntN(2) == 0 {
				n.reload()
				reloads++
			} else {
				c.check(n.Restart())
				restarts++
			}
		}
		stop()

		testbed.CloseIdleConnections() // one that was busy during the last reload may be closing only now
		for _, p := range s.people {
			p.expect(p.call(c.nodes[0], rejectHeader, "last for "+p.browser.User))
			p.expectServed(c.nodes...)
		}
		counts := c.provider.Counts()
		c.Logf("seed %d, %s: %d rotations, %d reloads, %d restarts, %d spent tokens sent; calls: %d served, %d met a closed port or connection, %d hung up",
			*seed, time.Since(began).Round(time.Second), counts.Refreshes, reloads, restarts, counts.Reuses,
			s.served.Load(), s.cutOff.Load(), s.hangUps.Load())
		c.equal("spent tokens sent", counts.Reuses, 0)
	})
}

// prepare brings about all three kinds of refresh: early, on expiry and on rejection.
func (s *soak) prepare() {
	s.provider.StopRecording()
	s.upstream.StopRecording()
	s.provider.Intercept(testbed.TokenPath, claimLifetime(time.Second))
	s.provider.Intercept(testbed.TokenPath, testbed.Delay(testbed.After, 100*time.Millisecond)) // for changes to fall into
	var rejected sync.Map
	s.upstream.Intercept(testbed.MCPPath, testbed.Respond(http.StatusUnauthorized, "", "WWW-Authenticate", `Bearer error="invalid_token"`).
		When(func(r *http.Request) bool {
			id := r.Header.Get(rejectHeader)
			_, again := rejected.LoadOrStore(id, true)
			return id != "" && !again
		}))
	for i := range soakPeople {
		p := s.connected(fmt.Sprint("person", i))
		p.browser.Timeout = lease          // no node dies, so nobody should have to wait one out
		p.browser.Header.Del("Connection") // or the load would use up the ports
		s.people = append(s.people, p)
	}
}

func (s *soak) keepCalling(ctx context.Context, random *rand.Rand) {
	for ctx.Err() == nil && !s.Failed() {
		time.Sleep(10 * time.Millisecond)
		p, n := s.people[random.IntN(len(s.people))], s.nodes[random.IntN(len(s.nodes))]
		browser, rejection := p.via(n), ""
		if random.IntN(100) == 0 {
			rejection = strconv.FormatUint(random.Uint64(), 10)
		}
		hasty := random.IntN(20) == 0
		if hasty {
			browser.Timeout = 50 * time.Millisecond
		}

		reply, err := browser.CallRaw(mcpPath, whoami, rejectHeader, rejection)
		switch got := (outcome{reply, err}); {
		case got.servedAs(p):
			s.served.Add(1)
		case os.IsTimeout(err) && hasty:
			s.hangUps.Add(1)
		case err != nil && !os.IsTimeout(err): // a node is down, or has closed an earlier config's connection
			s.cutOff.Add(1)
		default:
			s.Errorf("%s got %v", p.browser.User, got)
		}
	}
}

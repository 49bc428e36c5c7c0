package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// endless writes JSON until the reader leaves, or far more than any limit.
func endless(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	_, err := io.WriteString(w, `{"padding":"`)
	for i := 0; err == nil && i < 1024; i++ {
		_, err = io.WriteString(w, strings.Repeat("x", 64<<10))
	}
}

func TestProviderReplyLimits(t *testing.T) {
	tooLarge := func(b *quirkBed) { b.refuses("limit of 1 MiB") }
	runQuirks(t, []quirk{
		{"resource metadata", func(b *quirkBed) { b.u.Intercept(testbed.ResourceMetadataPath, endless) }, tooLarge},
		{"provider metadata", func(b *quirkBed) { b.p.Intercept(testbed.MetadataPath, endless) }, tooLarge},
		{"registration", func(b *quirkBed) { b.p.Intercept(testbed.RegisterPath, endless) }, tooLarge},
		{"token", nil, func(b *quirkBed) {
			b.works()
			b.p.Intercept(testbed.TokenPath, testbed.Interceptor(endless).Times(1))
			b.p.ExpireAccessTokens()
			assert.Contains(b.t, b.whoami(), "limit of 1 MiB")
			b.edit(endPauses)
			assert.Equal(b.t, "caller, as the tokens were kept", b.whoami(), b.name)
		}},
		{"headers", func(b *quirkBed) {
			b.p.Intercept(testbed.MetadataPath, testbed.Respond(200, "{}", "X-Padding", strings.Repeat("x", 300<<10)))
		}, func(b *quirkBed) { answers(b.t, b.login(), http.StatusServiceUnavailable, "headers exceeded") }},
		{"a reply that stalls", func(b *quirkBed) {
			b.p.Intercept(testbed.MetadataPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				_ = http.NewResponseController(w).Flush()
				<-r.Context().Done()
			})
		}, func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusServiceUnavailable, "timed out")
			b.sent("/*", 1)
		}},
	})
}

// crowd has a thousand callers do something, fifty at a time. The bound on what
// that causes grows with the time taken, since a pause may end meanwhile.
func (b *quirkBed) crowd(s *testbed.Server, path string, atOnce int, pause time.Duration, do func(i int) (ok bool)) {
	b.t.Helper()
	before, began := len(s.Requests(path)), time.Now()
	var wrong atomic.Int64
	together(50, func(worker int) {
		for i := range 20 {
			if !do(worker*20 + i) {
				wrong.Add(1)
			}
		}
	})
	assert.Equal(b.t, "callers with the wrong answer", wrong.Load(), 0)
	got, most := len(s.Requests(path))-before, atOnce*(1+int(time.Since(began)/pause))
	if b.t.Logf("%d requests on %s", got, path); got < 1 || got > most {
		b.t.Errorf("want 1 to %d", most)
	}
}

func TestAThousandCallersDoNotHammerAProvider(t *testing.T) {
	connects := func(b *quirkBed, status int) func(int) bool {
		return func(i int) bool {
			return assert.Must(b.g.person(fmt.Sprint(b.name, "-", i)).Do(http.MethodGet, b.link(), "")).Status == status
		}
	}
	calls := func(b *quirkBed, words string) func(int) bool {
		return func(int) bool { return strings.Contains(b.whoami(), words) }
	}
	down := testbed.Respond(http.StatusServiceUnavailable, "")
	runQuirks(t, []quirk{
		{"discovery is down", func(b *quirkBed) { b.p.Intercept(testbed.MetadataPath, down) }, func(b *quirkBed) {
			b.crowd(b.p.Server, testbed.MetadataPath, freeFailures+1, failedDiscoveryLife, connects(b, 503))
		}},
		{"registration is down", func(b *quirkBed) { b.p.Intercept(testbed.RegisterPath, down) }, func(b *quirkBed) {
			b.crowd(b.p.Server, "/*", 2, 2*time.Second, connects(b, 503))
		}},
		{"refresh is down", nil, func(b *quirkBed) {
			b.works()
			b.p.Intercept(testbed.TokenPath, down)
			b.p.ExpireAccessTokens()
			b.crowd(b.p.Server, "/*", 1, 2*time.Second, calls(b, "unavailable"))
		}},
		{"the server rejects every token", nil, func(b *quirkBed) {
			b.works()
			b.u.Intercept(testbed.MCPPath, testbed.Respond(http.StatusUnauthorized, ""))
			b.crowd(b.p.Server, "/*", 4, 5*time.Second, calls(b, "rejects even a new token"))
		}},
	})
}

func TestADeeplyNestedFieldCostsNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for _, path := range []string{testbed.MetadataPath, testbed.RegisterPath, testbed.TokenPath} {
		w.provider.Intercept(path, testbed.EditJSON(func(doc map[string]any) {
			doc["deep"] = json.RawMessage(strings.Repeat("[", 9998) + strings.Repeat("]", 9998))
		}))
	}
	alice := w.connected("alice")
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller after a refresh", whoami(alice, "demo"), "alice")
}

// Command soak checks that replies survive a long silence in the gateway: listening streams,
// streamed calls and slow calls, with and without encode, over HTTP/1.1 and HTTP/2 on either side.
//
//	go run ./cmd/soak [-idle 5m]
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

var idle = flag.Duration("idle", 5*time.Minute, "how long the upstream stays silent")

// leeway is how long anything may take that should be immediate.
const leeway = 30 * time.Second

const siteBlock = `%s {
	tls %s %s
	%s
	mcp_oauth {
		public_url %[1]s
		encryption_key %[5]s
		actor alice
		%s
	}
}
`

const serverBlock = `server h%d-%d %s {
	grant client_credentials
	client_id soak
	client_secret soak
	issuer %s
	transport http {
		tls_trust_pool file %s
	}
}
`

// exchange is a request, and what the upstream sends before and after its silence.
type exchange struct {
	name, method, contentType, before, after string
}

// bulk is long enough for encode to compress.
var bulk = `{"jsonrpc":"2.0","id":1,"result":{"text":"` + strings.Repeat("a", 2000) + `"}}`

var exchanges = []exchange{
	{"silent stream", http.MethodGet, "text/event-stream", "", "data: {}\n\n"},
	{"streamed call", http.MethodPost, "text/event-stream", "data: " + bulk + "\n\n", "data: {}\n\n"},
	{"slow call", http.MethodPost, "application/json", "", bulk},
}

func main() {
	flag.Parse()
	rig.Main(soak)
}

func soak(t rig.T) {
	certificate := rig.NewCertificate(t)
	provider := testbed.NewProvider(testbed.ProviderOptions{})
	t.Cleanup(provider.Close)
	provider.SetTokenLifetime(time.Minute) // so that each stream outlives its token
	provider.AddClient(testbed.Client{ID: "soak", Secret: "soak"})

	var servers, caddyfile string
	for _, version := range []int{1, 2} {
		for i, e := range exchanges {
			servers += fmt.Sprintf(serverBlock, version, i, e.startUpstream(t, version, provider), provider.Issuer, certificate.File)
		}
	}
	sites := map[string]string{"": "https://" + rig.Addr(), "encode gzip": "https://" + rig.Addr()}
	for encode, url := range sites {
		caddyfile += fmt.Sprintf(siteBlock, url, certificate.File, certificate.KeyFile, encode, rig.Key, servers)
	}
	rig.StartCaddy(t, caddyfile)

	var running sync.WaitGroup
	var failures atomic.Int64
	for encode, url := range sites {
		for _, v := range []struct{ caller, upstream int }{{1, 1}, {1, 2}, {2, 1}, {2, 2}} {
			for i, e := range exchanges {
				running.Go(func() {
					outcome := "ok"
					if err := e.run(certificate, fmt.Sprintf("%s/mcp/h%d-%d", url, v.upstream, i), v.caller); err != nil {
						failures.Add(1)
						outcome = err.Error()
					}
					t.Logf("%-13s  caller HTTP/%d  upstream HTTP/%d  %-11s  %s", e.name, v.caller, v.upstream, encode, outcome)
				})
			}
		}
	}
	running.Wait()
	if n := failures.Load(); n > 0 {
		t.Fatalf("%d exchanges failed", n)
	}
}

func (e exchange) streams() bool { return e.contentType == "text/event-stream" }

func (e exchange) startUpstream(t rig.T, version int, provider *testbed.Provider) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, ok := provider.Lookup(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")); !ok {
			http.Error(w, "no valid token", http.StatusUnauthorized)
			return
		}
		if r.ProtoMajor != version {
			http.Error(w, r.Proto, http.StatusHTTPVersionNotSupported)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", e.contentType)
		send := func(text string) {
			_, _ = io.WriteString(w, text)
			w.(http.Flusher).Flush()
		}
		if e.streams() {
			send(e.before)
		}
		time.Sleep(*idle)
		send(e.after)
		if e.streams() {
			<-r.Context().Done() // so that only a flush can deliver the event
		}
	}))
	server.EnableHTTP2 = version == 2
	server.StartTLS()
	t.Cleanup(func() { _ = server.Config.Close() })
	return server.URL
}

func (e exchange) run(certificate *rig.Certificate, url string, version int) error {
	ctx, cancel := context.WithTimeout(context.Background(), *idle+leeway)
	defer cancel()
	var body io.Reader
	if e.method == http.MethodPost {
		body = strings.NewReader(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"wait"}}`)
	}
	req, err := http.NewRequestWithContext(ctx, e.method, url, body)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "application/json, text/event-stream")
	req.Header.Set("Content-Type", "application/json")
	transport := certificate.Transport()
	transport.ForceAttemptHTTP2 = version == 2

	began := time.Now()
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK || resp.ProtoMajor != version {
		return fmt.Errorf("got %s %s", resp.Proto, resp.Status)
	}
	if err := expect(resp.Body, e.before); err != nil {
		return err
	}
	if waited := time.Since(began); e.streams() && waited > leeway {
		return fmt.Errorf("the stream's start was held back for %s", waited)
	}
	return expect(resp.Body, e.after)
}

func expect(r io.Reader, want string) error {
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, len(want), err)
	}
	if string(got) != want {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}

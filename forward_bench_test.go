package mcpoauth

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// cannedServer answers every request with the same JSON.
type cannedServer []byte

func (reply cannedServer) RoundTrip(r *http.Request) (*http.Response, error) {
	_, err := io.Copy(io.Discard, r.Body)
	r.Body.Close()
	return &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}},
		ContentLength: int64(len(reply)), Body: io.NopCloser(bytes.NewReader(reply)),
	}, err
}

// BenchmarkForward measures the handler's own work, without the network.
// e2e/cmd/bench measures whole processes against their peers.
func BenchmarkForward(b *testing.B) {
	for _, c := range []struct {
		name         string
		people, size int
		denied       []string
	}{
		{"1KB", 1, 1 << 10, nil},
		{"1KB, 100000 people", 100_000, 1 << 10, nil},
		{"1KB, tool rules", 1, 1 << 10, []string{"delete_*"}},
		{"1MB", 1, 1 << 20, nil},
		{"1MB, tool rules", 1, 1 << 20, []string{"delete_*"}},
	} {
		b.Run(c.name, func(b *testing.B) {
			h := provisioned(b, b.TempDir(), seal.NewKey(), &Server{Name: "demo", URL: "http://127.0.0.1:1/mcp", DenyTools: c.denied})
			h.catalog.Servers[0].Transport = cannedServer(strings.Repeat(" ", 1<<10))
			h.store.storage = newCountingStorage() // which is quicker to fill
			people := make([]any, c.people)
			for i := range people {
				people[i] = fmt.Sprint("person", i)
				conn := h.sessions.Connection(record.Identity{Actor: people[i].(string)}, upstream.Target{Server: h.catalog.Servers[0]})
				assert.NoError(b, connectDirectly(h.store, conn, "token"))
				assert.Must(conn.Credential(b.Context()))
			}
			body := `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{"text":"` + strings.Repeat("x", c.size) + `"}}}`
			request := httptest.NewRequest(http.MethodPost, "http://localhost/mcp/demo", strings.NewReader(body))
			request.Header.Set("Content-Type", "application/json")
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				w, repl := &httptest.ResponseRecorder{}, caddy.NewReplacer()
				repl.Set("person", people[i%len(people)])
				request.Body = io.NopCloser(strings.NewReader(body))
				if err := h.ServeHTTP(w, caddyhttp.PrepareRequest(request, repl, w, new(caddyhttp.Server)), nil); err != nil || w.Code != http.StatusOK {
					b.Fatal(w.Code, err)
				}
			}
		})
	}
}

package integration

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// rawStatus sends text as it is, and returns the status of the reply.
func (g *gateway) rawStatus(text string) int {
	conn := assert.Must(net.Dial("tcp", strings.TrimPrefix(g.origin, "http://")))
	defer conn.Close()
	assert.NoError(g.t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	assert.Must(io.WriteString(conn, text))
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	assert.NoError(g.t, err)
	conn.Close()
	resp.Body.Close()
	return resp.StatusCode
}

// beginRaw sends a request, such as "GET /", and never reads the reply.
func (g *gateway) beginRaw(request, headers, body string) (hangUp func()) {
	conn := assert.Must(net.Dial("tcp", strings.TrimPrefix(g.origin, "http://")))
	hangUp = func() { conn.Close() }
	g.t.Cleanup(hangUp)
	assert.Must(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n%s\r\n\r\n%s", request, len(body), headers, body))
	return hangUp
}

func TestRequestLimits(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.upstream.StopRecording()
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		fmt.Fprint(rw, assert.Must(io.Copy(io.Discard, r.Body)))
	}))
	const head = "POST /mcp/demo HTTP/1.1\r\nHost: localhost\r\nX-User: alice\r\n"
	answers(t, assert.Must(alice.Do(http.MethodPost, "/mcp/demo", strings.Repeat("x", 16<<20))), http.StatusOK, "16777216")
	assert.Equal(t, "one byte more, before it is sent", w.rawStatus(head+"Content-Length: 16777217\r\n\r\n"), http.StatusRequestEntityTooLarge)
	assert.Equal(t, "a huge header", w.rawStatus(head+"Mcp-Param-X: "+strings.Repeat("x", 24<<10)+"\r\n\r\n"), http.StatusRequestHeaderFieldsTooLarge)
	assert.Equal(t, "a huge query", w.rawStatus("GET /oauth/mcp/callback/demo?"+strings.Repeat("x", 24<<10)+" HTTP/1.1\r\n\r\n"), http.StatusRequestHeaderFieldsTooLarge)

	w.reload(w.settings("max_request_body 1KiB", ""))
	answers(t, assert.Must(alice.Do(http.MethodPost, "/mcp/demo", strings.Repeat("x", 1025))), http.StatusRequestEntityTooLarge, "1024 bytes", "max_request_body")
	chunked := head + "Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"
	assert.Equal(t, "chunked, at the limit", w.rawStatus(fmt.Sprintf(chunked, 1024, strings.Repeat("x", 1024))), http.StatusOK)
	assert.Equal(t, "chunked, over it", w.rawStatus(fmt.Sprintf(chunked, 1025, strings.Repeat("x", 1025))), http.StatusRequestEntityTooLarge)
}

func TestPooledBodiesNeverMix(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.start(w.settings("", ""))
	alice := w.connected("alice")
	w.upstream.StopRecording()
	w.upstream.SetHandler(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		// Answering first leaves the transport still sending when the handler moves on.
		_ = http.NewResponseController(rw).EnableFullDuplex()
		_ = http.NewResponseController(rw).Flush()
		sum := sha256.New()
		_, _ = io.Copy(sum, r.Body)
		fmt.Fprintf(rw, "%x", sum.Sum(nil))
	}))
	var callers sync.WaitGroup
	for caller := range 8 {
		callers.Go(func() {
			sizes := rand.New(rand.NewPCG(1, uint64(caller)))
			for range 8 {
				body := strings.Repeat(fmt.Sprint(caller), 1<<sizes.IntN(21)+sizes.IntN(3)-1)
				if page := assert.Must(alice.Do(http.MethodPost, "/mcp/demo", body)); page.Body != fmt.Sprintf("%x", sha256.Sum256([]byte(body))) {
					t.Errorf("a body of %d bytes changed on its way: %v", len(body), page)
				}
			}
		})
	}
	callers.Wait()
}

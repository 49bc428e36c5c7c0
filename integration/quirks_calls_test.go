package integration

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// passedThrough shows that a reply reaches the caller, is not replayed, and leaves the grant alone.
func passedThrough(name, method string, status int, body string, headers ...string) quirk {
	return quirk{name, nil, func(b *quirkBed) {
		b.works()
		before := len(b.u.Requests("/*"))
		b.u.Intercept(testbed.MCPPath, testbed.Respond(status, body, headers...).Times(1))
		page := assert.Must(b.person.Do(method, b.mcp(), ""))
		answers(b.t, page, status, body)
		assert.Equal(b.t, "challenge and redirect", page.Header.Get(wwwAuth)+page.Header.Get("Location"), "")
		assert.Equal(b.t, "requests", len(b.u.Requests("/*")), before+1)
		assert.Equal(b.t, "caller", b.whoami(), b.name)
		b.sent(testbed.TokenPath, 1)
	}}
}

func TestQuirksOfRefusedCalls(t *testing.T) {
	runQuirks(t, []quirk{
		{"early-401/connection closed", func(b *quirkBed) {
			b.u.Intercept(testbed.MCPPath, testbed.EditReply(func(reply *httptest.ResponseRecorder) { reply.Header().Set("Connection", "close") }))
		}, func(b *quirkBed) {
			b.works()
			b.p.ExpireAccessTokens()
			text := strings.Repeat("long ", 50_000)
			assert.Equal(b.t, "the body arrived whole", assert.Must(b.person.CallTool(b.mcp(), "echo", map[string]any{"text": text})).Text() == text, true)
			b.sent(testbed.TokenPath, 2)
		}},
		passedThrough("expiry-not-401/a in the result", "POST", 200, `{"jsonrpc":"2.0","id":1,"result":{"isError":true}}`),
		passedThrough("expiry-not-401/b 400", "POST", 400, `{"error":"invalid_client"}`),
		passedThrough("expiry-not-401/c 500", "POST", 500, "oops"),
		passedThrough("expiry-not-401/d 307", "POST", 307, "", "Location", "/login"),
		passedThrough("expiry-not-401/e 403", "POST", 403, "no", wwwAuth, `Bearer error="insufficient_scope"`),
		{"expiry-not-401/reconnect by hand", nil, func(b *quirkBed) { b.works(); answers(b.t, b.startOver(), 200); b.sent(testbed.TokenPath, 2) }},
		{"step-up/union", nil, func(b *quirkBed) {
			b.works()
			assert.Equal(b.t, "link", b.call("write").ConnectURL(), b.link())
			callback := assert.Must(b.person.UntilCallback(b.link()))
			assert.Equal(b.t, "caller meanwhile", b.whoami(), b.name)
			assert.Must(b.person.Get(callback))
			assert.Equal(b.t, "scope", b.lastForm(testbed.AuthorizePath).Get("scope"), "read write")
			assert.Equal(b.t, "result", b.call("write").Text(), "written")
			assert.Equal(b.t, "refreshes", b.p.Counts().Refreshes, 0)
		}},
		{"step-up/not granted", func(b *quirkBed) {
			b.p.Intercept(testbed.AuthorizePath, testbed.EditForm(func(form url.Values) { form.Set("scope", "read") }))
		}, stepsUpInVain},
		{"step-up/unknown to the provider", func(b *quirkBed) {
			b.deniesWhen(func(q url.Values) bool { return strings.Contains(q.Get("scope"), "write") }, "invalid_scope", "")
		}, stepsUpInVain},
		{"step-up/declined", func(b *quirkBed) {
			b.deniesWhen(func(q url.Values) bool { return strings.Contains(q.Get("scope"), "write") }, "access_denied", "")
		}, func(b *quirkBed) {
			b.works()
			b.call("write")
			answers(b.t, b.login(), 400, "access_denied")
			asks("scope", "read")(b)
			assert.Equal(b.t, "link on the next call", b.call("write").ConnectURL(), b.link())
		}},
		passedThrough("step-up/another 403", "POST", 403, "not yours", wwwAuth, `Bearer error="access_denied"`),
		{"401-misleads-client", nil, func(b *quirkBed) {
			b.works()
			recovers := b.u.Intercept(testbed.MCPPath, testbed.Respond(401, "", wwwAuth, `Bearer realm="backend"`))
			for _, method := range []string{"POST", "GET"} {
				page := assert.Must(b.person.Do(method, b.mcp(), ""))
				answers(b.t, page, http.StatusForbidden, b.link())
				assert.Equal(b.t, "challenge", page.Header.Get(wwwAuth), "")
			}
			recovers()
			assert.Equal(b.t, "caller once the server has recovered", b.whoami(), b.name)
		}},
	})
}

func stepsUpInVain(b *quirkBed) {
	b.works()
	b.call("write")
	b.login()
	reply := b.call("write")
	assert.Contains(b.t, reply.Body, "scope write", "in vain")
	assert.Equal(b.t, "link", reply.ConnectURL(), "")
	assert.Equal(b.t, "caller", b.whoami(), b.name)
}

// listen connects, and opens a GET stream whose events the test writes. It returns once the headers are through.
func (b *quirkBed) listen(headers ...string) (send func(string), next func(prefix string) string) {
	b.works()
	events := make(chan string, 1)
	b.u.Intercept(testbed.MCPPath, testbed.Interceptor(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "text/event-stream")
		for event := ""; ; {
			_, _ = io.WriteString(w, event)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-r.Context().Done():
				return
			case event = <-events:
				if event == "" {
					panic(http.ErrAbortHandler)
				}
			}
		}
	}).When(func(r *http.Request) bool { return r.Method == http.MethodGet }))
	request := assert.Must(http.NewRequest(http.MethodGet, b.g.origin+b.mcp(), nil))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	client := b.person.Client()
	client.Timeout = b.person.Timeout
	resp, err := client.Do(request) //nolint:bodyclose // the clean-up does
	assert.NoError(b.t, err)
	b.t.Cleanup(func() { resp.Body.Close() })
	lines := bufio.NewScanner(resp.Body)
	return func(event string) { events <- event }, func(prefix string) string {
		for lines.Scan() {
			if rest, ok := strings.CutPrefix(lines.Text(), prefix); ok {
				return strings.TrimSpace(rest)
			}
		}
		return "the end"
	}
}

func streamsAtOnce(b *quirkBed) {
	send, next := b.listen()
	for _, data := range []string{"one", "two"} {
		send("data: " + data + "\n\n")
		assert.Equal(b.t, "event", next("data:"), data)
	}
}

func TestQuirksOfStreamsWithEncode(t *testing.T) {
	g := newGateway(t)
	g.site = "encode gzip"
	runQuirksOn(g, []quirk{{"stream-held-back/encode", nil, streamsAtOnce}})
}

func TestQuirksOfStreams(t *testing.T) {
	endpointIs := func(absolute bool) func(*quirkBed) {
		return func(b *quirkBed) {
			send, next := b.listen()
			b.u.SetHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, testbed.GrantOf(r).User, " at ", r.URL) }))
			send("event: endpoint\ndata: " + map[bool]string{true: b.u.URL}[absolute] + "/messages/?session=1\n\n")
			endpoint := next("data:")
			assert.Contains(b.t, endpoint, b.mcp()+"?")
			answers(b.t, assert.Must(b.person.Do(http.MethodPost, endpoint, "{}")), 200, b.name+" at /messages/?session=1")
		}
	}
	runQuirks(t, []quirk{
		{"stream-held-back/plain", nil, streamsAtOnce},
		{"legacy-sse-endpoint/a path", nil, endpointIs(false)},
		{"legacy-sse-endpoint/b absolute", nil, endpointIs(true)},
		{"legacy-sse-endpoint/another origin", nil, func(b *quirkBed) {
			send, next := b.listen()
			send("event: endpoint\ndata: " + b.p.URL + "/messages\n\n")
			assert.Equal(b.t, "event", next("data:"), "the end")
		}},
		passedThrough("get-stream-status/400", "GET", 400, "no"),
		passedThrough("get-stream-status/404", "GET", 404, "no"),
		passedThrough("get-stream-status/406", "GET", 406, "no"),
		passedThrough("get-stream-status/closed at once", "GET", 200, "", "Content-Type", "text/event-stream"),
		{"get-stream-status/not connected", nil, func(b *quirkBed) {
			answers(b.t, assert.Must(b.person.Do(http.MethodGet, b.mcp(), "")), 403, b.link())
			assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Disconnected)
		}},
		passedThrough("connection-outlives-token/a 404", "POST", 404, "unknown session"),
		passedThrough("connection-outlives-token/a 403", "POST", 403, "another token's session"),
		{"connection-outlives-token/b stream, c cut", nil, func(b *quirkBed) {
			send, next := b.listen("Last-Event-ID", "7", "Mcp-Session-Id", "s1")
			requests := b.u.Requests(testbed.MCPPath)
			sent := requests[len(requests)-1].Header
			assert.Equal(b.t, "headers", sent.Get("Last-Event-ID")+sent.Get("Mcp-Session-Id"), "7s1")
			b.refreshes()
			send("data: still here\n\n")
			assert.Equal(b.t, "event", next("data:"), "still here")
			send("")
			assert.Equal(b.t, "event", next("data:"), "the end")
			assert.Equal(b.t, "caller", b.whoami(), b.name)
			b.sent(testbed.TokenPath, 2)
		}},
		{"host-and-redirect/a host, b proxy headers", nil, func(b *quirkBed) {
			b.person.Header.Set("X-Forwarded-Host", "outside")
			b.person.Header.Set("Forwarded", "host=outside")
			b.person.Header.Set("Cookie", "from=outside")
			b.works()
			for _, r := range b.u.Requests("/*") {
				assert.Equal(b.t, "host", "http://"+r.Host, b.u.URL)
				assert.Lacks(b.t, fmt.Sprint(r.Header), "outside", "Forwarded", "Via")
			}
		}},
		{"host-and-redirect/c slash", nil, func(b *quirkBed) {
			b.works()
			b.u.Intercept(testbed.MCPPath, testbed.Respond(307, "", "Location", "/mcp/"))
			b.whoami()
			b.logged("configure that", b.url+"/")
			assert.Equal(b.t, "redirects followed", len(b.u.Requests("/mcp/")), 0)
		}},
	})
}

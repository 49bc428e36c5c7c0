package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// quirk is one habit of a provider or server. arrange runs before the gateway
// starts and check after it; without a check, a login and a call must work.
type quirk struct {
	name           string
	arrange, check func(*quirkBed)
}

// quirkBed is a provider and a server of one quirk's own, behind a shared gateway.
type quirkBed struct {
	t        *testing.T
	g        *gateway
	p        *testbed.Provider
	u        *testbed.Upstream
	name     string // of the server, and of its person
	url      string
	settings string
	person   *testbed.Browser
}

func runQuirks(t *testing.T, quirks []quirk) { runQuirksOn(newGateway(t), quirks) }

func runQuirksOn(g *gateway, quirks []quirk) { runQuirksWith(g, "", quirks) }

// runQuirksWith puts config in the mcp_oauth block, before the servers.
func runQuirksWith(g *gateway, config string, quirks []quirk) {
	g.t.Parallel()
	var beds []*quirkBed
	for i, q := range quirks {
		b := &quirkBed{t: g.t, g: g, name: fmt.Sprintf("q%02d", i)}
		b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{})
		if q.arrange != nil {
			q.arrange(b)
		}
		config += fmt.Sprintf("server %s %s {\n%s\n}\n", b.name, b.url, b.settings)
		beds = append(beds, b)
	}
	g.start(config)
	startUp := len(g.log()) // at debug level, Caddy prints the config with its literals
	for i, q := range quirks {
		g.t.Run(q.name, func(t *testing.T) {
			t.Parallel()
			b := beds[i]
			if b.t, b.person = t, g.person(b.name); q.check != nil {
				q.check(b)
			} else {
				b.works()
			}
			assert.Lacks(t, g.log()[startUp:], b.p.Secrets()...)
		})
	}
}

// use replaces the provider and the server.
func (b *quirkBed) use(po testbed.ProviderOptions, uo testbed.UpstreamOptions) {
	b.p = b.newProvider(po)
	b.u = testbed.NewUpstream(b.p, uo)
	b.t.Cleanup(b.u.Close)
	if b.url = b.u.Endpoint; uo.TLS {
		b.set("transport http {\ntls_trust_pool file " + b.g.write(b.name+".pem", string(b.u.CertificatePEM())) + "\n}")
	}
}

func (b *quirkBed) newProvider(po testbed.ProviderOptions) *testbed.Provider {
	p := testbed.NewProvider(po)
	b.t.Cleanup(p.Close)
	return p
}

func (b *quirkBed) set(line string)      { b.settings += line + "\n" }
func (b *quirkBed) mcp() string          { return "/mcp/" + b.name }
func (b *quirkBed) link() string         { return b.g.publicURL + "/oauth/mcp/connect/" + b.name }
func (b *quirkBed) callback() string     { return b.g.publicURL + "/oauth/mcp/callback/" + b.name }
func (b *quirkBed) whoami() string       { return whoami(b.person, b.name) }
func (b *quirkBed) login() *testbed.Page { return assert.Must(b.person.Get(b.link())) }

func (b *quirkBed) call(tool string) *testbed.Reply {
	return assert.Must(b.person.CallTool(b.mcp(), tool, nil))
}

// startOver drops a pending login, and follows the new one to its end.
func (b *quirkBed) startOver() *testbed.Page {
	return assert.Must(b.person.Get(assert.Must(b.person.Do(http.MethodPost, b.link(), "")).Location))
}

func (b *quirkBed) works() {
	b.t.Helper()
	connect(b.t, b.person, b.name)
	assert.Equal(b.t, "caller", b.whoami(), b.name)
}

// refreshes shows that a rejected token is replaced.
func (b *quirkBed) refreshes() {
	b.t.Helper()
	b.p.ExpireAccessTokens()
	assert.Equal(b.t, "caller after a refresh", b.whoami(), b.name)
}

func (b *quirkBed) worksAndRefreshes() { b.t.Helper(); b.works(); b.refreshes(); b.refreshes() }

// refuses shows that a login stops, with these words, before the browser goes anywhere.
func (b *quirkBed) refuses(words ...string) {
	b.t.Helper()
	answers(b.t, assert.Must(b.person.Do(http.MethodGet, b.link(), "")), http.StatusBadGateway, words...)
}

func (b *quirkBed) preregister(secret, method string) {
	b.p.AddClient(testbed.Client{ID: "static", Secret: secret, AuthMethod: method, RedirectURIs: []string{b.callback()}})
	b.set("client_id static\nclient_secret " + secret + "\nissuer " + b.p.Issuer)
}

// withFields sets fields of a JSON reply, from pairs of name and value, and removes those whose value is nil.
func withFields(pairs ...any) testbed.Interceptor {
	return testbed.EditJSON(func(doc map[string]any) {
		for i := 0; i < len(pairs); i += 2 {
			if doc[pairs[i].(string)] = pairs[i+1]; pairs[i+1] == nil {
				delete(doc, pairs[i].(string))
			}
		}
	})
}

func (b *quirkBed) providerSays(pairs ...any) { b.p.Intercept("/.well-known/*", withFields(pairs...)) }
func (b *quirkBed) resourceSays(pairs ...any) { b.u.Intercept("/.well-known/*", withFields(pairs...)) }

// challenges replaces the headers of the server's 401, from pairs of name and value.
func (b *quirkBed) challenges(headers ...string) {
	b.u.Intercept("/mcp*", testbed.EditReply(func(reply *httptest.ResponseRecorder) {
		if reply.Code == http.StatusUnauthorized {
			reply.Header().Del("WWW-Authenticate")
			for i := 0; i < len(headers); i += 2 {
				reply.Header().Add(headers[i], headers[i+1])
			}
		}
	}))
}

var notThere = testbed.Respond(http.StatusNotFound, "")

func movePath(s *testbed.Server, from, to string) {
	s.Intercept(from, notThere)
	s.Intercept(to, testbed.ServeAs(from))
}

func respondJSON(doc any) testbed.Interceptor {
	return testbed.Respond(http.StatusOK, string(assert.Must(json.Marshal(doc))))
}

func isAnonymous(r *http.Request) bool { return r.Header.Get("Authorization") == "" }

// lastForm returns the parameters of the provider's latest request on path.
func (b *quirkBed) lastForm(path string) url.Values {
	b.t.Helper()
	requests := b.p.Requests(path)
	if len(requests) == 0 {
		b.t.Fatalf("nothing arrived on %s", path)
	}
	return requests[len(requests)-1].Form
}

func (b *quirkBed) sent(path string, want int) {
	b.t.Helper()
	assert.Equal(b.t, "requests on "+path, len(b.p.Requests(path)), want)
}

// edit changes the person's stored session, and has the gateway read it again.
func (b *quirkBed) edit(change func(*session.Session)) {
	b.t.Helper()
	b.g.editSession(b.name, b.name, change)
}

// logged waits for a line of the gateway's log about this server that has all the words.
func (b *quirkBed) logged(words ...string) {
	b.t.Helper()
	assert.Eventually(b.t, fmt.Sprint("the log says ", words), func() bool {
		for line := range strings.Lines(b.g.log()) {
			found := strings.Contains(line, `"`+b.name+`"`)
			for _, word := range words {
				found = found && strings.Contains(line, word)
			}
			if found {
				return true
			}
		}
		return false
	})
}

// privateHost serves h on 127.0.0.2, which no config names, and counts the connections to it.
func privateHost(t *testing.T, h http.Handler) (origin string, connections *atomic.Int64) {
	s, connections := httptest.NewUnstartedServer(h), new(atomic.Int64)
	_ = s.Listener.Close()
	s.Listener = assert.Must(net.Listen("tcp", "127.0.0.2:0"))
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	s.Start()
	t.Cleanup(s.Close)
	return s.URL, connections
}

package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// portal is a company's sign-in behind forward_auth. It believes the header
// X-Person. Once a sign-in has lapsed, it has the browser sign in and come back by GET.
// That of "agent of NAME" never lapses.
type portal struct {
	address string

	mu     sync.Mutex
	lapsed map[string]bool
	shown  []string // everything that it has been told
}

func newPortal(t *testing.T) *portal {
	p := &portal{lapsed: map[string]bool{}}
	server := httptest.NewServer(p)
	t.Cleanup(server.Close)
	p.address = server.Listener.Addr().String()
	return p
}

func (p *portal) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shown = append(p.shown, fmt.Sprint(r.URL, r.Header))
	switch who, query := r.Header.Get("X-Person"), r.URL.Query(); {
	case r.URL.Path == "/sign-in":
		delete(p.lapsed, query.Get("who"))
		http.Redirect(w, r, query.Get("back"), http.StatusFound)
	case who == "":
		w.WriteHeader(http.StatusUnauthorized)
	case p.lapsed[who]:
		back := "http://" + r.Header.Get("X-Forwarded-Host") + r.Header.Get("X-Forwarded-Uri")
		http.Redirect(w, r, "http://"+p.address+"/sign-in?"+url.Values{"who": {who}, "back": {back}}.Encode(), http.StatusFound)
	default:
		w.Header().Set("X-User", strings.TrimPrefix(who, "agent of "))
	}
}

func (p *portal) lapse(b *testbed.Browser) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lapsed[b.Header.Get("X-Person")] = true
}

func (p *portal) everythingShown() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.Join(p.shown, "\n")
}

func (p *portal) forwardAuth() string {
	return "forward_auth " + p.address + " {\nuri /check\ncopy_headers X-User\nheader_up X-Original {http.request.orig_uri}\n}\n"
}

func (p *portal) settings() string {
	return "authenticate {\n" + p.forwardAuth() + "}\nauthorization_server\n"
}

// atPortal makes a browser one that signs in there.
func atPortal(b *testbed.Browser) *testbed.Browser {
	b.Header = http.Header{"X-Person": {b.User}}
	return b
}

func atWork(b *testbed.Browser) *testbed.Browser {
	other := *b
	other.User += " at work"
	return &other
}

func addAccountForm(t *testing.T, b *testbed.Browser, name string) testbed.Control {
	t.Helper()
	for _, c := range visit(b, home).Controls() {
		if c.Fields.Has("account") {
			c.Fields.Set("account", name)
			return c
		}
	}
	t.Fatal("no form to add an account")
	return testbed.Control{}
}

func TestALapsedSignInLosesNothing(t *testing.T) {
	t.Parallel()
	p := newPortal(t)
	w := newWorld(t, p.settings(), "")
	// lapseBefore presses a control after the sign-in has lapsed.
	lapseBefore := func(t *testing.T, b *testbed.Browser, c testbed.Control) *testbed.Page {
		t.Helper()
		p.lapse(b)
		page := assert.Must(b.Press(c))
		assert.Contains(t, page.Location, "/sign-in")
		return follow(b, page)
	}
	cases := map[string]func(*testing.T, *testbed.Browser, *stockClient){
		"at the provider": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			callback := assert.Must(b.UntilCallback(c.authorizeURL()))
			p.lapse(b)
			again := visit(b, visit(b, callback).Location).Location
			answers(t, visit(atPortal(w.person("mallory")), again), http.StatusBadRequest, "someone else's")
			p.lapse(b) // and once more
			c.getsCode(b, visit(b, again))
			query := assert.Must(url.Parse(callback)).Query()
			assert.Lacks(t, p.everythingShown()+w.log(), query.Get("code"), query.Get("state"))
		},
		"before Approve": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			page := lapseBefore(t, b, controlOn(t, c.ask(b), "Approve"))
			answers(t, page, http.StatusOK, "Approve this client?")
			assert.Equal(t, "status", statusOf(b, "demo"), session.Disconnected)
			c.getsCode(b, press(t, b, page, "Approve"))
		},
		"before Deny on the connections page": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			press(t, b, c.ask(b), "Approve")
			c.isDenied(press(t, b, lapseBefore(t, b, controlOn(t, visit(b, home), "Deny")), "Deny"))
		},
		"before Start over": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			w.provider.Intercept(testbed.AuthorizePath, failAtProvider.Times(1).When(forUser(b.User)))
			c.getsCode(b, lapseBefore(t, b, controlOn(t, follow(b, press(t, b, c.ask(b), "Approve")), "Start over")))
		},
		"before adding an account": func(t *testing.T, b *testbed.Browser, _ *stockClient) {
			connect(t, b, "demo")
			for _, method := range []string{http.MethodGet, http.MethodPost} {
				form := addAccountForm(t, b, method)
				form.Method = method
				lapseBefore(t, atWork(b), form)
				assert.Equal(t, "the named account", whoami(b, "demo@"+method), b.User+" at work")
				assert.Equal(t, "the default account", whoami(b, "demo"), b.User)
			}
		},
		"before Disconnect": func(t *testing.T, b *testbed.Browser, _ *stockClient) {
			connect(t, b, "demo")
			page := lapseBefore(t, b, controlOn(t, visit(b, home), "Disconnect"))
			answers(t, page, http.StatusOK, "Disconnect demo?")
			assert.Equal(t, "status", statusOf(b, "demo"), session.Connected)
			press(t, b, page, "Disconnect")
			assert.Equal(t, "status", statusOf(b, "demo"), session.Disconnected)
			answers(t, assert.Must(b.Do(http.MethodGet, page.URL, "", "Accept", "application/json")), http.StatusMethodNotAllowed)
		},
		"before Revoke": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			c.signIn(b)
			page := lapseBefore(t, b, controlOn(t, visit(b, home), "Revoke"))
			answers(t, page, http.StatusOK, "Revoke Editor?")
			c.actsAs(b.User)
			press(t, b, page, "Revoke")
			c.isSignedOut()
			answers(t, visit(b, page.URL), http.StatusNotFound, "nothing to revoke")
		},
	}
	for name, run := range cases {
		cases[name] = func(t *testing.T, b *testbed.Browser, c *stockClient) { run(t, atPortal(b), c) }
	}
	eachPerson(t, w, cases)
}

func TestALapseInFrontOfTheGatewayKeepsTheAccountsName(t *testing.T) {
	t.Parallel()
	p, w := newPortal(t), newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.site = p.forwardAuth()
	w.start(w.settings("", ""))
	alice := atPortal(w.person("alice"))
	connect(t, alice, "demo")
	form := addAccountForm(t, alice, "work")
	p.lapse(alice)
	follow(atWork(alice), assert.Must(alice.Press(form)))
	assert.Equal(t, "the named account", whoami(alice, "demo@work"), "alice at work")
	assert.Equal(t, "the default account", whoami(alice, "demo"), "alice")

	for name, words := range map[string]string{"Work ": "already have the account demo@work", " ": "An account name is"} {
		answers(t, assert.Must(alice.Press(addAccountForm(t, alice, name))), http.StatusBadRequest, words)
	}
}

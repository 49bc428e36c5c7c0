package upgrade

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// person is a caller of the gateway.
type person struct {
	w       *world
	browser *testbed.Browser
}

// stranger is not signed in to the gateway. Their headers are pairs of name and value.
func (w *world) stranger(headers ...string) person {
	browser := testbed.NewBrowser(w.publicURL, "")
	browser.Header.Set("Connection", "close") // a restart closes idle connections under a client's feet
	for i := 0; i < len(headers); i += 2 {
		browser.Header.Set(headers[i], headers[i+1])
	}
	return person{w, browser}
}

func (w *world) person(name string) person {
	p := w.stranger("X-User", name, "X-Tenant", w.tenant, "X-Group", "staff")
	p.browser.User = name
	return p
}

func (p person) via(n *node) *testbed.Browser { return p.browser.Via("http://" + n.site) }

// web is the browser, with its requests going to the serving node.
func (p person) web() *testbed.Browser { return p.via(p.w.serving) }

// account is one connection as a caller uses it.
type account struct {
	person
	name string // in the gateway's routes, such as demo or demo@work
	user string // at the provider, and so what the server says to "whoami"
}

// account has a user of its own at the provider, so that a mix-up of tokens shows.
func (p person) account(name string) account { return p.accountAs(name, p.browser.User+" at "+name) }

func (p person) accountAs(name, user string) account {
	browser := *p.browser
	browser.User = user
	return account{person{p.w, &browser}, name, user}
}

// usedBy is the same account with another caller, as on a shared server.
func (a account) usedBy(p person) account { return p.accountAs(a.name, a.user) }

func (a account) mcpPath() string { return "/mcp/" + a.name }

// beginLogin returns the callback URL, unopened.
func (a account) beginLogin() string {
	a.w.Helper()
	callback, err := a.web().UntilCallback("/oauth/mcp/connect/" + a.name)
	a.w.check(err)
	return callback
}

func (a account) finishLogin(callback string) {
	a.w.Helper()
	a.w.expectStatus(http.StatusSeeOther)(a.web().Do(http.MethodGet, callback, ""))
}

func (a account) connect() account {
	a.w.Helper()
	a.finishLogin(a.beginLogin())
	return a
}

// disconnect has the provider keep the tokens valid, so that only the gateway can make it hold.
func (a account) disconnect() account {
	a.w.Helper()
	defer a.w.provider.Intercept(testbed.RevokePath, testbed.Respond(http.StatusServiceUnavailable, ""))()
	a.w.expectStatus(http.StatusNoContent)(a.web().Do(http.MethodPost, "/oauth/mcp/disconnect/"+a.name, ""))
	return a
}

// servedBy returns an error unless n serves the caller as the account's user.
func (a account) servedBy(n *node, headers ...string) error {
	reply, err := a.via(n).CallTool(a.mcpPath(), "whoami", nil, headers...)
	if err == nil && reply.Text() != a.user {
		err = fmt.Errorf("got %v, want to be served as %q", reply, a.user)
	}
	return err
}

func (a account) expectServed(headers ...string) {
	a.w.Helper()
	a.w.check(a.servedBy(a.w.serving, headers...))
}

func (a account) call(headers ...string) *testbed.Reply {
	a.w.Helper()
	reply, err := a.web().CallTool(a.mcpPath(), "whoami", nil, headers...)
	a.w.check(err)
	return reply
}

func (a account) expectNotConnected() {
	a.w.Helper()
	if reply := a.call(); !strings.HasSuffix(reply.ConnectURL(), "/connect/"+a.name) {
		a.w.Fatalf("got %v, want the link to connect %s", reply, a.name)
	}
}

func (a account) expectRefused(status int, headers ...string) {
	a.w.Helper()
	a.w.expectStatus(status)(a.call(headers...).Page, nil)
}

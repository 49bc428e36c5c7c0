package integration

import (
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const home = "/oauth/mcp/"

func controlOn(t *testing.T, page *testbed.Page, label string) testbed.Control {
	t.Helper()
	for _, c := range page.Controls() {
		if c.Label == label {
			return c
		}
	}
	t.Fatalf("no %q on %s", label, textOf(page))
	return testbed.Control{}
}

// press follows no redirect.
func press(t *testing.T, b *testbed.Browser, page *testbed.Page, label string) *testbed.Page {
	t.Helper()
	return assert.Must(b.Press(controlOn(t, page, label)))
}

// follow goes on to a page, or to the redirect that leads to the client.
func follow(b *testbed.Browser, page *testbed.Page) *testbed.Page {
	for hops := 0; hops < 20 && page.Location != "" && !strings.HasPrefix(page.Location, testbed.ClientRedirectURI); hops++ {
		page = visit(b, page.Location)
	}
	return page
}

func visit(b *testbed.Browser, address string) *testbed.Page {
	return assert.Must(b.Do(http.MethodGet, address, "", "Accept", "text/html"))
}

// getsCode expects the way from page to lead to the client, with a code that works.
func (c *stockClient) getsCode(b *testbed.Browser, page *testbed.Page) {
	c.t.Helper()
	if page = follow(b, page); page.Location == "" {
		c.t.Fatalf("the way ends at %s", textOf(page))
	}
	c.keep(c.redeem(c.told(page.Location).Get("code"))).actsAs(b.User)
}

func (c *stockClient) isDenied(page *testbed.Page) {
	c.t.Helper()
	told := c.told(page.Location)
	assert.Equal(c.t, "what the client is told", told.Get("error")+told.Get("code"), "access_denied")
}

func (g *gateway) consentLabel(actor string) string {
	return "consent " + record.Identity{Actor: actor}.HolderID().String() + g.publicURL
}

func (g *gateway) openConsent(actor, sealed string) (asked approval.Consent) {
	assert.Must(g.ring().OpenText(g.consentLabel(actor), sealed, &asked))
	return asked
}

var failAtProvider = testbed.EditRedirect(func(query url.Values) {
	query.Del("code")
	query.Set("error", "server_error")
})

// eachPerson runs the cases side by side on one gateway, each with a person and a client of its own.
func eachPerson(t *testing.T, w *world, cases map[string]func(*testing.T, *testbed.Browser, *stockClient)) {
	for name, run := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, w.person(name), newStockClient(t, w.gateway, "demo"))
		})
	}
}

func forUser(name string) func(*http.Request) bool {
	return func(r *http.Request) bool { return r.Header.Get(testbed.UserHeader) == name }
}

func TestADeniedClientStaysOut(t *testing.T) {
	t.Parallel()
	connectsAlone := func(t *testing.T, b *testbed.Browser, page *testbed.Page) {
		t.Helper()
		answers(t, follow(b, page), http.StatusOK, "Your MCP connections")
		assert.Equal(t, "status", statusOf(b, "demo"), session.Connected)
		assert.Equal(t, "approved clients", len(approvedClients(b)), 0)
	}
	eachPerson(t, newWorld(t, signInByHeader(""), ""), map[string]func(*testing.T, *testbed.Browser, *stockClient){
		"then Continue": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			press(t, b, form, "Approve")
			back := visit(b, form.URL)
			answers(t, back, http.StatusOK, "already approved")
			c.isDenied(press(t, b, back, "Deny"))
			connectsAlone(t, b, press(t, b, visit(b, home), "Continue"))
		},
		"then Forward to the provider": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			toProvider := press(t, b, form, "Approve")
			c.isDenied(press(t, b, form, "Deny"))
			connectsAlone(t, b, toProvider)
		},
		"on the connections page": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			press(t, b, c.ask(b), "Approve")
			waiting := visit(b, home)
			c.isDenied(press(t, b, waiting, "Deny"))
			c.isDenied(press(t, b, waiting, "Finish signing it in"))
			connectsAlone(t, b, press(t, b, waiting, "Start over"))
		},
		"revoked at the provider's page": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			c.signIn(b)
			press(t, b, visit(b, home), "Disconnect")
			toProvider := press(t, b, c.ask(b), "Approve")
			press(t, b, visit(b, home), "Revoke")
			c.isDenied(follow(b, toProvider))
			assert.Equal(t, "approved clients", len(approvedClients(b)), 0)
		},
	})
}

func TestARequestIsAnsweredOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	peer := w.peer()
	peer.start(w.settings(signInByHeader(""), ""))
	eachPerson(t, w, map[string]func(*testing.T, *testbed.Browser, *stockClient){
		"many clicks on two nodes": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			connect(t, b, "demo")
			form, replies := c.ask(b), make([]*testbed.Page, 6)
			var clicks sync.WaitGroup
			for i := range replies {
				clicks.Go(func() { replies[i] = assert.Must(b.Via([]string{w.origin, peer.origin}[i%2]).Consent(form, "approve")) })
			}
			clicks.Wait()
			var codes []string
			for _, reply := range replies {
				if reply.Location != "" {
					codes = append(codes, reply.Location)
					continue
				}
				answers(t, reply, http.StatusConflict, "already answered", "You have approved Editor")
				_, next, _ := strings.Cut(reply.Header.Get("Refresh"), "url=")
				codes = append(codes, visit(b, next).Location)
				assert.Equal(t, "where the page goes by itself", codes[len(codes)-1], codes[0])
			}
			c.getsCode(b, &testbed.Page{Location: codes[0]})
			assert.Equal(t, "approvals", len(assert.Must(person.Part.In(w.personOf(b.User).Record)).Approvals), 1)
			again := press(t, b, form, "Approve")
			answers(t, again, http.StatusConflict, "It is signed in")
			assert.Equal(t, "Refresh", again.Header.Get("Refresh"), "")
		},
		"two clicks before a login": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			first, second := press(t, b, form, "Approve"), press(t, b, form, "Approve")
			c.getsCode(b, second)
			answers(t, follow(b, first), http.StatusBadRequest, "already completed")
		},
		"Approve, Back, Deny": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			c.getsCode(b, press(t, b, form, "Approve"))
			c.at(peer).actsAs(b.User)
			answers(t, press(t, b, visit(b, form.URL), "Deny after all"), http.StatusOK, "You have denied Editor")
			c.at(peer).isSignedOut()
		},
		"Deny a day later": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			c.getsCode(b, press(t, b, form, "Approve"))
			w.editPerson(b.User, func(p *person.Person) { p.Answers[0].Given = time.Now().Add(-25 * time.Hour) })
			press(t, b, visit(b, form.URL), "Deny after all")
			c.isSignedOut()
		},
		"Deny before the code is redeemed": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			form := c.ask(b)
			code := c.told(follow(b, press(t, b, form, "Approve")).Location).Get("code")
			c.isDenied(press(t, b, form, "Deny"))
			isOAuthError(t, c.redeem(code), http.StatusBadRequest, "invalid_grant")
		},
		"Deny in one tab, Approve in another": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			first := c.ask(b)
			second := visit(b, first.URL)
			c.isDenied(press(t, b, first, "Deny"))
			refused := press(t, b.Via(peer.origin), second, "Approve")
			answers(t, refused, http.StatusConflict, "You have denied Editor")
			assert.Equal(t, "Refresh", refused.Header.Get("Refresh"), "")
			c.isDenied(press(t, b, refused, "Return to the client"))
			assert.Lacks(t, visit(b, first.URL+"&scope=other").Body, `value="approve"`)
			assert.Equal(t, "status", statusOf(b, "demo"), session.Disconnected)
			c.signIn(b).actsAs(b.User) // its next request is a new question
		},
		"Revoke, then Approve in an old tab": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			old := c.ask(b)
			c.getsCode(b, press(t, b, visit(b, old.URL), "Approve"))
			press(t, b, visit(b, home), "Revoke")
			answers(t, press(t, b, old, "Approve"), http.StatusConflict, "since been revoked")
			assert.Equal(t, "approved clients", len(approvedClients(b)), 0)
		},
		"a form that has expired": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			approve := controlOn(t, c.ask(b), "Approve")
			asked := w.openConsent(b.User, approve.Fields.Get("request"))
			asked.Expires = time.Now()
			approve.Fields.Set("request", w.ring().SealText(w.consentLabel(b.User), asked))
			c.getsCode(b, press(t, b, follow(b, assert.Must(b.Press(approve))), "Approve"))
			approve.Fields.Set("decision", "deny")
			answers(t, assert.Must(b.Press(approve)), http.StatusOK, "You have denied")
			c.isSignedOut()
		},
	})
}

func TestEachWaitingClientHearsBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	fail := func(t *testing.T, b *testbed.Browser, c *stockClient) *testbed.Page {
		t.Helper()
		w.provider.Intercept(testbed.AuthorizePath, failAtProvider.Times(1).When(forUser(b.User)))
		page := follow(b, press(t, b, c.ask(b), "Approve"))
		answers(t, page, http.StatusBadRequest, "server_error", "Editor is waiting")
		return page
	}
	twoClients := func(t *testing.T, b *testbed.Browser, c *stockClient) (other *stockClient, tab, otherTab *testbed.Page) {
		other = newStockClient(t, w.gateway, "demo")
		return other, press(t, b, c.ask(b), "Approve"), press(t, b, other.ask(b), "Approve")
	}
	eachPerson(t, w, map[string]func(*testing.T, *testbed.Browser, *stockClient){
		"Start over": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			c.getsCode(b, press(t, b, fail(t, b, c), "Start over"))
		},
		"Connect on the connections page": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			fail(t, b, c)
			c.getsCode(b, press(t, b, visit(b, home), "Connect"))
		},
		"Cancel": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			c.isDenied(press(t, b, fail(t, b, c), "Cancel and tell the client"))
		},
		"two clients, the first first": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			other, tab, otherTab := twoClients(t, b, c)
			c.getsCode(b, tab)
			other.getsCode(b, otherTab)
		},
		"two clients, and another account in the late tab": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			other, tab, otherTab := twoClients(t, b, c)
			other.getsCode(b, otherTab)
			elsewhere := *b
			elsewhere.User = "somebody else"
			c.getsCode(b, visit(&elsewhere, tab.Location))
		},
		"two clients, and one tab closed": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			other, _, otherTab := twoClients(t, b, c)
			other.getsCode(b, otherTab)
			c.getsCode(b, press(t, b, visit(b, home), "Finish signing it in"))
			assert.Lacks(t, visit(b, home).Body, "waiting")
		},
		"two clients, and a denial in one tab": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			other, tab, otherTab := twoClients(t, b, c)
			w.provider.Intercept(testbed.AuthorizePath, denyAtProvider.Times(1).When(forUser(b.User)))
			other.isDenied(follow(b, otherTab))
			c.getsCode(b, tab)
		},
		"two clients, one denied, and Continue": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			twoClients(t, b, c)
			press(t, b, visit(b, home), "Deny") // the newest comes first
			c.getsCode(b, press(t, b, visit(b, home), "Continue"))
		},
		"an error without state, for a further account": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			c.connection = "demo@work"
			press(t, b, c.ask(b), "Approve")
			c.getsCode(b, press(t, b, visit(b, home+"callback/demo?error=server_error"), "Start over"))
		},
		"a disconnect meanwhile": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			tab := press(t, b, c.ask(b), "Approve")
			press(t, b, visit(b, home), "Disconnect")
			page := follow(b, tab)
			assert.Equal(t, "status", statusOf(b, "demo"), session.Disconnected)
			c.getsCode(b, press(t, b, page, "Start over"))
		},
		"a login in another browser": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			tab, phone := press(t, b, c.ask(b), "Approve"), w.person(b.User)
			answers(t, follow(phone, press(t, phone, visit(phone, home), "Start over")), http.StatusOK, "still waiting")
			answers(t, follow(phone, tab), http.StatusBadRequest, "state is unknown")
			c.getsCode(b, tab)
		},
		"an approval from long ago": func(t *testing.T, b *testbed.Browser, c *stockClient) {
			tab := press(t, b, c.ask(b), "Approve")
			w.editPerson(b.User, func(p *person.Person) { p.Answers[0].Given = time.Now().Add(-time.Hour) })
			c.isDenied(follow(b, tab))
		},
	})
}

func TestAClientHearsBackWhenItsServerIsOutOfReach(t *testing.T) {
	t.Parallel()
	others := signInByHeader("") + "server down http://127.0.0.1:1/mcp\nserver closed $UPSTREAM {\nallow {\nremote_ip 192.0.2.1\n}\n}\n"
	w := newWorld(t, others+"server leaving $UPSTREAM", "")
	alice := w.person("alice")
	down, closed, leaving := newStockClient(t, w.gateway, "down"), newStockClient(t, w.gateway, "closed"), newStockClient(t, w.gateway, "leaving")
	down.isDenied(press(t, alice, press(t, alice, down.ask(alice), "Approve"), "Cancel and tell the client"))
	closed.isDenied(press(t, alice, closed.ask(alice), "Cancel and tell the client"))
	tab := press(t, alice, leaving.ask(alice), "Approve")
	w.reload(w.settings(others, ""))
	leaving.isDenied(press(t, alice, follow(alice, tab), "Cancel and tell the client"))
}

func TestAnAnswerThatStorageFailsCanBeGivenAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice, c := w.connected("alice"), newStockClient(t, w.gateway, "demo")
	form := c.ask(alice)
	w.breakStorage(storageDown)
	page := press(t, alice, form, "Approve")
	answers(t, page, http.StatusServiceUnavailable)
	w.breakStorage(storageWorks)
	c.getsCode(alice, press(t, alice, follow(alice, press(t, alice, page, "Start over")), "Approve"))

	w.breakStorage(storageDown)
	page = press(t, alice, form, "Deny")
	answers(t, page, http.StatusServiceUnavailable)
	assert.Lacks(t, page.Body, "Start over")
	w.breakStorage(storageWorks)
	press(t, alice, page, "Cancel and tell the client")
	c.isSignedOut()
}

func TestADenyOnANodeWithoutTheKeyIsNotTakenForDone(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice, c, behind := w.connected("alice"), newStockClient(t, w.gateway, "demo"), w.peer()
	form := c.ask(alice)
	behind.start(w.settings(signInByHeader(""), ""))
	w.keys = seal.NewKey() + " " + w.keys
	w.reload(w.settings(signInByHeader(""), ""))
	c.getsCode(alice, press(t, alice, form, "Approve"))
	answers(t, press(t, alice.Via(behind.origin), form, "Deny"), http.StatusInternalServerError, "restore the key")
}

func TestAnApprovalDuringAnExchangeBeginsNoLogin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice, first, second := w.person("alice"), newStockClient(t, w.gateway, "demo"), newStockClient(t, w.gateway, "demo")
	form, tab := second.ask(alice), press(t, alice, first.ask(alice), "Approve")
	gate := w.provider.Hold(testbed.TokenPath, testbed.After)
	var tabs sync.WaitGroup
	var late *testbed.Page
	tabs.Go(func() { follow(alice, tab) })
	<-gate.Arrived
	tabs.Go(func() { late = assert.Must(alice.Consent(form, "approve")) })
	assert.Eventually(t, "both clients wait", func() bool { return strings.Count(visit(alice, home).Body, "still waiting") == 2 })
	gate.Release()
	tabs.Wait()
	second.keep(second.redeem(second.told(late.Location).Get("code"))).actsAs("alice")
}

func TestAManagerResumesTheirLoginBesideAnothers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "shared alice bob")
	alice, bob := w.person("alice"), w.person("bob")
	hers := visit(alice, connectDemo).Location
	press(t, bob, newStockClient(t, w.gateway, "demo").ask(bob), "Approve")
	assert.Equal(t, "where Continue leads", press(t, alice, visit(alice, home), "Continue").Location, hers)
}

func TestConsentSaysWhatAnApprovalCovers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	for _, b := range []*testbed.Browser{w.connected("alice"), w.person("bob")} {
		answers(t, newStockClient(t, w.gateway, "demo").ask(b), http.StatusOK, "Everything that this connection to demo allows", "added to it later", "For now, that is "+testbed.ReadScope)
	}
}

func TestOurOwnFormsWorkWithAnOpaqueOrigin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice, c := w.person("alice"), newStockClient(t, w.gateway, "demo")
	c.getsCode(alice, assert.Must(alice.Consent(c.ask(alice), "approve", "Origin", "null")))
	for _, label := range []string{"Reconnect", "Revoke", "Disconnect"} {
		answers(t, assert.Must(alice.Press(controlOn(t, visit(alice, home), label), "Origin", "null")), http.StatusSeeOther)
	}
	c.isSignedOut()
}

func TestARefusedCallbackNamesTheProvidersError(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.person("alice")
	genuine := assert.Must(alice.UntilCallback(connectDemo))
	for code, rest := range map[string]string{"invalid_scope": "", "server_error": "&state=demo.x", "unauthorized_client": "&state=a&state=b", "login_required": "&x=%zz"} {
		page := visit(alice, home+"callback/demo?error_description=Call+us&error="+code+rest)
		answers(t, page, http.StatusBadRequest, "the error "+code)
		assert.Lacks(t, page.Body, "Call us")
		assert.Contains(t, w.log(), "the error "+code)
	}
	assert.Lacks(t, visit(alice, home+"callback/demo?error=Call+us").Body, "Call us")
	assert.Lacks(t, visit(alice, withQuery(genuine, func(q url.Values) {
		q.Set("iss", "https://elsewhere.test")
		q.Set("error", "from_elsewhere")
	})).Body, "from_elsewhere")
	answers(t, assert.Must(alice.Get(genuine)), http.StatusOK, "connected")
}

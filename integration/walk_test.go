package integration

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

var walks = flag.Int("walks", 12, "how many seeded walks TestRandomWalks takes")

// A person presses whatever the pages offer, in several tabs and on two nodes,
// while clients ask, the sign-in lapses and the provider fails. Whatever happens:
//
//   - no client has a grant without an approval that stands, and none has two
//   - no account is replaced by another
//   - no client is left waiting, if the person follows the pages to their end
func TestRandomWalks(t *testing.T) {
	t.Parallel()
	p := newPortal(t)
	w := newWorld(t, p.settings(), "")
	peer := w.peer()
	peer.start(w.settings(p.settings(), ""))
	for seed := range *walks {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			k := &walk{
				t: t, w: w, portal: p, nodes: []string{w.origin, peer.origin}, dice: rand.New(rand.NewPCG(uint64(seed), 0)),
				b: atPortal(w.person(fmt.Sprint("walker", seed))),
			}
			k.newRequest()
			defer func() {
				if t.Failed() {
					t.Log(strings.Join(k.trail, "\n"))
				}
			}()
			for range 60 {
				k.step()
				k.checkGrants()
			}
			k.finish()
		})
	}
}

type walk struct {
	t      *testing.T
	w      *world
	portal *portal
	nodes  []string
	dice   *rand.Rand
	trail  []string

	b        *testbed.Browser
	tabs     []*tab
	current  *tab
	requests []*request
	meant    string // the connection that the person has last chosen to sign in to
}

// tab has the pages that Back returns to. At the provider, a page has only a URL.
type tab struct{ history []*testbed.Page }

func (tab *tab) page() *testbed.Page { return tab.history[len(tab.history)-1] }

// request is one client's request, with what the person has done about it.
type request struct {
	*stockClient
	name, url        string
	approved, denied bool // denied also covers a revocation
	heard            bool
	code             string
}

func pick[T any](k *walk, from []T) T { return from[k.dice.IntN(len(from))] }

func (k *walk) note(format string, args ...any) {
	k.trail = append(k.trail, fmt.Sprintf(format, args...))
}

func (k *walk) step() {
	if k.dice.IntN(4) == 0 {
		k.current = pick(k, k.tabs)
	}
	if k.dice.IntN(5) == 0 {
		k.note("the sign-in lapses")
		k.portal.lapse(k.b)
	}
	t, roll := k.current, k.dice.IntN(100)
	k.note("tab %d, at %.90s", slices.Index(k.tabs, t), textOf(t.page()))
	switch controls := t.page().Controls(); {
	case roll < 8 && len(k.requests) < 4:
		k.newRequest()
	case roll < 16:
		k.note("  opens the connections page")
		k.open(t, home)
	case roll < 30 && len(k.tabs) < 8:
		k.note("  duplicates the tab")
		k.tabs = append(k.tabs, &tab{slices.Clone(t.history)})
	case k.atProvider(t.page().URL) && roll >= 45:
		k.answerProvider(t, pick(k, []string{"", "", "", "", "server_error", "access_denied"}))
	case len(t.history) > 1 && (roll < 40 || controls == nil):
		k.note("  goes back")
		t.history = t.history[:len(t.history)-1]
		if back := t.page(); k.dice.IntN(3) == 0 && strings.Contains(back.URL, home+"authorize?") { // and the browser loads it anew
			t.history = t.history[:len(t.history)-1]
			k.open(t, back.URL)
		}
	case controls != nil:
		for _, c := range controls { // more often than the others, since they have more ways to go wrong
			if c.Fields.Has("account") || c.Label == "Approve" {
				controls = append(controls, c, c)
			}
		}
		k.press(t, pick(k, controls), k.dice.IntN(4) == 0)
	}
}

func (k *walk) newRequest() {
	r := &request{name: fmt.Sprint("Client", len(k.requests)), stockClient: unregisteredClient(k.t, k.w.gateway, pick(k, []string{"demo", "demo", "demo", "demo@work"}))}
	r.register(`{"client_name":"` + r.name + `","redirect_uris":["` + r.redirect + `"]}`)
	r.url = r.authorizeURL("state", r.name)
	k.current = &tab{}
	k.requests, k.tabs = append(k.requests, r), append(k.tabs, k.current)
	k.note("  %s asks for %s in a new tab", r.name, r.connection)
	k.open(k.current, r.url)
}

func (k *walk) anyNode() *testbed.Browser { return k.b.Via(pick(k, k.nodes)) }

func (k *walk) atProvider(address string) bool {
	return strings.HasPrefix(address, k.w.provider.Issuer)
}

func (k *walk) open(t *tab, address string) { k.arrive(t, visit(k.anyNode(), address)) }

// arrive follows redirects until the browser shows something.
func (k *walk) arrive(t *tab, page *testbed.Page) {
	for hops := 0; page.Location != "" && !k.atProvider(page.Location) && !strings.HasPrefix(page.Location, testbed.ClientRedirectURI); hops++ {
		assert.Equal(k.t, "the redirects go in a circle", hops > 10, false)
		page = visit(k.anyNode(), page.Location)
	}
	assert.Equal(k.t, "the gateway fails: "+textOf(page), page.Status >= 500, false)
	if page.Location != "" {
		page = &testbed.Page{URL: page.Location, Header: http.Header{}}
	}
	t.history = append(t.history, page)
	if _, next, goesOn := strings.Cut(page.Header.Get("Refresh"), "url="); goesOn {
		k.open(t, next)
	} else if query, isClient := strings.CutPrefix(page.URL, testbed.ClientRedirectURI+"?"); isClient {
		k.tell(assert.Must(url.ParseQuery(query)))
	} else if k.atProvider(page.URL) {
		page.Body = k.meant
	}
}

// tell gives a client its answer. Like a real one, it redeems no code twice.
func (k *walk) tell(answer url.Values) {
	r := k.named(answer.Get("state"))
	k.note("  %s hears %s", r.name, answer.Get("error"))
	r.heard = true
	switch code := answer.Get("code"); {
	case code == "":
	case !r.approved || r.denied:
		k.t.Fatalf("%s got a code without an approval that stands", r.name)
	case r.code == "":
		r.code = code
		r.keep(r.redeem(code))
	case code != r.code:
		k.t.Fatalf("%s got a second code", r.name)
	}
}

func (k *walk) named(name string) *request {
	return k.requests[slices.IndexFunc(k.requests, func(r *request) bool { return r.name == name })]
}

// about returns the request that a control is for, or nil.
func (k *walk) about(c testbed.Control) *request {
	sealed := assert.Must(url.Parse(c.URL)).Query().Get("request")
	if c.Fields.Has("request") {
		sealed = c.Fields.Get("request")
	}
	if sealed == "" {
		return nil
	}
	return k.named(k.w.openConsent(k.b.User, sealed).State)
}

// press notes what the person means by a control. The browser drops the reply to the first click of two.
func (k *walk) press(t *tab, c testbed.Control, twice bool) {
	r := k.about(c)
	if c.Fields.Has("account") {
		c.Fields = url.Values{"account": {"work"}}
	}
	switch _, name, connects := strings.Cut(c.URL, "/connect/"); {
	case r != nil:
		k.meant = r.connection
	case c.Fields.Has("account"):
		k.meant = "demo@work"
	case connects:
		k.meant = name
	}
	k.note("  presses %s for %s (twice: %t)", c.Label, k.meant, twice)
	replies := []*testbed.Page{nil, nil}
	var clicks sync.WaitGroup
	for i, b := range []*testbed.Browser{k.anyNode(), k.anyNode()} {
		if i == 0 || twice {
			clicks.Go(func() { replies[i] = assert.Must(b.Press(c)) })
		}
	}
	clicks.Wait()
	if lapsed := strings.Contains(replies[0].Location, "/sign-in"); !lapsed && c.Method == http.MethodPost {
		k.noteEffect(c, r)
	}
	k.arrive(t, replies[0])
}

func (k *walk) noteEffect(c testbed.Control, r *request) {
	switch {
	case c.Fields.Get("decision") == "approve":
		r.approved = true
	case c.Fields.Has("request"):
		r.denied = true
	case strings.Contains(c.URL, "/forget/"):
		for _, r := range k.requests {
			r.denied = r.denied || r.approved && strings.HasSuffix(c.URL, r.handle())
		}
	}
}

// answerProvider signs in as the account that the person had in mind on the way there.
func (k *walk) answerProvider(t *tab, errorCode string) {
	k.note("  at the provider for %s: %q", t.page().Body, errorCode)
	account := *k.b
	account.User = k.b.User + " " + t.page().Body
	k.meant = t.page().Body
	callback := visit(&account, t.page().URL).Location
	if errorCode != "" {
		callback = withQuery(callback, func(q url.Values) { q.Del("code"); q.Set("error", errorCode) })
	}
	k.open(t, callback)
}

func (k *walk) checkGrants() {
	for _, r := range k.requests {
		if r.code == "" {
			continue
		}
		reply := r.at(&gateway{origin: pick(k, k.nodes)}).call("whoami")
		if r.denied && reply.Status != http.StatusUnauthorized {
			k.t.Fatalf("%s was denied or revoked, and still gets %v", r.name, reply)
		}
	}
	for _, name := range []string{"demo", "demo@work"} {
		if user := assert.Must(k.anyNode().CallTool("/mcp/"+name, "whoami", nil, "X-Person", "agent of "+k.b.User)).Text(); user != "" {
			assert.Equal(k.t, "the account behind "+name, user, k.b.User+" "+name)
		}
	}
}

// finish follows each tab to its end, and then does what the connections page asks.
func (k *walk) finish() {
	waits := func(r *request) bool { return r != nil && r.approved && !r.denied && !r.heard }
	goOn := func(t *tab) (wentOn bool) {
		if k.atProvider(t.page().URL) {
			k.answerProvider(t, "")
			return true
		}
		for _, c := range t.page().Controls() {
			if waits(k.about(c)) && slices.Contains([]string{"Approve", "Start over", "Return to the client", "Finish signing it in"}, c.Label) {
				k.press(t, c, false)
				return true
			}
		}
		return false
	}
	for _, t := range append(k.tabs, make([]*tab, len(k.requests))...) {
		if t == nil {
			t = &tab{}
			k.open(t, home)
		}
		for steps := 0; goOn(t); steps++ {
			assert.Equal(k.t, "the pages go in a circle", steps > 6, false)
		}
	}
	k.checkGrants()
	for _, r := range k.requests {
		if waits(r) {
			k.t.Errorf("%s is left waiting", r.name)
		}
	}
}

func (r *request) handle() string {
	a := person.Approval{Target: r.connection}
	a.Client.Digest = seal.Digest(r.id)
	return a.Handle()
}

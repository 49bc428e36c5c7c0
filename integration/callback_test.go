package integration

import (
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const connectDemo = "/oauth/mcp/connect/demo"

func withQuery(address string, change func(url.Values)) string {
	u := assert.Must(url.Parse(address))
	query := u.Query()
	change(query)
	u.RawQuery = query.Encode()
	return u.String()
}

func TestAuthorizationRequest(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.publicURL = w.origin + "/tools"
	w.start(w.settings("", ""))
	page := assert.Must(w.person("alice").Do(http.MethodGet, connectDemo+"@Work/", "", "X-Forwarded-Host", "elsewhere.test", "Host", "localhost"))
	query := assert.Must(url.Parse(page.Location)).Query()
	assert.Equal(t, "redirect_uri", query.Get("redirect_uri"), w.origin+"/tools/oauth/mcp/callback/demo")
	assert.Equal(t, "method", query.Get("code_challenge_method"), "S256")
	assert.Equal(t, "resource", query.Get("resource"), w.upstream.Endpoint)
	assert.Equal(t, "state names the account", strings.HasPrefix(query.Get("state"), "demo@work."), true)
	assert.Contains(t, page.Header.Get("Set-Cookie"), "HttpOnly", "SameSite=Lax")
}

func TestAPendingLoginIsResumedRefusedOrStartedOver(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	laptop, phone := w.person("alice"), w.person("alice")
	first := assert.Must(laptop.Do(http.MethodGet, connectDemo, "")).Location
	assert.Equal(t, "status", statusOf(laptop, "demo"), session.Pending)
	assert.Equal(t, "the same browser's link", assert.Must(laptop.Do(http.MethodGet, connectDemo, "")).Location, first)
	answers(t, assert.Must(phone.Do(http.MethodGet, connectDemo, "")), http.StatusConflict, "OAuth login already pending")
	w.connected("bob")
	stale := assert.Must(laptop.UntilCallback(first))

	over := assert.Must(phone.Do(http.MethodPost, connectDemo, ""))
	answers(t, over, http.StatusSeeOther)
	answers(t, assert.Must(laptop.Get(stale)), http.StatusBadRequest, "state is unknown")

	// The cookie only resumes; any browser of the same person may finish.
	done := assert.Must(laptop.Do(http.MethodGet, assert.Must(phone.UntilCallback(over.Location)), ""))
	answers(t, done, http.StatusSeeOther)
	assert.Equal(t, "where the callback leads", done.Location, w.publicURL+"/oauth/mcp/")
	assert.Equal(t, "caller", whoami(phone, "demo"), "alice")
}

func TestOfManyBrowsersOneStartsTheLogin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	statuses := make(chan int, 8)
	var browsers sync.WaitGroup
	for range cap(statuses) {
		browsers.Go(func() { statuses <- assert.Must(w.person("alice").Do(http.MethodGet, connectDemo, "")).Status })
	}
	browsers.Wait()
	close(statuses)
	counts := map[int]int{}
	for status := range statuses {
		counts[status]++
	}
	assert.Equal(t, "redirected", counts[http.StatusFound], 1)
	assert.Equal(t, "refused", counts[http.StatusConflict], 7)
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 1)
}

func TestCallbackRefusalsLeaveTheRealLoginUsable(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "server other $UPSTREAM", "")
	alice, bob := w.person("alice"), w.person("bob")
	genuine := assert.Must(alice.UntilCallback(connectDemo))
	assert.Must(bob.UntilCallback(connectDemo))
	set := func(pairs ...string) string {
		return withQuery(genuine, func(q url.Values) {
			for i := 0; i < len(pairs); i += 2 {
				if q.Set(pairs[i], pairs[i+1]); pairs[i+1] == "" {
					q.Del(pairs[i])
				}
			}
		})
	}
	for _, c := range []struct {
		who            *testbed.Browser
		address, cause string
	}{
		{alice, genuine + "&code=second", "duplicate parameter"},
		{alice, genuine + "&state=second", "duplicate parameter"},
		{alice, genuine + "&iss=second", "duplicate parameter"},
		{alice, genuine + "&x=%zz", "malformed"},
		{alice, set("state", ""), "no state"},
		{alice, set("state", "nonsense"), "state is unknown"},
		{alice, set("state", "demo.AAAAAAAAAAAAAAAAAAAAAAAAAA"), "state is unknown"},
		{alice, set("state", "demo.x", "error", "access_denied"), "state is unknown"},
		{alice, strings.Replace(genuine, "state=demo", "state=demo%40work", 1), "state is unknown"},
		{alice, strings.Replace(genuine, "callback/demo", "callback/other", 1), "state is unknown"},
		{bob, genuine, "someone else's"},
		{w.person("carol"), genuine, "someone else's"},
		{alice, set("iss", "https://elsewhere.test"), "iss is https://elsewhere.test"},
		{alice, set("iss", w.provider.Issuer+"/"), "iss is"},
		{alice, set("iss", "https://elsewhere.test", "error", "access_denied"), "iss is"},
		{alice, set("iss", ""), "missing iss"},
		{alice, set("code", ""), "no code"},
	} {
		answers(t, assert.Must(c.who.Get(c.address)), http.StatusBadRequest, c.cause)
	}
	assert.Equal(t, "token requests", len(w.provider.Requests(testbed.TokenPath)), 0)

	answers(t, assert.Must(alice.Get(genuine+"&error=")), http.StatusOK, "connected")
	answers(t, assert.Must(alice.Get(genuine)), http.StatusBadRequest, "already completed")
	assert.Equal(t, "token requests", len(w.provider.Requests(testbed.TokenPath)), 1)
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	assert.Equal(t, "the other person's status", statusOf(bob, "demo"), session.Pending)
}

func TestWhatEndsALogin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for actor, end := range map[string]func(b *testbed.Browser, callback string){
		"denial": func(b *testbed.Browser, callback string) {
			page := assert.Must(b.Get(withQuery(callback, func(q url.Values) {
				q.Del("code")
				q.Set("error", "access_denied")
				q.Set("error_description", "<script>no</script>")
			})))
			answers(t, page, http.StatusBadRequest, "denied", "access_denied", "<script>no</script>")
			assert.Lacks(t, page.Body, "<script>")
		},
		"failed exchange": func(b *testbed.Browser, callback string) {
			w.provider.Intercept(testbed.TokenPath, testbed.Respond(http.StatusBadRequest, `{"error":"invalid_grant"}`).Times(1))
			answers(t, assert.Must(b.Get(callback)), http.StatusBadRequest, "invalid_grant", "new login")
		},
		"expiry": func(b *testbed.Browser, callback string) {
			w.editSession("expiry", "demo", func(s *session.Session) {
				assert.Equal(t, "lifetime", time.Until(s.Pending.Expires).Round(5*time.Minute), 10*time.Minute)
				s.Pending.Expires = time.Now()
			})
			answers(t, assert.Must(b.Get(callback)), http.StatusBadRequest, "expired")
		},
		"disconnect": func(b *testbed.Browser, _ string) {
			answers(t, assert.Must(b.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "", "Accept", "text/html")), http.StatusSeeOther)
		},
	} {
		b := w.person(actor)
		callback := assert.Must(b.UntilCallback(connectDemo))
		end(b, callback)
		assert.Equal(t, actor+": status", statusOf(b, "demo"), session.Disconnected)
		answers(t, assert.Must(b.Get(callback)), http.StatusBadRequest, "state")
		assert.Equal(t, actor+": caller after a new login", whoami(w.connected(actor), "demo"), actor)
	}
}

func TestALoginOverAnOldOneReplacesItOnEveryNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	peer := w.peer()
	peer.start(w.settings("", ""))
	alice := w.connected("alice")
	assert.Equal(t, "caller", whoami(alice.Via(peer.origin), "demo"), "alice")
	alice.User = "her other account"
	callback := assert.Must(alice.UntilCallback(connectDemo))
	assert.Equal(t, "status while both exist", statusOf(alice, "demo"), session.Connected)
	answers(t, assert.Must(alice.Get(callback)), http.StatusOK)
	assert.Equal(t, "caller", whoami(alice.Via(peer.origin), "demo"), "her other account")
}

func TestClientMetadataDocument(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "client_metadata")
	assert.Equal(t, "caller", whoami(w.connected("alice"), "demo"), "alice")
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 0)
	assert.Equal(t, "client_id", w.provider.Requests(testbed.AuthorizePath)[0].Form.Get("client_id"), w.publicURL+"/oauth/mcp/client/demo.json")
}

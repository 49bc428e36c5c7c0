package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestARevertedSettingHasCostNoLogin(t *testing.T) {
	t.Parallel()
	const (
		registered = ""
		document   = "client_metadata"
		configured = "client_id static\nclient_secret a-long-secret\nissuer $ISSUER"
		basic      = "\ntoken_auth_method client_secret_basic"
		transport  = "\ntransport http {\nkeepalive off\n}"
	)
	type change struct {
		before, after string
		works         bool   // under the changed settings
		refusal       string // what the provider answers meanwhile, if it is not its own mind
	}
	changes := []change{
		{registered, configured + basic, true, ""},
		{document, configured + basic, true, ""},
		{registered, basic, true, ""},
		{basic, registered, true, ""},
		{basic, "token_auth_method none", true, ""},
		{registered, document, true, ""},
		{document, registered, true, ""},
		{registered, "scopes other\nresource off", true, ""},
		{registered, "issuer $ISSUER/other", false, ""},
		{configured, registered, false, ""},
		{configured, strings.Replace(configured, "static", "other", 1), false, ""},
		{configured, strings.Replace(configured, "a-long", "a-wrong", 1), false, ""},
		{configured, configured + basic, false, ""},
	}
	for _, client := range []string{registered, document, configured} {
		for _, code := range []string{"invalid_client", "invalid_grant", "invalid_request", "server_error"} {
			changes = append(changes, change{client, client + transport, false, code})
		}
	}

	g := newGateway(t)
	var beds []*quirkBed
	var before, after string
	for i, c := range changes {
		b := &quirkBed{t: t, g: g, name: fmt.Sprint("s", i)}
		b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{})
		b.p.AddClient(testbed.Client{ID: "static", Secret: "a-long-secret", AuthMethod: "client_secret_post", RedirectURIs: []string{b.callback()}})
		block := func(settings string) string {
			return fmt.Sprintf("server %s %s {\n%s\n}\n", b.name, b.url, strings.ReplaceAll(settings, "$ISSUER", b.p.Issuer))
		}
		b.person, before, after, beds = g.person(b.name), before+block(c.before), after+block(c.after), append(beds, b)
	}
	each := func(do func(*quirkBed, change)) { together(len(beds), func(i int) { do(beds[i], changes[i]) }) }
	about := func(c change) string { return fmt.Sprintf("from %q to %q (%s)", c.before, c.after, c.refusal) }

	g.start(before)
	callbacks := make([]string, len(beds))
	together(len(beds), func(i int) {
		beds[i].works()
		callbacks[i] = assert.Must(g.person("bob").UntilCallback(beds[i].link()))
	})
	g.reload(after)
	together(len(beds), func(i int) {
		b, c := beds[i], changes[i]
		if c.refusal != "" {
			defer b.p.Intercept(testbed.TokenPath, testbed.Respond(http.StatusBadRequest, `{"error":"`+c.refusal+`"}`))()
		}
		b.p.ExpireAccessTokens()
		assert.Equal(t, "it works "+about(c), b.whoami() == b.name, c.works)
		if c.works {
			answers(t, assert.Must(g.person("bob").Get(callbacks[i])), http.StatusOK)
			callbacks[i] = ""
		}
	})
	g.reload(before)
	together(len(beds), func(i int) {
		b, c := beds[i], changes[i]
		b.p.ExpireAccessTokens()
		assert.Equal(t, "the caller, back "+about(c), b.whoami(), b.name)
		if callbacks[i] != "" {
			answers(t, assert.Must(g.person("bob").Get(callbacks[i])), http.StatusOK)
		}
		assert.Equal(t, "the pending login, back "+about(c), whoami(g.person("bob"), b.name), "bob")
	})

	// A grant that is really dead is still found to be, and is not tried again.
	g.reload(after)
	each(func(b *quirkBed, c change) {
		b.p.RevokeGrants()
		b.whoami()
		sent := len(b.p.Requests(testbed.TokenPath))
		assert.Equal(t, "the link "+about(c), b.call("whoami").ConnectURL(), b.link())
		assert.Equal(t, "the status "+about(c), statusOf(b.person, b.name), session.Disconnected)
		b.sent(testbed.TokenPath, sent)
	})
}

func TestAGrantThatWasSetAsideAndReplacedIsRevoked(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	client := func(id string) string {
		w.provider.AddClient(testbed.Client{ID: id, RedirectURIs: []string{w.publicURL + "/oauth/mcp/callback/demo"}})
		return w.settings("", "issuer $ISSUER\nclient_id "+id)
	}
	w.start(client("first"))
	alice := w.connected("alice")
	w.reload(client("second"))
	connect(t, alice, "demo")
	assert.Equal(t, "the revocation without the first client", revocationOf(alice, "demo"), session.RevocationFailed)
	assert.Equal(t, "the first client's tokens", w.provider.LiveTokens("alice"), 2)

	w.reload(w.settings("", ""))
	bob := w.connected("bob")
	w.reload(client("second"))
	connect(t, bob, "demo")
	assert.Equal(t, "the revocation with a registered client", revocationOf(bob, "demo"), session.Revoked)
	assert.Equal(t, "tokens that live on", w.provider.LiveTokens("bob"), 0)
}

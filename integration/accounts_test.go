package integration

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestNamedAccountsAreSeparate(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	assert.Contains(t, whoami(alice, "demo@work"), "/oauth/mcp/connect/demo@work")
	assert.Equal(t, "an account that was only called", statusOf(alice, "demo@work"), "")

	atWork := w.person("alice")
	atWork.User = "alice at work"
	connect(t, atWork, "demo@Work")
	assert.Equal(t, "status", statusOf(alice, "demo@work"), session.Connected)
	assert.Equal(t, "the default account", whoami(alice, "demo"), "alice")
	assert.Equal(t, "the named account", whoami(alice, "demo@work"), "alice at work")
	assert.Contains(t, whoami(w.person("bob"), "demo@work"), "not connected")

	answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo@work", "")), http.StatusNoContent)
	assert.Equal(t, "status after a disconnect", statusOf(alice, "demo@work"), "")
	assert.Contains(t, whoami(alice, "demo@work"), "not connected")
	assert.Equal(t, "the default account", whoami(alice, "demo"), "alice")

	for _, body := range []string{"account=lab", `{"account":"lab"}`} {
		page := assert.Must(alice.Do(http.MethodPost, connectDemo, body, "Content-Type", "text/plain"))
		assert.Contains(t, page.Location, "state=demo%40lab.")
	}
	answers(t, assert.Must(alice.Do(http.MethodPost, connectDemo, "account=%zz")), http.StatusBadRequest, "malformed")
	for _, name := range []string{"..", "a b", "a@b", strings.Repeat("a", 65)} {
		answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/connect/demo", "account="+name, "Content-Type", "application/x-www-form-urlencoded")), http.StatusBadRequest, "account name")
	}
}

func TestNoMishapLeadsFromAFurtherAccountToTheDefaultOne(t *testing.T) {
	t.Parallel()
	alice := newWorld(t, "", "").connected("alice")
	callback := assert.Must(alice.UntilCallback(connectDemo + "?account=work"))
	assert.Contains(t, controlOn(t, visit(alice, callback+"&iss=again"), "Start over").URL, "connect/demo@work")
	assert.Lacks(t, visit(alice, home+"callback/demo?error=server_error").Body, "Start over")
	answers(t, visit(alice, connectDemo+"?account=100%"), http.StatusBadRequest, "malformed")
}

func TestNamedAccountsHaveACap(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	begin := func(actor, name string) *testbed.Page {
		return assert.Must(w.person(actor).Do(http.MethodPost, "/oauth/mcp/connect/"+name, ""))
	}
	var logins sync.WaitGroup
	begun := make(chan string, session.MaxAccounts+3)
	for i := range cap(begun) {
		logins.Go(func() {
			if name := fmt.Sprint("demo@a", i); begin("alice", name).Status == http.StatusSeeOther {
				begun <- name
			}
		})
	}
	logins.Wait()
	assert.Equal(t, "logins begun", len(begun), session.MaxAccounts)
	answers(t, begin("alice", "demo@more"), http.StatusForbidden, "limit of 20")
	listed := <-begun
	answers(t, begin("alice", listed), http.StatusSeeOther)
	answers(t, begin("alice", "demo"), http.StatusSeeOther)
	answers(t, begin("bob", "demo@more"), http.StatusSeeOther)

	answers(t, assert.Must(w.person("alice").Do(http.MethodPost, "/oauth/mcp/disconnect/"+listed, "")), http.StatusNoContent)
	answers(t, begin("alice", "demo@more"), http.StatusSeeOther)
}

func TestDisconnectReportsTheRevocation(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		path   string
		quirk  testbed.Interceptor
		reload string
		want   session.Revocation
	}{
		"offered":                {want: session.Revoked},
		"by a former issuer":     {reload: "issuer http://127.0.0.1:1", want: session.Revoked},
		"refused":                {path: testbed.RevokePath, quirk: testbed.Respond(http.StatusInternalServerError, "no"), want: session.RevocationFailed},
		"never answered":         {path: testbed.RevokePath, quirk: testbed.Delay(testbed.Before, 10*revokeTimeout), want: session.RevocationFailed},
		"without such an option": {path: testbed.MetadataPath, quirk: testbed.EditJSON(func(doc map[string]any) { delete(doc, "revocation_endpoint") }), want: session.NotOffered},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, "", "")
			if row.quirk != nil {
				w.provider.Intercept(row.path, row.quirk)
			}
			alice := w.connected("alice")
			assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
			token := w.lastToken()
			if row.reload != "" {
				w.reload(w.settings("", row.reload))
			}

			page := assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "", "Accept", "text/html"))
			answers(t, page, http.StatusSeeOther)
			assert.Equal(t, "the header", page.Header.Get("Mcp-Oauth-Revocation"), string(row.want))
			assert.Equal(t, "a notice shows", strings.Contains(assert.Must(alice.Get(page.Location)).Body, "did not confirm the revocation"), row.want == session.RevocationFailed)
			_, alive := w.provider.Lookup(strings.TrimPrefix(token, "Bearer "))
			assert.Equal(t, "the token lives on", alive, row.want != session.Revoked)
			assert.Equal(t, "status", statusOf(alice, "demo"), session.Disconnected)
			assert.Contains(t, w.log(), `"revocation":"`+string(row.want)+`"`)
		})
	}
}

package upgrade

import (
	"net/http"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func TestPendingLoginsComplete(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice")
		var accounts []account
		var callbacks []string
		for _, name := range []string{"demo", "demo@work", "configured", "team"} {
			a := alice.account(name)
			accounts, callbacks = append(accounts, a), append(callbacks, a.beginLogin())
		}

		w.handOver()
		w.expectAtProvider(testbed.Counts{Exchanges: len(accounts)}, func() {
			for i, a := range accounts {
				a.finishLogin(callbacks[i])
			}
		})
		w.expectKept(accounts...)
	})
}

func TestPendingLoginResumesInItsBrowser(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice").account("demo")
		alice.beginLogin()

		w.handOver()
		otherBrowser := w.person("alice").web()
		w.expectStatus(http.StatusConflict)(otherBrowser.Do(http.MethodGet, "/oauth/mcp/connect/demo", ""))
		alice.connect().expectServed()
	})
}

func TestClientWaitingOnLoginGetsItsCode(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice").account("staff")
		client := alice.registerClient("none")
		callback, err := alice.web().UntilCallback(client.authorizeURL())
		w.check(err)

		w.handOver()
		w.expectAtProvider(testbed.Counts{Exchanges: 1}, func() { client.redeem(client.codeAfter(callback)) })
		w.expectKept(client.caller())
	})
}

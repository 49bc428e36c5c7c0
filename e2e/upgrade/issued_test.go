package upgrade

import (
	"net/http"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func TestGatewayTokensAreAccepted(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice")
		var clients []*client
		for _, a := range []account{
			alice.account("demo"),
			alice.account("demo@work"),
			alice.account("staff"), // its allow rule reads a header that only the sign-in had
			alice.account("team").connect().usedBy(w.person("bob")),
		} {
			clients = append(clients, a.approvedClient())
		}
		if !w.reversed { // the next test has the other direction
			clients[0].refresh() // a later refresh token, beside the others' first
		}
		revoked := alice.account("demo").approvedClient()
		revoked.revoke()

		w.handOver()
		w.expectAtProvider(testbed.Counts{}, func() {
			for _, c := range clients {
				c.caller().expectServed()
				c.refresh()
				c.caller().expectServed()
			}
		})
		revoked.expectEnded()
		clients[0].caller().account("staff").expectRefused(http.StatusUnauthorized)
	})
}

// The released version does not know a refresh token that the current one gave for
// a refresh, as the changelog says. But its refusal must not end the approval.
func TestLaterRefreshTokenNeedsTheCurrentVersion(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		client := w.person("alice").account("demo").approvedClient()
		if !w.reversed {
			w.handOver()
		}
		client.refresh()

		w.handOver()
		client.caller().expectServed()
		client.expectError("invalid_grant")(client.tryRefresh())
		w.handOver()
		client.refresh()
		client.revoke()
		w.handOver()
		client.expectEnded()
	})
}

func TestCodeIsRedeemedOnce(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice").account("demo")
		waiting, done := alice.registerClient("none"), alice.registerClient("none")
		unused, used := waiting.authorize(), done.authorize()
		done.redeem(used)

		w.handOver()
		waiting.redeem(unused)
		waiting.caller().expectServed()
		done.expectError("invalid_grant")(done.tryRedeem(used))
	})
}

func TestRegisteredClientIsKnown(t *testing.T) {
	acrossVersions(t, func(w *world) {
		client := w.person("alice").account("demo").registerClient("client_secret_post")

		w.handOver()
		client.redeem(client.authorize())
		client.caller().expectServed()
		client.Secret += "x"
		client.expectError("invalid_client")(client.tryRefresh())
	})
}

func TestOpenConsentFormIsAccepted(t *testing.T) {
	acrossVersions(t, func(w *world) {
		alice := w.person("alice").account("demo").connect()
		client := alice.registerClient("none")
		form := w.expectStatus(http.StatusOK)(alice.web().Get(client.authorizeURL()))

		w.handOver()
		answer, err := w.person("bob").web().Consent(form, "approve")
		w.check(err)
		w.equal("where someone else's approval leads", answer.Location, "")
		answer, err = alice.web().Consent(form, "approve")
		w.check(err)
		client.redeem(client.codeIn(answer.Location))
		client.caller().expectServed()
	})
}

func TestSessionOnSharedAccountGoesOn(t *testing.T) {
	const header = "Mcp-Session-Id"
	acrossVersions(t, func(w *world) {
		alice := w.person("alice").account("stateful").connect()
		bob := alice.usedBy(w.person("bob"))
		reply, err := bob.web().Call(bob.mcpPath(), "initialize", map[string]any{
			"protocolVersion": "2025-06-18", "capabilities": struct{}{}, "clientInfo": map[string]string{"name": "test", "version": "1"},
		})
		w.check(err)
		id := reply.Header.Get(header)
		bob.expectServed(header, id)

		w.handOver()
		bob.expectServed(header, id)
		alice.expectRefused(http.StatusNotFound, header, id)
	})
}

// A restart ends the stream that such a URL belongs to, so it matters only in a cluster.
func TestMessageURLIsAccepted(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		alice := w.person("alice").account("demo").connect()
		stream := alice.listen()

		w.handOver()
		reply, err := alice.web().CallTool(stream.messageURL, "whoami", nil)
		w.check(err)
		w.equal("the caller", reply.Text(), alice.user)
		requests := w.upstream.Requests(testbed.MCPPath)
		w.equal("the server's own query", requests[len(requests)-1].Form.Encode(), "stream=1")
	})
}

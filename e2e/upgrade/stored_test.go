package upgrade

import (
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// storeEveryKind makes a connection of every kind, and one that has been disconnected.
func (w *world) storeEveryKind() (connected []account, disconnected account) {
	w.Helper()
	alice, bob := w.person("alice"), w.person("bob")
	machine := bob.accountAs("machine", machineClient)
	machine.expectServed() // the first call fetches its token
	w.person("carol").account("demo").connect().disconnect()
	return []account{
		alice.account("demo").connect(),
		alice.account("demo@work").connect(),
		alice.account("configured").connect(),
		alice.account("team").connect().usedBy(bob),
		machine,
		w.person("carol").accountAs("demo", "carol again").connect(),
	}, w.person("dave").account("demo").connect().disconnect()
}

func TestConnectionsAreKept(t *testing.T) {
	acrossVersions(t, func(w *world) {
		connected, disconnected := w.storeEveryKind()

		w.handOver()
		w.expectKept(connected...)
		disconnected.expectNotConnected()

		// In a cluster, the first version now has to read what the second one's refreshes wrote.
		w.handOver()
		w.expectKept(connected...)
		disconnected.expectNotConnected()
	})
}

func TestRegistrationIsReused(t *testing.T) {
	acrossVersions(t, func(w *world) {
		w.expectAtProvider(testbed.Counts{Registrations: 1, Authorizations: 1, Exchanges: 1}, func() {
			w.person("alice").account("demo").connect()
		})

		w.handOver()
		w.expectAtProvider(testbed.Counts{Authorizations: 1, Exchanges: 1}, func() {
			w.person("bob").account("demo").connect().expectServed()
		})
	})
}

func TestTenantsStayApart(t *testing.T) {
	t.Parallel()
	w := newSingleNode(t, "acme")
	aliceOf := func(tenant, server string) account {
		return w.stranger("X-User", "alice", "X-Tenant", tenant).accountAs(server, tenant+" at "+server)
	}
	var accounts []account
	for _, tenant := range []string{"acme", "globex"} {
		accounts = append(accounts, aliceOf(tenant, "demo").connect(), aliceOf(tenant, "team").connect())
	}

	w.handOver()
	w.expectKept(accounts...)
	aliceOf("initech", "demo").expectNotConnected()
	aliceOf("initech", "team").expectNotConnected()
}

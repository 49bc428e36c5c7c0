package upgrade

import "testing"

// busy has the serving node cache the account's token and relay a stream.
func (a account) busy() *stream {
	a.w.Helper()
	a.expectServed()
	return a.listen()
}

func TestDisconnectReachesTheOtherNode(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		alice, bob := w.person("alice").account("demo").connect(), w.person("bob").account("demo").connect()
		hers, his := alice.busy(), bob.busy()

		w.handOver()
		hers.expectOpen()
		alice.disconnect()

		w.handOver()
		alice.expectNotConnected()
		hers.expectClosed()
		w.expectKept(bob)
		his.expectOpen()
	})
}

func TestRevokedClientEndsOnTheOtherNode(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		alice := w.person("alice").account("demo")
		revoked, kept := alice.approvedClient(), alice.approvedClient()
		revokedStream, keptStream := revoked.caller().busy(), kept.caller().busy()

		w.handOver()
		revokedStream.expectOpen()
		revoked.revoke()

		w.handOver()
		revoked.expectEnded()
		revokedStream.expectClosed()
		w.expectKept(kept.caller())
		keptStream.expectOpen()
	})
}

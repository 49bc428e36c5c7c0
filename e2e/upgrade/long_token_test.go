package upgrade

import (
	"net/http"
	"strings"
	"testing"
)

// A token that only refers to its approval names nobody. The released version
// must refuse it, and serve the client again after a refresh.
func TestTokenOfAVeryLongName(t *testing.T) {
	onMixedClusters(t, func(w *world) {
		team := w.person("alice").account("team").connect()
		client := team.usedBy(w.person(strings.Repeat("b", 1000))).approvedClient()
		client.caller().expectServed()

		w.handOver()
		if w.reversed {
			client.caller().expectRefused(http.StatusUnauthorized)
			client.refresh()
		}
		client.caller().expectServed()
	})
}

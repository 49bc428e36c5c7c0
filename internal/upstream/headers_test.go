package upstream

import (
	"fmt"
	"net/http"
	"testing"
)

// A plugin's config does not show which headers it sets.
func TestWhatAHandlerSetsDoesNotPass(t *testing.T) {
	h := Headers{read: func() (_, _ []string) { return nil, nil }}
	request := http.Header{"X-Mcp-Readonly": {"true"}, "X-Mcp-Role": {"guest"}, "X-Mcp-Pin": {"1"}}
	passed := h.Select(request)
	request.Set("X-Mcp-Role", "admin")
	request.Set("X-Mcp-Email", "alice@example.com")
	request.Set("Traceparent", "00")
	request.Del("X-Mcp-Pin")
	h.DropChanged(passed, request)
	if got := fmt.Sprint(passed); got != "map[Traceparent:[00] X-Mcp-Readonly:[true]]" {
		t.Errorf("got %s", got)
	}
}

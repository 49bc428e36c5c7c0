package relay

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestASlowSenderIsCutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		begun := time.Now()
		_, err := NewReader(DefaultMaxBody).Read(httptest.NewRequest(http.MethodPost, "/", readerFunc(func([]byte) (int, error) {
			time.Sleep(time.Second)
			return 1, nil
		})), Payer{}, begun)
		assert.Equal(t, "status", problem.Explain(err).Status, http.StatusRequestTimeout)
		assert.Equal(t, "patience", time.Since(begun), bodyTimeout+time.Second)
	})
}

func TestNobodyUsesUpTheBudgetForLargeBodies(t *testing.T) {
	t.Parallel()
	reader, stalled, other := NewReader(DefaultMaxBody), "stalled", "other"
	reader.budget = newBudget(8 << 20)
	var held []Body
	hold := func(actor, server string, size int) (count int) {
		for ; count < 10; count++ {
			request := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", size)))
			if size < freeBody {
				request.ContentLength = -1
			}
			b, err := reader.Read(request, Payer{record.Identity{Actor: actor}, server}, time.Now())
			if err != nil {
				assert.Equal(t, "status", problem.Explain(err).Status, http.StatusServiceUnavailable)
				break
			}
			assert.Equal(t, "length", len(b.Data), size)
			held = append(held, b)
		}
		return count
	}
	assert.Equal(t, "one person's share", hold("alice", stalled, 1<<20), 4)
	assert.Equal(t, "what is left of one server's", hold("bob", stalled, 600<<10), 2)
	assert.Equal(t, "what is left in all", hold("carol", other, 1<<20), 2)
	assert.Equal(t, "small chunked bodies meanwhile", hold("alice", stalled, 5000), 10)
	for _, b := range held {
		b.Release()
	}
	assert.Equal(t, "accounts left open", len(reader.budget.used), 0)
}

package relay

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const roomLimit = 1 << 20 // a quarter of the tests' budget, as in the product

func roomIn(ctx context.Context, b *budget, actor, server string) *Room {
	room := NewRoom(ctx, Payer{record.Identity{Actor: actor}, server}, roomLimit)
	room.claim.budget = b
	return room
}

func TestARoomHoldsUpToItsLimit(t *testing.T) {
	t.Parallel()
	for _, size := range []int{0, 1, smallBody, freeBody + 1, roomLimit - 1, roomLimit, roomLimit + 1} {
		for _, length := range []int64{-1, int64(size)} {
			room, reply := roomIn(t.Context(), newBudget(4*roomLimit), "alice", "a"), strings.Repeat("x", size)
			got, err := room.ReadAll(iotest.DataErrReader(strings.NewReader(reply)), length)
			if size > roomLimit && !errors.Is(err, ErrTooLarge) || size <= roomLimit && (err != nil || string(got) != reply) {
				t.Errorf("%d bytes with the length %d: got %d, %v", size, length, len(got), err)
			}
			room.Release()
		}
	}
}

func TestGrowingRepliesAllFinishWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget(4 * roomLimit)
		var mu sync.Mutex
		var held, peak int
		note := func(change int) {
			mu.Lock()
			defer mu.Unlock()
			held += change
			peak = max(peak, held)
		}
		var replies sync.WaitGroup
		for i := range 40 {
			replies.Go(func() {
				room := roomIn(t.Context(), b, fmt.Sprint(i%7), fmt.Sprint(i%3))
				defer room.Release()
				var data []byte
				for _, size := range []int{roomLimit / 4, roomLimit} {
					grown, err := room.Grow(data, size)
					if err != nil {
						t.Error(err)
					}
					note(cap(grown) - cap(data))
					data = grown
					time.Sleep(time.Millisecond) // all hold a part before any wants more
				}
				note(-cap(data))
			})
		}
		replies.Wait()
		assert.Equal(t, "within the budget and one reply", peak <= 5*roomLimit, true)
		assert.Equal(t, "left in the books", len(b.used)+len(b.waiting), 0)
	})
}

func TestStalledRepliesStarveNobodyElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget(4 * roomLimit)
		fill := func(actor, server string) (count int) {
			for ; ; count++ {
				if _, err := roomIn(t.Context(), b, actor, server).Grow(nil, roomLimit); err != nil {
					assert.Equal(t, "status", problem.Explain(err).Status, http.StatusServiceUnavailable)
					return count
				}
			}
		}
		assert.Equal(t, "one person's share, and the one outside the budget", fill("alice", "stalled"), 2)
		assert.Equal(t, "what is left of one server's", fill("bob", "stalled"), 1)
		assert.Equal(t, "what is left in all", fill("carol", "other"), 1)
		assert.Equal(t, "what is left then", fill("dave", "third"), 0)
		request := claim{budget: b, payer: Payer{Server: "stalled"}}
		assert.NoError(t, request.raise(roomLimit))
		_, err := roomIn(t.Context(), b, "alice", "stalled").Grow(nil, freeBody)
		assert.NoError(t, err)
	})
}

package task

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func fullGate(t *testing.T) *Gate[string] {
	g := new(Gate[string])
	for range firstInside {
		assert.NoError(t, g.Enter(t.Context(), ""))
	}
	return g
}

func TestLanesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, entered := fullGate(t), make(chan string, 10)
		impatient, leave := context.WithCancel(t.Context())
		for _, caller := range strings.Fields("a1 a2 a3 x1 b1 b2") {
			ctx := t.Context()
			if caller == "x1" {
				ctx = impatient
			}
			go func() {
				if g.Enter(ctx, caller[:1]) == nil {
					entered <- caller
				}
			}()
			synctest.Wait()
		}
		leave()
		synctest.Wait()
		var order []string
		for range 5 {
			g.Leave()
			order = append(order, <-entered)
		}
		assert.Equal(t, "the order", strings.Join(order, " "), "a1 b1 a2 b2 a3")
		assert.Equal(t, "lanes left", len(g.lanes), 0)
	})
}

func TestTheGateFollowsTheBackend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := fullGate(t)
		for range MaxWaiting {
			go g.Enter(t.Context(), "") //nolint:errcheck // most wait until the test ends
		}
		synctest.Wait()
		assert.Equal(t, "one more is refused", errors.Is(g.Enter(t.Context(), ""), ErrLaneFull), true)
		for range 10_000 {
			g.Observe(time.Millisecond)
		}
		assert.Equal(t, "inside while it is quick", g.inside, maxInside)
		for range 3000 {
			g.Observe(time.Second)
			g.Leave()
		}
		assert.Equal(t, "inside while it is slow", g.inside, minInside)
	})
}

func TestABatchBeginsAfterItsCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Batch[time.Time]
		var runs atomic.Int64
		assert.NoError(t, Each(100, func(i int) error {
			time.Sleep(time.Duration(i) * time.Millisecond)
			asked := time.Now()
			begun, err := b.Run(t.Context(), "key", func(begin func()) (time.Time, error) {
				begin()
				runs.Add(1)
				defer time.Sleep(time.Second)
				return time.Now(), nil
			})
			if begun.Before(asked) {
				return errors.New("a caller got a result from before it asked")
			}
			return err
		}))
		assert.Equal(t, "runs", runs.Load(), 2)
	})
}

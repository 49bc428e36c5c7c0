package session

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestPacingSpreadsACrowdOutButFailsNobody(t *testing.T) {
	for crowd, want := range map[int]time.Duration{2: 0, 100: 49 * paceHold, 10_000: pacePatience} {
		synctest.Test(t, func(t *testing.T) {
			p, begun := make(pace, 2), time.Now()
			var stuck sync.WaitGroup
			for range crowd {
				stuck.Go(func() { p.enter() })
			}
			stuck.Wait()
			assert.Equal(t, "when the last began", time.Since(begun), want)
			time.Sleep(paceHold + time.Millisecond)
			assert.Equal(t, "places still taken", len(p), 0)
		})
	}
}

package task

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestDrainsShareOneDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var exiting bool
		g, begun := &Group{Exiting: func() bool { return exiting }}, time.Now()
		g.Begin()
		g.Drain(time.Minute)
		assert.Equal(t, "a reload drains", g.Draining(), false)

		exiting = true
		for range 3 {
			g.Drain(time.Minute)
		}
		assert.Equal(t, "an exit drains", g.Draining(), true)
		assert.Equal(t, "the wait", time.Since(begun), time.Minute)
	})
}

package record

import (
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

type expiring bool

func (e *expiring) Expired() bool { return bool(*e) }

func TestCacheIsBoundedAndDropsWhatHasExpired(t *testing.T) {
	cache, crowd := NewCache[int, *expiring](30), new(expiring)
	for i := range 40 {
		cache.Put(i, crowd)
	}
	assert.Equal(t, "entries at the bound", cache.Len(), 30)
	assert.Equal(t, "the oldest is gone", cache.Get(9), nil)
	assert.Equal(t, "the next is there", cache.Get(10), crowd)

	*crowd = true
	for range 15 { // each entry that is put clears two
		cache.Put(0, new(expiring))
	}
	assert.Equal(t, "entries once one person is left", cache.Len(), 1)
}

package listing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// flatBackend gives all its keys, sorted, after passing them through alter.
type flatBackend struct {
	mu    sync.Mutex
	keys  map[string]bool
	calls int
	alter func(call int, keys []string) []string
}

func (b *flatBackend) List(context.Context, string, bool) ([]string, error) {
	b.calls++
	return b.alter(b.calls, slices.Sorted(maps.Keys(b.keys))), nil
}

func (b *flatBackend) Put(_ context.Context, key string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.keys[key] = true
	return nil
}

func (b *flatBackend) Remove(_ context.Context, key string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.keys, key)
	return nil
}

func recordKeys(kind string, n int) (keys []string) {
	for i := range n {
		keys = append(keys, fmt.Sprintf("root/records/%s%d/key", kind, i))
	}
	return keys
}

func TestWhenAFlatListingIsTakenForWhole(t *testing.T) {
	growing := func(call int, keys []string) []string { return append(keys, recordKeys("new", call)...) }
	inCall := func(n int, alter func([]string) []string) func(int, []string) []string {
		return func(call int, keys []string) []string {
			if call == n {
				return alter(keys)
			}
			return keys
		}
	}
	for name, c := range map[string]struct {
		records int
		alter   func(call int, keys []string) []string
		fails   bool
	}{
		"the first listing is empty":    {10, inCall(1, func([]string) []string { return nil }), false},
		"the first listing is cut":      {10, inCall(1, func(keys []string) []string { return keys[:3] }), false},
		"the second has a gap":          {10, inCall(2, func(keys []string) []string { return slices.Delete(keys, 3, 4) }), false},
		"one has a blank key":           {10, inCall(1, func(keys []string) []string { return append(keys, "") }), false},
		"all have a blank key":          {10, func(_ int, keys []string) []string { return append(keys, "") }, true},
		"a large store grows a little":  {1000, growing, false},
		"a small store keeps growing":   {10, growing, true},
		"each has a gap, somewhere new": {5000, func(call int, keys []string) []string { return slices.Delete(keys, call, call+1) }, true},
		"all have a prefix, and a neighbour's keys": {10, func(_ int, keys []string) []string {
			for i := range keys {
				keys[i] = "acme/" + keys[i]
			}
			return append(keys, "root/records/old99/key", "acme/other/root/records/old98/key")
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := &flatBackend{keys: map[string]bool{"root/anchor/key": true}, alter: c.alter}
				for _, key := range recordKeys("old", c.records) {
					b.keys[key] = true
				}
				l := Lister{b, "root", "root/anchor", func(dir string) bool { return strings.HasPrefix(dir, "root/records/") }}
				tree, err := l.Open(t.Context(), "root")
				assert.Equal(t, "keys afterwards", len(b.keys), c.records+1)
				assert.Equal(t, fmt.Sprint("it fails with ", err), err != nil, c.fails)
				if err == nil {
					names := assert.Must(tree.Children(t.Context(), "root/records"))
					assert.Equal(t, "records", strings.Count(fmt.Sprint(names), "old"), c.records)
				}
			})
		})
	}
}

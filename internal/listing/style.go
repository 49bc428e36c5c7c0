package listing

import (
	"context"
	"slices"
	"strings"
)

// style is how a backend gives the keys below a folder.
type style int

const (
	unknown     style = iota
	byChildren        // one level in each call
	bySubtree         // all levels, though it was asked for one
	byRecursion       // nothing, unless it is asked for all levels
)

// findStyle goes only by keys that a listing shows, since one that shows nothing
// may have failed. For a flat backend it also returns a listing that covers scope.
func (l Lister) findStyle(ctx context.Context, scope string) (style, []string, error) {
	for _, dir := range slices.Compact([]string{scope, l.Root}) {
		keys, err := l.list(ctx, dir, false)
		if how := l.styleOf(dir, keys); how != unknown || err != nil {
			return how, keys, err
		}
	}
	for _, recursive := range []bool{false, true} {
		keys, err := l.list(ctx, l.Anchor, recursive)
		if err != nil {
			return unknown, nil, err
		}
		if shown := slices.ContainsFunc(keys, func(key string) bool { return l.depth(key) > 1 }); shown != recursive {
			return unknown, nil, errLeftOut
		}
	}
	keys, err := l.list(ctx, scope, true)
	return byRecursion, keys, err
}

// styleOf judges a listing of dir that was not recursive. A flat backend never
// gives a folder, and the others give nothing from further down.
func (l Lister) styleOf(dir string, keys []string) style {
	children := l.depth(dir) + 1
	if slices.ContainsFunc(keys, func(key string) bool { return l.depth(key) > children }) {
		return bySubtree
	}
	for _, name := range namesUnder(dir, keys) {
		if child := dir + "/" + name; child == l.Anchor || l.IsRecord(child) {
			return byChildren
		}
	}
	return unknown
}

// depth says how far below Root a key is, whatever the backend has put before it.
func (l Lister) depth(key string) int {
	_, below, _ := strings.Cut(strings.TrimSuffix(key, "/"), l.Root)
	return strings.Count(below, "/")
}

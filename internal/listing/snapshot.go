package listing

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// snapshot is the Tree of a flat backend: its keys, sorted.
type snapshot []string

// growthShare lets a busy store gain one record in so many between two listings.
const growthShare = 1000

var errUnsettled = errors.New("the backend's listings stop short or keep differing; " +
	"raise its time limit for a query (query_timeout in the JSON config on Postgres), or run this when fewer new people are arriving")

// takeSnapshot lists scope until a listing can be taken for whole. A backend may
// stop in silence, and in any order, so a listing has to pass three checks:
//
//   - It shows the markers, which are the newest keys and sort last.
//   - It shows every record that an earlier one did. Records do not go away, as
//     an ended one leaves a tombstone.
//   - It shows next to no record that the earlier ones did not.
//
// first is a listing from before the markers. So a backend that puts new keys
// first, and always stops at the same count, fails the second check.
func (l Lister) takeSnapshot(ctx context.Context, scope string, recursive bool, first []string) (Tree, error) {
	marks := newMarkers(scope)
	defer marks.remove(ctx, l.Backend)
	if err := marks.put(ctx, l.Backend); err != nil {
		return nil, fmt.Errorf("listing %s takes a write on this backend: %w", scope, err)
	}
	var keys []string
	seen := map[string]bool{}
	err := retry(ctx, scope, func(int) error {
		listed, err := l.list(ctx, scope, recursive)
		if err != nil {
			return err
		}
		prefix, ok := marks.prefixIn(listed)
		if !ok {
			return errUnsettled
		}
		l.noteRecords(seen, within(scope, prefix, first))
		first, keys = nil, within(scope, prefix, listed)
		before := len(seen)
		if shown := l.noteRecords(seen, keys); shown < len(seen) || len(seen)-before > before/growthShare {
			return errUnsettled
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	slices.Sort(keys)
	return snapshot(keys), nil
}

// within returns the listed keys that are below scope, without the backend's
// prefix. A backend may also list a neighbour, or another deployment's keys.
func within(scope, prefix string, listed []string) (keys []string) {
	start := prefix + scope + "/"
	for _, key := range listed {
		if strings.HasPrefix(key, start) {
			keys = append(keys, key[len(prefix):])
		}
	}
	return keys
}

// noteRecords adds the keys' records to seen, and returns how many they have. A
// key outside any record lasts too, unless it is a marker, and so counts as one.
func (l Lister) noteRecords(seen map[string]bool, keys []string) int {
	shown := map[string]bool{}
	for _, key := range keys {
		if dir := path.Dir(key); l.IsRecord(dir) {
			seen[dir], shown[dir] = true, true
		} else if !strings.HasPrefix(path.Base(key), markerStart) {
			seen[key], shown[key] = true, true
		}
	}
	return len(shown)
}

func (s snapshot) Children(_ context.Context, dir string) ([]string, error) {
	from, _ := slices.BinarySearch(s, dir+"/")
	to, _ := slices.BinarySearch(s, dir+string('/'+1))
	return namesUnder(dir, s[from:to]), nil
}

func (s snapshot) StaleMarkers() (keys []string) {
	for _, key := range s {
		if isStaleMarker(key) {
			keys = append(keys, key)
		}
	}
	return keys
}

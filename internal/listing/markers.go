package listing

import (
	"context"
	"crypto/rand"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// markers are keys that one snapshot writes, so as to miss them in a listing
// that was cut short. Each is <scope>/zz-<Unix time>-<random>.
type markers []string

const (
	markerStart = "zz-" // sorts after every other name, in any collation
	markerCount = 8

	// markerLife is far longer than all the attempts at a snapshot can take.
	markerLife = time.Hour
)

func newMarkers(scope string) (m markers) {
	for range markerCount {
		m = append(m, fmt.Sprintf("%s/%s%d-%s", scope, markerStart, time.Now().Unix(), strings.ToLower(rand.Text())))
	}
	return m
}

func (m markers) put(ctx context.Context, b Backend) error { return m.each(ctx, b.Put) }

// remove leaves to prune what it cannot delete.
func (m markers) remove(ctx context.Context, b Backend) { _ = m.each(ctx, b.Remove) }

// each goes on if the caller leaves, so that no write lands after its delete.
func (m markers) each(ctx context.Context, do func(context.Context, string) error) error {
	var calls errgroup.Group
	for _, key := range m {
		calls.Go(func() error { return do(context.WithoutCancel(ctx), key) })
	}
	return calls.Wait()
}

// prefixIn returns what the backend puts before its keys, and whether the
// listing has all the markers.
func (m markers) prefixIn(listed []string) (prefix string, ok bool) {
	i := slices.IndexFunc(listed, func(key string) bool { return strings.HasSuffix(key, m[0]) })
	if i < 0 {
		return "", false
	}
	prefix = strings.TrimSuffix(listed[i], m[0])
	return prefix, !slices.ContainsFunc(m, func(key string) bool { return !slices.Contains(listed, prefix+key) })
}

func isStaleMarker(key string) bool {
	rest, isMarker := strings.CutPrefix(path.Base(key), markerStart)
	if !isMarker {
		return false
	}
	stamp, _, _ := strings.Cut(rest, "-")
	written, err := strconv.ParseInt(stamp, 10, 64)
	return err == nil && time.Since(time.Unix(written, 0)) > markerLife
}

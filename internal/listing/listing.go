// Package listing finds out which keys a storage holds, whichever way it lists.
//
// Asked for a folder, some backends give its children, and those are walked a
// folder at a time. The others are flat: they give all that is below the folder,
// or do so only if asked to recurse, and may scan the whole store for it. Those
// are listed once for a whole run.
//
// Nothing is remembered about a backend, so a listing that went wrong cannot
// mislead a later run.
package listing

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// Backend is the part of a storage that listing needs.
type Backend interface {
	List(ctx context.Context, dir string, recursive bool) ([]string, error)
	Put(ctx context.Context, key string) error
	Remove(ctx context.Context, key string) error
}

// Lister lists the keys below Root.
type Lister struct {
	Backend  Backend
	Root     string
	Anchor   string                // a folder directly under Root that has a key in it
	IsRecord func(dir string) bool // whether dir is the folder of one record
}

// Tree is the keys below a folder. Several goroutines may use it at once.
type Tree interface {
	// Children returns the sorted names directly under dir. A listing that has
	// failed is an error, never an empty list.
	Children(ctx context.Context, dir string) ([]string, error)

	// StaleMarkers returns the keys that listings wrote and never got to delete.
	StaleMarkers() []string
}

var errLeftOut = errors.New("a key that exists is left out")

// Open returns the tree below scope, which is Root or a folder of records. It
// has at least the records that were stored before the call.
func (l Lister) Open(ctx context.Context, scope string) (Tree, error) {
	var how style
	var first []string
	err := retry(ctx, scope, func(int) (err error) {
		how, first, err = l.findStyle(ctx, scope)
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case how == byChildren:
		return walk{l}, nil
	}
	return l.takeSnapshot(ctx, scope, how == byRecursion, first)
}

// list makes one call. A folder that is reported absent has no keys.
func (l Lister) list(ctx context.Context, dir string, recursive bool) ([]string, error) {
	keys, err := l.Backend.List(ctx, dir, recursive)
	switch {
	case isAbsent(keys, err):
		return nil, nil
	case err != nil:
		return nil, err
	case slices.Contains(keys, ""):
		return nil, errors.New("the backend gave a blank key, which is how it reports an error")
	}
	return keys, nil
}

// isAbsent tells a missing folder from a listing that broke off at a key which had just gone.
func isAbsent(keys []string, err error) bool {
	return len(keys) == 0 && errors.Is(err, fs.ErrNotExist)
}

// namesUnder returns the sorted names directly under dir that the keys show.
func namesUnder(dir string, keys []string) (names []string) {
	dir += "/"
	for _, key := range keys {
		if rest, ok := strings.CutPrefix(key, dir); ok && rest != "" {
			name, _, _ := strings.Cut(rest, "/")
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

const attempts = 6

// retry gives a listing several attempts, since it may trip over a concurrent
// write. One that has run out of time gets no other.
func retry(ctx context.Context, dir string, try func(attempt int) error) error {
	for attempt := 1; ; attempt++ {
		err := try(attempt)
		if err == nil {
			return nil
		}
		if attempt == attempts || errors.Is(err, context.DeadlineExceeded) || !task.Sleep(ctx, 5*time.Millisecond<<attempt) {
			return fmt.Errorf("listing %s: %w", dir, err)
		}
	}
}

package plugins

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// listError is what a plugin makes of a failed listing.
type listError int

const (
	asError    listError = iota
	asBlankKey           // after the keys that it had got by then
	asExit               // of the whole process
)

func (s *storage) List(ctx context.Context, dir string, recursive bool) ([]string, error) {
	s.dir.add(Lists, 1)
	for s.dir.has(ListHangs) && task.Sleep(ctx, 10*time.Millisecond) {
	}
	err := s.reach(ctx, ListFails, dir)
	switch keys, refusal := s.habits.list(s, dir, recursive); {
	case err == nil:
		return keys, refusal
	case s.habits.listError == asBlankKey:
		return append(keys[:len(keys)/2], ""), nil
	case s.habits.listError == asExit:
		log.Fatalf("the dynamodb double ends the process, since a listing failed: %v", err)
		fallthrough
	default:
		return nil, err
	}
}

func listRedis(s *storage, dir string, recursive bool) ([]string, error) {
	keys := s.dir.Keys(folderPrefix(dir))
	if !recursive {
		keys = childrenOf(dir, keys)
	}
	s.dir.add(KeysScanned, len(keys))
	return keys, nil
}

// listConsul matches without a slash, so the folder be seems to have a child if bell exists.
func listConsul(s *storage, dir string, recursive bool) ([]string, error) {
	keys := s.seek(dir)
	switch {
	case len(keys) == 0:
		return nil, fs.ErrNotExist
	case !recursive:
		keys = childrenOf(dir, keys)
		shuffle(keys)
	}
	return keys, nil
}

func listPostgres(s *storage, dir string, recursive bool) ([]string, error) {
	if recursive {
		return nil, errors.New("this backend has no recursive listing")
	}
	return s.cut(s.inOrder(OldestFirst, s.scan(dir))), nil
}

func listDynamoDB(s *storage, dir string, _ bool) ([]string, error) {
	if dir == "" {
		return nil, errors.New("this backend lists only by a prefix")
	}
	return s.cut(s.inOrder(Shuffled, s.scan(dir))), nil
}

// listSS098 takes its prefix off each key, but not the slash after it.
func listSS098(s *storage, dir string, recursive bool) ([]string, error) {
	return withPrefix("/", s.listBucket(dir, recursive)), nil
}

func listGCS(s *storage, dir string, recursive bool) ([]string, error) {
	return slices.DeleteFunc(s.listBucket(dir, recursive), func(key string) bool { return strings.HasSuffix(key, "/") }), nil
}

// listTechknowlogick ignores what it is asked for.
func listTechknowlogick(s *storage, _ string, _ bool) ([]string, error) {
	return withPrefix("acme/", s.cut(s.seek(""))), nil
}

// listBucket lists as an object store does. Unless it is to recurse, it gives
// each key only up to the first slash after the prefix.
func (s *storage) listBucket(prefix string, recursive bool) []string {
	keys := s.dir.Keys(prefix)
	for i, key := range keys {
		if slash := strings.Index(key[len(prefix):], "/"); slash >= 0 && !recursive {
			keys[i] = key[:len(prefix)+slash+1]
		}
	}
	keys = slices.Compact(keys)
	s.dir.add(KeysScanned, len(keys))
	return s.cut(keys)
}

// seek finds the keys with a prefix by an index.
func (s *storage) seek(prefix string) []string {
	keys := s.dir.Keys(prefix)
	s.dir.add(KeysScanned, len(keys))
	return keys
}

// scan finds them by going through all keys.
func (s *storage) scan(prefix string) []string {
	return slices.DeleteFunc(s.seek(""), func(key string) bool { return !strings.HasPrefix(key, prefix) })
}

// cut applies Dir.CutListings.
func (s *storage) cut(keys []string) []string {
	var order Order
	var limit int
	setting, _ := os.ReadFile(s.dir.control(string(cutListings)))
	if _, err := fmt.Sscan(string(setting), &order, &limit); err != nil {
		return keys
	}
	return s.inOrder(order, keys)[:min(limit, len(keys))]
}

func (s *storage) inOrder(order Order, keys []string) []string {
	switch order {
	case Sorted:
		slices.Sort(keys)
	case Shuffled:
		shuffle(keys)
	case OldestFirst, NewestFirst:
		times := map[string]time.Time{}
		for _, key := range keys {
			times[key] = written(s.dir.file(key))
		}
		slices.SortFunc(keys, func(a, b string) int { return times[a].Compare(times[b]) })
		if order == NewestFirst {
			slices.Reverse(keys)
		}
	}
	return keys
}

func shuffle(keys []string) {
	rand.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
}

func folderPrefix(dir string) string { return strings.TrimPrefix(dir+"/", "/") }

func childrenOf(dir string, keys []string) (children []string) {
	for _, key := range keys {
		name, _, _ := strings.Cut(strings.TrimPrefix(key, folderPrefix(dir)), "/")
		children = append(children, path.Join(dir, name))
	}
	slices.Sort(children)
	return slices.Compact(children)
}

func withPrefix(prefix string, keys []string) []string {
	for i := range keys {
		keys[i] = prefix + keys[i]
	}
	return keys
}

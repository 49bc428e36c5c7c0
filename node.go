package mcpoauth

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// node is what this process keeps of one gateway on one storage. It outlives
// config reloads, and goes with the last config that uses it.
type node struct {
	stores        *stores
	sessions      *session.Memory
	gatewayTokens *approval.Memory
	signingKey    binding.Memory
	streams       relay.Streams
}

type nodeKey struct{ storage, gateway string }

var (
	nodes = caddy.NewUsagePool()
	tasks = &task.Group{Exiting: caddy.Exiting}
)

// useNode returns the key's node, until nodes.Delete.
func useNode(key nodeKey) (*node, error) {
	n, _, err := nodes.LoadOrNew(key, func() (caddy.Destructor, error) {
		return &node{stores: newStores(key), sessions: session.NewMemory(), gatewayTokens: approval.NewMemory()}, nil
	})
	if err != nil {
		return nil, err
	}
	return n.(*node), nil
}

// Destruct is for caddy.UsagePool. Every goroutine of a node ends by itself.
func (*node) Destruct() error { return nil }

func init() {
	telemetry.CountCacheEntriesBy(func() (entries float64) {
		for _, n := range nodes.Range {
			entries += float64(n.(*node).sessions.Cached())
		}
		return entries
	})
}

// identifyStorage tells storages apart by type and configuration. One that shows
// no configuration is told by its content.
func identifyStorage(storage certmagic.Storage, config json.RawMessage) string {
	kind := fmt.Sprintf("%T ", storage)
	if shown, _ := json.Marshal(storage); len(shown) > len("{}") || config != nil {
		return kind + seal.Digest(string(config)+string(shown))
	}
	kind += "without config "
	var earlier []*store
	for key, n := range nodes.Range {
		if s := n.(*node).stores.oldest(); s != nil && strings.HasPrefix(key.(nodeKey).storage, kind) {
			earlier = append(earlier, s)
		}
	}
	if i := slices.IndexFunc(earlier, func(s *store) bool { return s.isOn(storage) }); i >= 0 {
		return earlier[i].shared.key.storage
	}
	return kind + rand.Text()
}

// isOn reports whether storage is the store's own, or another client of it: the
// bell has the same random value in both.
func (s *store) isOn(storage certmagic.Storage) bool {
	if reflect.ValueOf(storage).Comparable() && s.given == storage {
		return true
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	before, _ := s.loadOnce(ctx, bellKey)
	theirs, _ := withTimeLimits(storage).Load(ctx, bellKey)
	after, _ := s.loadOnce(ctx, bellKey) // it may have rung meanwhile
	return len(theirs) > 0 && (bytes.Equal(theirs, before) || bytes.Equal(theirs, after))
}

// stores is a node's stores, one for each loaded config, and what they share.
type stores struct {
	key       nodeKey
	bell      bell
	traffic   traffic
	queues    task.Queues[position]
	sightings record.Cache[record.ID, sighting]
	failures  record.Cache[position, failure] // by queue
	lockKeys  lockKeys

	mu     sync.Mutex
	loaded []*store // oldest first
}

func newStores(key nodeKey) *stores {
	all := &stores{key: key, sightings: record.NewCache[record.ID, sighting](1024), failures: record.NewCache[position, failure](1024)}
	all.traffic.holders.Width, all.bell.shardReads.Width = maxPerHolder, maxShardReads
	return all
}

// attach gives a config its store.
func (all *stores) attach(storage certmagic.Storage, keys *seal.Ring, log *zap.Logger) *store {
	s := &store{shared: all, given: storage, storage: withTimeLimits(storage), keys: keys, log: log}
	all.mu.Lock()
	defer all.mu.Unlock()
	all.loaded = append(all.loaded, s)
	return s
}

func (all *stores) oldest() *store {
	all.mu.Lock()
	defer all.mu.Unlock()
	if len(all.loaded) == 0 {
		return nil
	}
	return all.loaded[0]
}

// retire marks the end of the store's config.
func (s *store) retire() {
	s.shared.mu.Lock()
	defer s.shared.mu.Unlock()
	s.shared.loaded = slices.DeleteFunc(s.shared.loaded, func(other *store) bool { return other == s })
	s.retired.Store(true)
}

func (s *store) Retired() bool { return s.retired.Load() }

// stop runs before Caddy closes the config's storage. A call that this cut off
// would fail a request, or leave a lease behind for others to wait out.
func (s *store) stop(context.Context) error {
	tasks.Drain(oauth.TokenTimeout + leaseTime) // whatever the grace period is, since a token may be at stake
	s.retire()
	s.calls.Wait(time.Now().Add(storageTimeout))
	return nil
}

// current returns the store whose storage and keys to use now. Work that
// outlives its config moves to the next one, since a reload closes storage clients.
func (s *store) current() *store {
	if !s.Retired() {
		return s
	}
	next := s.shared.oldest()
	if next == nil { // a later config may have come back to this storage, on a new node
		for key, n := range nodes.Range {
			if key == s.shared.key {
				next = n.(*node).stores.oldest()
			}
		}
	}
	return cmp.Or(next, s)
}

// orphaned reports that no loaded config uses this storage any more.
func (s *store) orphaned() bool { return s.current().Retired() }

package mcpoauth

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// node is what this process keeps of one gateway on one storage. It outlives
// config reloads, and goes with the last config that uses it.
type node struct {
	stores        stores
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
		return &node{stores: stores{key: key}, sessions: session.NewMemory(), gatewayTokens: approval.NewMemory()}, nil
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
// no configuration is taken to be like no other.
func identifyStorage(storage certmagic.Storage, config json.RawMessage) string {
	shown, _ := json.Marshal(storage)
	if len(shown) <= len("{}") && config == nil {
		return fmt.Sprintf("%T %[1]p", storage)
	}
	return fmt.Sprintf("%T %s", storage, seal.Digest(string(config)+string(shown)))
}

// stores is a node's stores, one for each loaded config, and what they share.
type stores struct {
	key    nodeKey
	bell   bell
	queues task.Queues[position]

	mu     sync.Mutex
	loaded []*store // oldest first
}

// attach gives a config its store.
func (all *stores) attach(storage certmagic.Storage, keys *seal.Ring) *store {
	s := &store{shared: all, storage: withTimeLimits(storage), keys: keys}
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

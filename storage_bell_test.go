package mcpoauth

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/granttype"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

func TestSteadyTrafficReadsOnlyTheBell(t *testing.T) {
	onCacheBench(t, 50, func(b *cacheBench) {
		const seconds = 10
		calls := b.storage.during(func() {
			for range seconds * 100 {
				time.Sleep(10 * time.Millisecond)
				b.everyoneCalls()
			}
		})
		if polls := calls[bellKey]; len(calls) != 1 || polls < seconds || polls > 4*seconds {
			b.Errorf("want 1 to 4 reads of the bell a second and nothing else, got %v", calls)
		}
		assert.Equal(b, "keys read without traffic", len(b.storage.during(func() { time.Sleep(time.Minute) })), 0)
	})
}

func TestRingRechecksOnlyItsShard(t *testing.T) {
	onCacheBench(t, 600, func(b *cacheBench) {
		rung := b.people[0].ID.Holder
		assert.NoError(b, record.Invalidate(b.Context(), newStore(b.storage), rung))
		calls, neighbours := b.storage.during(b.everyoneCalls), 0
		for _, c := range b.people {
			want := 0
			if c.ID.Holder[0] == rung[0] {
				want, neighbours = 2, neighbours+1
			}
			assert.Equal(b, "reads of the record of "+c.Caller.Actor, calls[position{id: c.ID}.recordKey()], want)
			assert.Equal(b, "reads of the shard of "+c.Caller.Actor, calls[shardBellKey(c.ID.Holder[0])], 1)
		}
		assert.Equal(b, "the shard has several people", neighbours > 1, true)
		assert.Equal(b, "keys read by the next requests", len(b.storage.during(b.everyoneCalls)), 0)
	})
}

func TestCacheIsNoFallbackForStorage(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		b.storage.set(&b.storage.down, true)
		time.Sleep(record.Freshness)
		_, err := b.people[0].Credential(b.Context())
		assert.Equal(b, "the error is the storage's", errors.Is(err, record.ErrStorage), true)
		b.storage.set(&b.storage.down, false)
		b.everyoneCalls()
	})
}

func TestCacheNoticesAnEndThatNeverRang(t *testing.T) {
	onCacheBench(t, 1, func(b *cacheBench) {
		c := b.people[0]
		assert.NoError(b, b.store.put(b.Context(), position{id: c.ID}.genEndKey(), tombstone()))
		time.Sleep(record.StampLifetime)
		assert.Equal(b, "the token", authorization(b, c), "")
	})
}

// countingStorage is a storage in memory whose lock does nothing.
type countingStorage struct {
	certmagic.Storage
	mu     sync.Mutex
	values map[string][]byte
	calls  map[string]int // by key
	down   bool
	jammed bool // no lock is granted
}

func (s *countingStorage) call(key string, do func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls[key]++; s.down {
		return errors.New("down")
	}
	return do()
}

func (s *countingStorage) Load(_ context.Context, key string) (value []byte, err error) {
	err = s.call(key, func() error {
		if value = s.values[key]; value == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	return value, err
}

func (s *countingStorage) Store(_ context.Context, key string, value []byte) error {
	return s.call(key, func() error { s.values[key] = value; return nil })
}

func (s *countingStorage) Delete(_ context.Context, key string) error {
	return s.call(key, func() error { delete(s.values, key); return nil })
}

func (s *countingStorage) Lock(_ context.Context, name string) error {
	return s.call(name, func() error {
		if s.jammed {
			return errors.New("held")
		}
		return nil
	})
}

func (s *countingStorage) Unlock(_ context.Context, name string) error {
	return s.call(name, func() error { return nil })
}

func (*countingStorage) Exists(context.Context, string) bool { return false }

func (s *countingStorage) set(fault *bool, on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	*fault = on
}

// during returns the calls that f causes.
func (s *countingStorage) during(f func()) map[string]int {
	synctest.Wait()
	clear(s.calls)
	f()
	synctest.Wait()
	return s.calls
}

func newCountingStorage() *countingStorage {
	return &countingStorage{values: map[string][]byte{}, calls: map[string]int{}}
}

// newStore is a node of its own on the storage.
func newStore(storage certmagic.Storage) *store {
	return newStores(nodeKey{gateway: simBase}).attach(storage, simKeys, zap.NewNop())
}

// connectDirectly stores a session with the token, without a lease.
func connectDirectly(s *store, c session.Connection, token string) error {
	v := version{at: position{id: c.ID}}
	session.Part.Put(&v.Record, session.Session{Grant: &session.Grant{Grant: oauth.Grant{Reply: oauth.Document{"access_token": []byte(strconv.Quote(token))}}}})
	return s.write(context.Background(), &v)
}

// cacheBench is a gateway with people who are connected and cached.
type cacheBench struct {
	*testing.T
	storage  *countingStorage
	store    *store
	sessions *session.Manager
	people   []session.Connection
}

func onCacheBench(t *testing.T, people int, test func(*cacheBench)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := &cacheBench{T: t, storage: newCountingStorage()}
		b.store = newStore(b.storage)
		b.sessions = &session.Manager{Store: b.store, Memory: session.NewMemory()}
		server := &upstream.Server{GrantType: granttype.AuthorizationCode{}, OAuth: upstream.Settings{CredentialsDigest: "none", SettingsDigest: "none"}}
		for i := range people {
			c := b.sessions.Connection(record.Identity{Actor: strconv.Itoa(i)}, upstream.Target{Server: server})
			assert.NoError(t, connectDirectly(b.store, c, c.Caller.Actor))
			b.people = append(b.people, c)
		}
		assert.Must(b.store.Stamp(t.Context(), record.Nobody)) // a node's first stamp is a rough one
		b.everyoneCalls()
		test(b)
		time.Sleep(time.Minute) // for the last poll
	})
}

func (b *cacheBench) everyoneCalls() {
	for _, c := range b.people {
		assert.Equal(b, "the token", authorization(b, c), "Bearer "+c.Caller.Actor)
	}
}

// authorization returns the header that a request would carry.
func authorization(t testing.TB, c session.Connection) string {
	r := &http.Request{Header: http.Header{}}
	assert.Must(c.Credential(t.Context())).Authorize(r)
	return r.Header.Get("Authorization")
}

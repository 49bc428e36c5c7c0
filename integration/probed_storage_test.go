package integration

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func init() {
	caddy.RegisterModule(new(probedStorage))
	caddy.RegisterModule(storageProbe{})
}

// probedStorage is file storage that records its calls and can be made to fail.
type probedStorage struct {
	certmagic.FileStorage
}

var probe struct {
	sync.Mutex
	calls []string
	fault string
}

// The faults that breakStorage can set.
const (
	storageWorks  = ""
	storageDown   = "down"
	storageAbsent = "absent" // failed reads look like missing keys
	storageHung   = "hung"   // calls never return, whatever their context says
	storageUnsure = "unsure" // a record or count is written, but the write reports a failure

	storageUnsureOnce = "unsure-once"
)

func (*probedStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.probed", New: func() caddy.Module { return new(probedStorage) }}
}

func (s *probedStorage) CertMagicStorage() (certmagic.Storage, error) { return s, nil }

func (s *probedStorage) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if !d.Next() || !d.AllArgs(&s.Path) {
		return d.ArgErr()
	}
	return nil
}

func (s *probedStorage) call(op, key string, do func() error) error {
	if !strings.HasPrefix(key, "mcp_oauth") {
		return do()
	}
	probe.Lock()
	probe.calls = append(probe.calls, op+" "+filepath.ToSlash(key))
	fault, content := probe.fault, op == "store" && (strings.HasSuffix(key, ".record") || strings.HasSuffix(key, ".count"))
	if fault == storageUnsureOnce && content {
		probe.fault = storageWorks
	}
	probe.Unlock()
	switch {
	case fault == storageWorks:
		return do()
	case fault == storageHung:
		select {}
	case fault == storageUnsure, fault == storageUnsureOnce:
		if err := do(); !content {
			return err
		}
	case fault == storageAbsent && op == "load":
		return fs.ErrNotExist
	}
	return errors.New("the storage is down")
}

func (s *probedStorage) Load(ctx context.Context, key string) (value []byte, err error) {
	err = s.call("load", key, func() error { value, err = s.FileStorage.Load(ctx, key); return err })
	return value, err
}

func (s *probedStorage) List(ctx context.Context, key string, deep bool) (keys []string, err error) {
	err = s.call("list", key, func() error { keys, err = s.FileStorage.List(ctx, key, deep); return err })
	return keys, err
}

func (s *probedStorage) Store(ctx context.Context, key string, value []byte) error {
	return s.call("store", key, func() error { return s.FileStorage.Store(ctx, key, value) })
}

func (s *probedStorage) Delete(ctx context.Context, key string) error {
	return s.call("delete", key, func() error { return s.FileStorage.Delete(ctx, key) })
}

func (s *probedStorage) Lock(ctx context.Context, name string) error {
	return s.call("lock", name, func() error { return s.FileStorage.Lock(ctx, name) })
}

// storageProbe is the test's way to the probe in a Caddy process.
type storageProbe struct{}

func (storageProbe) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.storage_probe", New: func() caddy.Module { return storageProbe{} }}
}

func (storageProbe) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: "/probe", Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		probe.Lock()
		defer probe.Unlock()
		if r.Method == http.MethodPost {
			probe.fault = r.URL.RawQuery
			return nil
		}
		_, err := fmt.Fprint(w, strings.Join(probe.calls, "\n"))
		probe.calls = nil
		return err
	})}, {Pattern: "/listeners", Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		_, err := fmt.Fprint(w, testbed.Listeners(r.URL.RawQuery))
		return err
	})}}
}

func (g *gateway) breakStorage(fault string) { g.adminCall(http.MethodPost, "/probe?"+fault, "") }

// storageCalls returns the calls since it was last asked, as "load KEY" and the
// like, apart from the polling of the bell.
func (g *gateway) storageCalls() (calls []string) {
	for call := range strings.Lines(g.adminCall(http.MethodGet, "/probe", "").Body) {
		if call = strings.TrimSpace(call); call != "load "+bellKey {
			calls = append(calls, call)
		}
	}
	return calls
}

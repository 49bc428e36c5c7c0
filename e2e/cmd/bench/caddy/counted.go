package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"
)

func init() { caddy.RegisterModule(new(counted)) }

// counted passes every call on to another storage, over the network if one is set:
// "storage counted file_system /some/dir".
type counted struct {
	InnerRaw json.RawMessage `json:"inner" caddy:"namespace=caddy.storage inline_key=module"`

	inner certmagic.Storage
}

func (*counted) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.counted", New: func() caddy.Module { return new(counted) }}
}

func (c *counted) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.NextArg() {
		return d.ArgErr()
	}
	name := d.Val()
	inner, err := caddyfile.UnmarshalModule(d, "caddy.storage."+name)
	if err == nil {
		c.InnerRaw = caddyconfig.JSONModuleObject(inner, "module", name, nil)
	}
	return err
}

func (c *counted) Provision(ctx caddy.Context) error {
	inner, err := ctx.LoadModule(c, "InnerRaw")
	if err == nil {
		c.inner, err = inner.(caddy.StorageConverter).CertMagicStorage()
	}
	return err
}

func (c *counted) CertMagicStorage() (certmagic.Storage, error) { return c, nil }

// read makes a call that has no effect if it fails.
func read[T any](ctx context.Context, method, key string, call func(context.Context, string) (T, error)) (result T, err error) {
	defer begin(method, key)()
	if err := remote.Load().cross(ctx); err != nil {
		return result, err
	}
	return call(ctx, key)
}

// write makes a call that may take effect although it fails.
func write(ctx context.Context, method, key string, call func(context.Context, string) error) error {
	defer begin(method, key)()
	err := remote.Load().cross(ctx)
	if err == nil || errors.Is(err, errReplyLost) {
		err = cmp.Or(err, call(ctx, key))
	}
	return err
}

// Lock holds no connection while it waits for the lock.
func (c *counted) Lock(ctx context.Context, name string) error {
	defer begin("Lock", name)()
	if err := remote.Load().cross(ctx); err != nil {
		return err
	}
	return c.inner.Lock(ctx, name)
}

// Unlock frees the lock even when it fails, since the inner storage would renew it for ever.
func (c *counted) Unlock(ctx context.Context, name string) error {
	defer begin("Unlock", name)()
	return cmp.Or(remote.Load().cross(ctx), c.inner.Unlock(context.WithoutCancel(ctx), name))
}

func (c *counted) Exists(ctx context.Context, key string) bool {
	defer begin("Exists", key)()
	return remote.Load().cross(ctx) == nil && c.inner.Exists(ctx, key)
}

func (c *counted) Store(ctx context.Context, key string, value []byte) error {
	return write(ctx, "Store", key, func(ctx context.Context, key string) error { return c.inner.Store(ctx, key, value) })
}

func (c *counted) Delete(ctx context.Context, key string) error {
	return write(ctx, "Delete", key, c.inner.Delete)
}

func (c *counted) Load(ctx context.Context, key string) ([]byte, error) {
	return read(ctx, "Load", key, c.inner.Load)
}

func (c *counted) Stat(ctx context.Context, key string) (certmagic.KeyInfo, error) {
	return read(ctx, "Stat", key, c.inner.Stat)
}

func (c *counted) List(ctx context.Context, dir string, recursive bool) ([]string, error) {
	return read(ctx, "List", dir, func(ctx context.Context, dir string) ([]string, error) { return c.inner.List(ctx, dir, recursive) })
}

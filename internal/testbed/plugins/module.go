// Package plugins has test doubles of the published storage plugins. Each has the
// habits of its original that matter to the gateway, and keeps its keys in a
// folder that several processes can share. Importing the package registers
//
//	storage like NAME DIR
//
// A test switches faults and reads counters through Dir, from any process.
package plugins

import (
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"
)

func init() { caddy.RegisterModule(new(Module)) }

// Module is the storage module.
type Module struct {
	Name string `json:"name"` // one of Names
	Dir  Dir    `json:"dir"`
}

// CaddyModule returns the Caddy module information.
func (*Module) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.like", New: func() caddy.Module { return new(Module) }}
}

// UnmarshalCaddyfile reads `like NAME DIR`.
func (m *Module) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if !d.Next() || !d.AllArgs(&m.Name, (*string)(&m.Dir)) {
		return d.ArgErr()
	}
	return nil
}

// CertMagicStorage returns a new storage each time. It touches no file.
func (m *Module) CertMagicStorage() (certmagic.Storage, error) {
	habits, ok := habitsOf[m.Name]
	if !ok {
		return nil, fmt.Errorf("there is no double of %q, only of %q", m.Name, Names)
	}
	s := &storage{habits: habits, dir: m.Dir}
	if habits.hidesConfig {
		return s, nil
	}
	return &configured{s, *m}, nil
}

// configured is a storage that shows its config as JSON.
type configured struct {
	*storage
	Config Module
}

var (
	_ caddy.StorageConverter = (*Module)(nil)
	_ caddyfile.Unmarshaler  = (*Module)(nil)
)

package main

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/caddyauth"
	_ "github.com/caddyserver/caddy/v2/modules/filestorage"
	"golang.org/x/crypto/bcrypt"

	_ "github.com/caddymcpoauth/caddy-mcp-oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// globalOptions keep the demo apart from any Caddy that the machine already has.
const globalOptions = `{
	admin off
	persist_config off
	storage file_system %q
	grace_period 2s
	log {
		level ERROR
	}
}

`

// gateway is a Caddy in this process, with temporary storage.
type gateway struct {
	url, password, dir string
}

func startGateway(o options) (*gateway, error) {
	site, err := os.ReadFile(o.caddyfile)
	if err != nil {
		return nil, fmt.Errorf("%w; run the demo from the root of the repository, or set -config", err)
	}
	dir, err := os.MkdirTemp("", "mcp-oauth-demo-")
	if err != nil {
		return nil, err
	}
	g := &gateway{url: fmt.Sprintf("http://127.0.0.1:%d", cmp.Or(o.port, testbed.FreePort())), password: rand.Text(), dir: dir}
	if err := g.load(site, o.server); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return g, nil
}

func (g *gateway) load(site []byte, server string) error {
	hash, err := bcrypt.GenerateFromPassword([]byte(g.password), bcrypt.DefaultCost)
	if err != nil {
		return err
	}
	key := make([]byte, 32)
	rand.Read(key)
	keyFile, hashFile := filepath.Join(g.dir, "mcp-oauth.keys"), filepath.Join(g.dir, "alice.hash")
	if err := errors.Join(os.WriteFile(keyFile, base64.StdEncoding.AppendEncode(nil, key), 0o600), os.WriteFile(hashFile, hash, 0o600)); err != nil {
		return err
	}
	for name, value := range map[string]string{
		"PUBLIC_URL":               g.url,
		"MCP_OAUTH_KEY_FILE":       keyFile,
		"ALICE_PASSWORD_HASH_FILE": hashFile,
		"MCP_SERVER_URL":           server,
		"XDG_DATA_HOME":            g.dir, // Caddy writes its instance ID here, whatever the storage.
	} {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(append(fmt.Appendf(nil, globalOptions, g.dir), site...), nil)
	if err != nil {
		return err
	}
	return caddy.Load(config, true)
}

func (g *gateway) stop() {
	if err := errors.Join(caddy.Stop(), os.RemoveAll(g.dir)); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
	}
}

package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

const oauth2ProxyPackage = "github.com/oauth2-proxy/oauth2-proxy/v7@v7.15.6"

var (
	caddyBinary = sync.OnceValues(func() (string, error) {
		if path := os.Getenv("MCP_OAUTH_CADDY"); path != "" {
			return filepath.Abs(path)
		}
		return goTool("caddy")
	})

	everythingServer = sync.OnceValues(func() (string, error) { return goTool("everything-server") })

	// oauth2-proxy is no tool of this module, because its requirements would change Caddy's.
	oauth2Proxy = sync.OnceValues(func() (string, error) {
		dir, err := moduleDir()
		if err != nil {
			return "", err
		}
		cmd := exec.Command("go", "install", oauth2ProxyPackage)
		cmd.Env = append(os.Environ(), "GOBIN="+filepath.Join(dir, ".bin"))
		_, err = output(cmd)
		return filepath.Join(dir, ".bin", "oauth2-proxy"), err
	})

	moduleDir = sync.OnceValues(func() (string, error) {
		return output(exec.Command("go", "list", "-m", "-f", "{{.Dir}}"))
	})
)

// CaddyBinary returns the program that MCP_OAUTH_CADDY names, or else builds cmd/caddy.
func CaddyBinary(t T) string { t.Helper(); return must(t, caddyBinary) }

// EverythingServerBinary builds the Go SDK's conformance server.
func EverythingServerBinary(t T) string { t.Helper(); return must(t, everythingServer) }

// OAuth2ProxyBinary builds oauth2-proxy.
func OAuth2ProxyBinary(t T) string { t.Helper(); return must(t, oauth2Proxy) }

// Path returns the absolute form of a path that is relative to the e2e module.
func Path(t T, path string) string { t.Helper(); return filepath.Join(must(t, moduleDir), path) }

// StartRedis runs a Redis server whose data survives Stop and Kill.
// Caddy reaches it with "storage redis " + Addr.
func StartRedis(t T) *Process {
	t.Helper()
	addr := Addr()
	p := newProcess(t, addr, nil, "redis-server", "--bind", "127.0.0.1", "--port", Port(addr),
		"--save", "", "--appendonly", "yes", "--appendfsync", "no")
	p.ready = func() error { // Redis listens before it has read its data
		_, err := output(exec.Command("redis-cli", "-e", "-p", Port(addr), "dbsize"))
		return err
	}
	Check(t, p.Start())
	return p
}

// goTool builds a tool of this module and returns its place in Go's build cache.
func goTool(name string) (string, error) { return output(exec.Command("go", "tool", "-n", name)) }

func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func must(t T, get func() (string, error)) string {
	t.Helper()
	value, err := get()
	Check(t, err)
	return value
}

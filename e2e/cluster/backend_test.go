package cluster

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// backend is a storage that nodes can share.
type backend struct {
	option   string // for a Caddyfile
	down, up func() error
	another  func(*testing.T) *backend // one that has nothing in common with it

	// These may be nil.
	keys        func() ([]string, error) // and locks, read without Caddy
	stallWrites func() error             // for two seconds
}

var backends = map[string]func(*testing.T) *backend{"file": fileBackend, "redis": redisBackend}

func TestMain(m *testing.M) {
	parallel := "24" // the tests mostly wait for leases to run out
	if os.Getenv("MCP_OAUTH_STORAGE") != "" {
		backends, parallel = map[string]func(*testing.T) *backend{"own": ownBackend}, "1"
	}
	if err := flag.Set("test.parallel", parallel); err != nil {
		panic(err)
	}
	m.Run()
}

// fileBackend reaches its folder through a link, so that it can be taken away in one step.
func fileBackend(t *testing.T) *backend {
	dir := t.TempDir()
	root := filepath.Join(dir, "root")
	pointAt := func(target string) error {
		return errors.Join(os.Symlink(target, root+".next"), os.Rename(root+".next", root))
	}
	rig.Check(t, errors.Join(os.Mkdir(filepath.Join(dir, "folder"), 0o700), os.WriteFile(filepath.Join(dir, "no-folder"), nil, 0o600), pointAt("folder")))
	return &backend{
		option:  fmt.Sprintf("storage file_system %q", root+"/caddy"),
		down:    func() error { return pointAt("no-folder") },
		up:      func() error { return pointAt("folder") },
		another: fileBackend,
		keys:    func() ([]string, error) { return filesIn(filepath.Join(dir, "folder")) },
	}
}

func filesIn(dir string) (names []string, err error) {
	err = filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, strings.TrimPrefix(name, dir))
		}
		if errors.Is(err, fs.ErrNotExist) { // it was deleted meanwhile
			return nil
		}
		return err
	})
	return names, err
}

func redisBackend(t *testing.T) *backend {
	redis := rig.StartRedis(t)
	cli := func(args ...string) *exec.Cmd {
		return exec.Command("redis-cli", append([]string{"-e", "-p", rig.Port(redis.Addr)}, args...)...)
	}
	return &backend{
		option:      "storage redis " + redis.Addr,
		down:        redis.Stop,
		up:          redis.Start,
		another:     redisBackend,
		keys:        func() ([]string, error) { return wordsFrom(cli("keys", "*")) },
		stallWrites: func() error { return cli("client", "pause", "2000", "write").Run() },
	}
}

func ownBackend(*testing.T) *backend {
	own := &backend{
		option:  os.Getenv("MCP_OAUTH_STORAGE"),
		down:    func() error { return runVariable("MCP_OAUTH_STORAGE_STOP") },
		up:      func() error { return runVariable("MCP_OAUTH_STORAGE_START") },
		another: fileBackend,
	}
	if command := os.Getenv("MCP_OAUTH_STORAGE_KEYS"); command != "" {
		own.keys = func() ([]string, error) { return wordsFrom(exec.Command("sh", "-c", command)) }
	}
	return own
}

// stored names the gateway's keys and locks. It finds none in a backend that cannot show them.
func (b *backend) stored() ([]string, error) {
	if b.keys == nil {
		return nil, nil
	}
	names, err := b.keys()
	return slices.DeleteFunc(names, func(name string) bool { return !strings.Contains(name, "mcp_oauth") }), err
}

func wordsFrom(cmd *exec.Cmd) ([]string, error) {
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w", cmd, err)
	}
	return strings.Fields(string(output)), err
}

func runVariable(name string) error {
	command := os.Getenv(name)
	if command == "" {
		return fmt.Errorf("set %s to a shell command, or pass -skip Outage", name)
	}
	if output, err := exec.Command("sh", "-c", command).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", name, err, output)
	}
	return nil
}

package rig

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// Key is an encryption_key for tests, and OtherKey is one to rotate to.
const (
	Key      = "Zm9yIHRlc3RzIG9ubHksIG5ldmVyIGEgc2VjcmV0ISE="
	OtherKey = "YW5vdGhlciBrZXkgdGhhdCBpcyBvbmx5IGEgdGVzdCE="
)

// globalOptions keep Caddy on loopback and out of the machine's trust store.
const globalOptions = `{
	default_bind 127.0.0.1
	auto_https disable_redirects
	skip_install_trust
`

// Caddy is a Caddy process. Its Addr is the admin API's, and its default storage is Dir/caddy.
type Caddy struct{ *Process }

// StartCaddy runs a Caddyfile with additional NAME=value variables, and waits until it is loaded.
// Sites take their addresses from Addr. The text may begin with global options, other than admin.
func StartCaddy(t T, caddyfile string, env ...string) *Caddy {
	t.Helper()
	return StartCaddyFrom(t, CaddyBinary(t), caddyfile, env...)
}

// StartCaddyFrom is StartCaddy with another binary than CaddyBinary.
func StartCaddyFrom(t T, binary, caddyfile string, env ...string) *Caddy {
	t.Helper()
	admin := Addr()
	c := &Caddy{newProcess(t, admin, append([]string{"CADDY_ADMIN=" + admin}, env...), binary, "run")}
	c.ready = c.loaded
	Check(t, c.write(caddyfile))
	Check(t, c.Start())
	return c
}

// RestartFrom stops Caddy gracefully and starts another binary with the same config and storage.
// Later starts and subcommands use that binary too.
func (c *Caddy) RestartFrom(binary string) error {
	c.args[0] = binary
	return c.Restart()
}

// Reload loads a Caddyfile, even an unchanged one. Later starts use it too.
//
// Caddy closes the old config's listeners in the background, and with them connections that are
// idle or have just arrived. Reload waits for that, so the next request meets neither kind.
func (c *Caddy) Reload(caddyfile string) error {
	if err := c.write(caddyfile); err != nil {
		return err
	}
	_, err := c.Run("reload", "--force")
	// Even a refused config replaces the admin listener.
	err = errors.Join(err, poll(10*time.Millisecond, func() error { return listensOnce(c.PID()) }))
	testbed.CloseIdleConnections()
	return err
}

// Run runs a caddy subcommand against this process and returns its standard output.
func (c *Caddy) Run(args ...string) (string, error) { return output(c.command(args...)) }

func (c *Caddy) write(caddyfile string) error {
	rest, hasOptions := strings.CutPrefix(strings.TrimSpace(caddyfile), "{\n")
	if !hasOptions {
		rest = "}\n" + rest
	}
	return os.WriteFile(filepath.Join(c.Dir, "Caddyfile"), []byte(globalOptions+rest+"\n"), 0o600)
}

// loaded relies on the admin API holding back reads while a config loads.
func (c *Caddy) loaded() error {
	_, err := c.Admin("/config/apps")
	return err
}

// Admin reads a path of the admin API.
func (c *Caddy) Admin(path string) (string, error) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get("http://" + c.Addr + path)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return "", fmt.Errorf("admin API answered %s with %s: %s", path, resp.Status, body)
	}
	return string(body), err
}

// Metric reads one of the gateway's metrics. The name goes without "caddy_mcp_oauth_",
// and ends in its labels, if it has any, as /metrics prints them.
func (c *Caddy) Metric(name string) (int, error) {
	metrics, err := c.Admin("/metrics")
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(metrics) {
		if value, ok := strings.CutPrefix(line, "caddy_mcp_oauth_"+name+" "); ok {
			return strconv.Atoi(strings.TrimSpace(value))
		}
	}
	return 0, fmt.Errorf("the Caddy on %s has no metric %s", c.Addr, name)
}

package integration

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddymcpoauth/caddy-mcp-oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// TestMain makes the test binary double as Caddy, so that each test can have a
// real process of its own, with its own log, and run beside the others.
func TestMain(m *testing.M) {
	if os.Getenv("MCP_OAUTH_BE_CADDY") != "" {
		go func(parent int) { // a test that panics runs no clean-up for the others
			for os.Getppid() == parent {
				time.Sleep(time.Second)
			}
			os.Exit(1)
		}(os.Getppid())
		caddycmd.Main()
		return
	}
	_ = flag.Set("test.parallel", "12") // the tests mostly wait
	os.Exit(m.Run())
}

// world is a provider, an MCP server behind it, and a gateway that calls it "demo".
type world struct {
	*gateway
	provider *testbed.Provider
	upstream *testbed.Upstream
}

// newWorld puts settings in the mcp_oauth block and serverSettings in the server's.
func newWorld(t *testing.T, settings, serverSettings string) *world {
	t.Helper()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.start(w.settings(settings, serverSettings))
	return w
}

// newStoppedWorld leaves it to the test to start the gateway.
func newStoppedWorld(t *testing.T, po testbed.ProviderOptions, uo testbed.UpstreamOptions) *world {
	t.Helper()
	provider := testbed.NewProvider(po)
	t.Cleanup(provider.Close)
	upstream := testbed.NewUpstream(provider, uo)
	t.Cleanup(upstream.Close)
	return &world{newGateway(t), provider, upstream}
}

// settings fills in $ISSUER and $UPSTREAM, and adds the server.
func (w *world) settings(settings, serverSettings string) string {
	return strings.NewReplacer("$ISSUER", w.provider.Issuer, "$UPSTREAM", w.upstream.Endpoint).
		Replace(settings + "\nserver demo $UPSTREAM {\n" + serverSettings + "\n}")
}

// gateway is one Caddy process. Set its fields before start or reload.
type gateway struct {
	t *testing.T

	origin    string // where this node listens
	publicURL string // at first the origin
	admin     string // host:port
	storage   string // the folder of its file storage
	keys      string
	actor     string // at first the X-User header; "" for the default
	global    string // further global options
	site      string // further directives in the site
	env       []string

	home    string
	process *exec.Cmd
	exited  chan struct{}
}

func newGateway(t *testing.T) *gateway {
	home := t.TempDir()
	g := &gateway{
		t: t, home: home, storage: filepath.Join(home, "storage"), keys: seal.NewKey(), actor: "{header.X-User}",
		origin: fmt.Sprintf("http://127.0.0.1:%d", testbed.FreePort()), admin: fmt.Sprintf("127.0.0.1:%d", testbed.FreePort()),
	}
	g.publicURL = g.origin
	t.Cleanup(func() {
		g.kill()
		log := g.log()
		if strings.Contains(log, "DATA RACE") || strings.Contains(log, "panic") {
			t.Error("Caddy raced or panicked")
		}
		if t.Failed() {
			t.Logf("the end of Caddy's log:\n%s", log[max(0, len(log)-6000):])
		}
	})
	return g
}

// peer returns another node of the same cluster, not yet started.
func (g *gateway) peer() *gateway {
	p := newGateway(g.t)
	p.publicURL, p.storage, p.keys, p.actor, p.global, p.site, p.env = g.publicURL, g.storage, g.keys, g.actor, g.global, g.site, g.env
	return p
}

// caddyfile wraps the contents of an mcp_oauth block. Debug and access logs are on.
func (g *gateway) caddyfile(settings string) string {
	if g.actor != "" {
		settings = "actor " + g.actor + "\n" + settings
	}
	_, port, _ := strings.Cut(strings.TrimPrefix(g.origin, "http://"), ":")
	return fmt.Sprintf(`{
		debug
		admin %s
		persist_config off
		storage probed %s
		%s
	}
	http://:%s {
		bind 127.0.0.1
		log
		%s
		mcp_oauth {
			public_url %s
			encryption_key %s
			%s
		}
	}`, g.admin, g.storage, g.global, port, g.site, g.publicURL, g.keys, settings)
}

func (g *gateway) start(settings string) { g.t.Helper(); g.startWith(g.caddyfile(settings)) }

// startWith runs a whole Caddyfile, whose admin endpoint must be g.admin.
func (g *gateway) startWith(caddyfile string) {
	g.t.Helper()
	log := assert.Must(os.OpenFile(filepath.Join(g.home, "log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600))
	defer log.Close()
	const ready = "serving initial configuration"
	before := strings.Count(g.log(), ready)
	cmd, exited := g.command(context.Background(), "run", "--adapter", "caddyfile", "--config", g.write("Caddyfile", caddyfile)), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	assert.NoError(g.t, cmd.Start())
	g.process, g.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	assert.Eventually(g.t, "Caddy is up", func() bool {
		select {
		case <-exited:
			g.t.Fatal("Caddy exited")
		default:
		}
		return strings.Count(g.log(), ready) > before
	})
}

func (g *gateway) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(os.Environ(), "MCP_OAUTH_BE_CADDY=1", "GORACE=atexit_sleep_ms=0", "HOME="+g.home, "XDG_DATA_HOME="+g.home, "XDG_CONFIG_HOME="+g.home, "CADDY_ADMIN="+g.admin)
	cmd.Env = append(cmd.Env, g.env...)
	return cmd
}

// run runs `caddy args...` to its end, against this gateway's admin endpoint.
func (g *gateway) run(args ...string) (stdout, stderr string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	var out, errs bytes.Buffer
	cmd := g.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	err = cmd.Run()
	return out.String(), errs.String(), err
}

// write puts a file in the gateway's home and returns its path.
func (g *gateway) write(name, content string) string {
	path := filepath.Join(g.home, name)
	assert.NoError(g.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// adminCall sends one request to the admin API.
func (g *gateway) adminCall(method, path, body string, headers ...string) *testbed.Page {
	return assert.Must(testbed.NewBrowser("http://"+g.admin, "").Do(method, path, body, append(headers, "Connection", "close")...))
}

// load reloads the config, even if it is the same, and returns the admin API's answer.
func (g *gateway) load(config string) *testbed.Page {
	contentType := "text/caddyfile"
	if strings.HasPrefix(config, `{"`) {
		contentType = "application/json"
	}
	page := g.adminCall(http.MethodPost, "/load", config, "Content-Type", contentType, "Cache-Control", "must-revalidate")
	// Caddy closes the old listeners a moment later, and with them any connection that they have just taken.
	admin := testbed.NewBrowser("http://"+g.admin, "")
	for _, address := range []string{g.admin, strings.TrimPrefix(g.origin, "http://")} {
		assert.Eventually(g.t, "the old listener has closed", func() bool {
			count, err := admin.Do(http.MethodGet, "/listeners?"+address, "", "Connection", "close")
			return err == nil && count.Body <= "1"
		})
	}
	testbed.CloseIdleConnections()
	return page
}

func (g *gateway) reload(settings string) {
	g.t.Helper()
	if page := g.load(g.caddyfile(settings)); page.Status != http.StatusOK || strings.Contains(page.Body, `"error"`) {
		g.t.Fatalf("reload: %v", page)
	}
}

// stop is graceful; kill is not. After either, start works again.
func (g *gateway) stop() { g.signal(syscall.SIGTERM) }
func (g *gateway) kill() { g.signal(syscall.SIGKILL) }

func (g *gateway) signal(s syscall.Signal) {
	if g.process != nil {
		_ = g.process.Process.Signal(s)
		<-g.exited
		g.process = nil
		testbed.CloseIdleConnections()
	}
}

func (g *gateway) log() string {
	text, _ := os.ReadFile(filepath.Join(g.home, "log")) // absent before the start
	return string(text)
}

// stored returns the files under the gateway's part of storage, by key.
func (g *gateway) stored() map[string][]byte {
	files, root := map[string][]byte{}, os.DirFS(g.storage)
	_ = fs.WalkDir(root, "mcp_oauth", func(path string, _ fs.DirEntry, _ error) error { // files may come and go
		if content, err := fs.ReadFile(root, path); err == nil {
			files[path] = content
		}
		return nil
	})
	return files
}

// person returns a browser that is name, both to the gateway and to the provider.
func (g *gateway) person(name string) *testbed.Browser {
	b := testbed.NewBrowser(strings.TrimRight(g.publicURL, "/"), name)
	b.Header.Set("X-User", name)
	if !strings.HasPrefix(g.publicURL, g.origin) {
		return b.Via(g.origin)
	}
	return b
}

// connected returns a person who has connected "demo".
func (g *gateway) connected(name string) *testbed.Browser {
	g.t.Helper()
	b := g.person(name)
	connect(g.t, b, "demo")
	return b
}

func connect(t *testing.T, b *testbed.Browser, name string) {
	t.Helper()
	if page := assert.Must(b.Get("/oauth/mcp/connect/" + name)); page.Status != http.StatusOK || !strings.HasSuffix(page.URL, "/oauth/mcp/") {
		t.Fatalf("connecting %s: %s", name, textOf(page))
	}
}

// whoami returns the provider's user behind a call, or else the whole reply.
func whoami(b *testbed.Browser, name string, headers ...string) string {
	reply := assert.Must(b.CallTool("/mcp/"+name, "whoami", nil, headers...))
	return cmp.Or(reply.Text(), reply.String())
}

// statusOf returns a connection's status from the status JSON, or "" if it is not listed.
func statusOf(b *testbed.Browser, name string) string {
	var reply struct {
		Connections []struct{ Server, Account, Status string }
	}
	page := assert.Must(b.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json"))
	if page.Status != http.StatusOK || page.JSON(&reply) != nil {
		return page.String()
	}
	for _, c := range reply.Connections {
		if strings.TrimSuffix(c.Server+"@"+c.Account, "@") == name {
			return c.Status
		}
	}
	return ""
}

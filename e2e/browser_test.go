package e2e

import (
	"os/exec"
	"slices"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// browser is a Chromium with one profile for each person.
type browser struct {
	addr  string
	mu    sync.Mutex
	forms []string
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	chromium, err := exec.LookPath("chromium")
	rig.Check(t, err)
	b := &browser{addr: rig.Addr()}
	script := startScript(t, b.addr, []string{"CHROMIUM=" + chromium}, "js/browser.js")
	t.Cleanup(func() { rig.Check(t, script.Stop()) }) // a kill would leave Chromium's files behind
	return b
}

// visit opens url as the named person, who agrees to everything until the page at until shows.
// It returns that page's URL, with its query.
func (b *browser) visit(name, url, until string) (string, error) {
	end, err := ask[struct {
		URL   string
		Forms []string
	}]("http://"+b.addr, map[string]string{"name": name, "password": password, "url": url, "until": until})
	b.mu.Lock()
	defer b.mu.Unlock()
	b.forms = append(b.forms, end.Forms...)
	return end.URL, err
}

// connect follows a connect link to the gateway's connections page.
func (b *browser) connect(t *testing.T, name, gateway, link string) {
	t.Helper()
	_, err := b.visit(name, link, gateway+"/oauth/mcp/")
	rig.Check(t, err)
}

// expectForms checks which forms were sent since its last call: "sign in at ORIGIN" or "approve at ORIGIN".
func (b *browser) expectForms(t *testing.T, want ...string) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.Equal(b.forms, want) {
		t.Fatalf("the browser sent the forms %q, want %q", b.forms, want)
	}
	b.forms = nil
}

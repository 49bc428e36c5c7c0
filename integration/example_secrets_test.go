package integration

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// Caddy's own systemd unit writes the environment to the journal.
func TestDocsAndExamplesReadSecretsFromFiles(t *testing.T) {
	t.Parallel()
	secretSetting := regexp.MustCompile(`(?m)^\s*(?:encryption_key|client_secret|private_key|basic_auth \{\n\s*\w+) (.*)`)
	secretVariable := regexp.MustCompile(`(\{env\.|\{\$|export )\w*(KEY|SECRET|PASSWORD|HASH|TOKEN)\b`)
	for _, pattern := range []string{"README.md", "docs/*.md", "example.Caddyfile", "examples/*", "testdata/*.Caddyfile"} {
		files := assert.Must(filepath.Glob("../" + pattern))
		assert.Equal(t, "there is a "+pattern, len(files) > 0, true)
		for _, file := range files {
			text := string(assert.Must(os.ReadFile(file)))
			found := secretVariable.FindAllString(text, -1)
			for _, match := range secretSetting.FindAllStringSubmatch(text, -1) {
				if !strings.HasPrefix(match[1], "{file.") {
					found = append(found, match[0])
				}
			}
			if found != nil {
				t.Errorf("%s has a secret that is not in a file: %q", file, found)
			}
		}
	}
}

// secretFiles returns the variables with which the examples find the key and alice's password, "secret".
func (g *gateway) secretFiles() []string {
	hash := assert.Must(bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost))
	return []string{"MCP_OAUTH_KEY_FILE=" + g.write("keys", g.keys+"\n"), "ALICE_PASSWORD_HASH_FILE=" + g.write("hash", string(hash)+"\n")}
}

func TestTheReadmesCaddyfile(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.env = w.secretFiles()
	_, site, _ := strings.Cut(string(assert.Must(os.ReadFile("../README.md"))), "```caddyfile\n")
	site, _, _ = strings.Cut(site, "```")
	w.startWith("{\ndefault_bind 127.0.0.1\n}\n" + strings.NewReplacer(
		"https://mcp.example.com", w.origin, "mcp.example.com", w.origin, "https://mcp.linear.app/mcp", w.upstream.Endpoint).Replace(site))
	alice := w.person("alice")
	answers(t, assert.Must(alice.Get("/oauth/mcp/")), http.StatusUnauthorized)
	alice.SetBasicAuth("alice", "secret")
	connect(t, alice, "linear")
	assert.Equal(t, "caller", whoami(alice, "linear"), "alice")
}

package upgrade

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// This config names hosts that are not ours, so it is only adapted and validated, never run.
func TestEveryReleasedSettingLoads(t *testing.T) {
	t.Parallel()
	caddy := rig.StartCaddyFrom(t, releasedBinary(t), "", "NEW_KEY="+rig.OtherKey, "OLD_KEY="+rig.Key, "SECRET="+clientSecret)
	run := func(command, config string) string {
		t.Helper()
		output, err := caddy.Run(command, "--config", config)
		rig.Check(t, err)
		return output
	}
	write := func(name, text string) string {
		t.Helper()
		path := filepath.Join(caddy.Dir, name)
		rig.Check(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}

	original, err := os.ReadFile(filepath.Join(releasedDir, "testdata", "every-setting.Caddyfile"))
	rig.Check(t, err)
	caddyfile := write("every-setting.Caddyfile", strings.NewReplacer(
		"/var/lib/gateway", t.TempDir(),
		"/etc/key.pem", rig.NewCertificate(t).KeyFile,
		"/etc/client.json", write("client.json", `{"client_id":"https://app.example.com/client.json","client_name":"App","redirect_uris":["https://app.example.com/callback"]}`),
	).Replace(string(original)))
	releasedJSON := run("adapt", caddyfile)

	rig.Check(t, caddy.RestartFrom(rig.CaddyBinary(t)))
	run("validate", caddyfile)
	run("validate", write("released.json", releasedJSON))

	// A later version may add to the JSON, but no setting may get lost or change its meaning.
	want, got := gatewayValues(t, releasedJSON), gatewayValues(t, run("adapt", caddyfile))
	for path, value := range want {
		if got[path] != value {
			t.Errorf("%s: got %v, want %v", path, got[path], value)
		}
	}
}

// gatewayValues returns every value in a JSON config's mcp_oauth handler, by its path there.
func gatewayValues(t *testing.T, config string) map[string]any {
	t.Helper()
	values := map[string]any{}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			if value["handler"] == "mcp_oauth" {
				path = "mcp_oauth"
			}
			for key, item := range value {
				walk(path+"."+key, item)
			}
		case []any:
			for i, item := range value {
				walk(fmt.Sprintf("%s[%d]", path, i), item)
			}
		default:
			if strings.HasPrefix(path, "mcp_oauth") {
				values[path] = value
			}
		}
	}
	var root any
	rig.Check(t, json.Unmarshal([]byte(config), &root))
	if walk("", root); len(values) == 0 {
		t.Fatalf("no mcp_oauth handler in %s", config)
	}
	return values
}

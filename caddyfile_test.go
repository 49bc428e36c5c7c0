package mcpoauth

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestEverySettingHasAJSONForm(t *testing.T) {
	t.Parallel()
	text := assert.Must(os.ReadFile("testdata/every-setting.Caddyfile"))
	config, _, err := caddyfile.Adapter{ServerType: httpcaddyfile.ServerType{}}.Adapt(text, nil)
	assert.NoError(t, err)
	got := assert.Must(json.MarshalIndent(assert.Must(handlersIn(config))[0], "", "\t"))
	assert.Equal(t, "the handler's JSON", string(got)+"\n", string(assert.Must(os.ReadFile("testdata/every-setting.json"))))
}

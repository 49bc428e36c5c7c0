package upgrade

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// node is one Caddy process.
type node struct {
	*rig.Caddy
	site string // host and port
}

// settings are the parts of the config in which tests differ. Each may be empty.
type settings struct {
	storage string // a global option
	keys    string
	tenant  string // the one that people belong to
	extra   string // further lines for mcp_oauth
}

func (w *world) startNode(binary string) *node {
	w.Helper()
	site := rig.Addr()
	return &node{rig.StartCaddyFrom(w, binary, w.caddyfile(site)), site}
}

// reload has every node take up the settings.
func (w *world) reload() {
	w.Helper()
	for _, n := range []*node{w.serving, w.other} {
		if n != nil {
			w.check(n.Reload(w.caddyfile(n.site)))
		}
	}
}

// caddyfile is for both versions, so it may use only what the released one knows.
func (w *world) caddyfile(site string) string {
	extra := w.extra
	if w.tenant != "" {
		extra += "\ntenant {header.X-Tenant}"
	}
	return fmt.Sprintf(`{
		%[1]s
	}
	http://:%[2]s {
		mcp_oauth {
			public_url %[3]s
			encryption_key %[4]s
			actor {header.X-User}
			authenticate {
				request_header X-User {header.X-User}
				request_header X-Tenant {header.X-Tenant}
				request_header X-Group {header.X-Group}
				request_header X-Unread `+strings.Repeat("x", 1400)+`
			}
			authorization_server
			%[5]s

			server demo %[6]s
			server staff %[6]s {
				allow header X-Group staff
			}
			server team %[6]s {
				shared alice
			}
			server stateful %[7]s {
				shared alice
			}
			server configured %[6]s {
				issuer %[8]s
				client_id %[9]s
				client_secret %[11]s
			}
			server machine %[6]s {
				grant client_credentials
				issuer %[8]s
				client_id %[10]s
				client_secret %[11]s
			}
		}
	}`, w.storage, rig.Port(site), w.publicURL, cmp.Or(w.keys, rig.Key), extra,
		w.upstream.Endpoint, w.stateful.Endpoint, w.provider.Issuer, configuredClient, machineClient, clientSecret)
}

// manage runs a "caddy mcp-oauth" command on the serving node, and decodes its result.
func manage[Result any](w *world, args ...string) (result Result) {
	w.Helper()
	text, err := w.serving.Run(append(append([]string{"mcp-oauth"}, args...), "--json")...)
	w.check(err)
	w.check(json.Unmarshal([]byte(text), &result))
	return result
}

func (w *world) metric(n *node, name string) int {
	w.Helper()
	value, err := n.Metric(name)
	w.check(err)
	return value
}

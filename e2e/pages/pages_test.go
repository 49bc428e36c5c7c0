// Package pages tests the gateway's pages in Chromium. With SCREENSHOTS set to
// a folder, it saves a picture of each there.
package pages

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func TestPages(t *testing.T) {
	provider := testbed.NewProvider(testbed.ProviderOptions{})
	defer provider.Close()
	upstream := testbed.NewUpstream(provider, testbed.UpstreamOptions{})
	defer upstream.Close()
	provider.AddClient(testbed.Client{ID: "machine", Secret: "secret"})

	// A provider whose own words are hostile, and that revokes nothing.
	const hostile = `</code><img/src=x/onerror=alert(1)><script>alert(1)</script>`
	rude := testbed.NewProvider(testbed.ProviderOptions{})
	defer rude.Close()
	rude.Intercept(testbed.TokenPath, testbed.EditJSON(func(doc map[string]any) { doc["scope"] = hostile }))
	rude.Intercept(testbed.RevokePath, testbed.Respond(http.StatusInternalServerError, "no"))
	rudeUpstream := testbed.NewUpstream(rude, testbed.UpstreamOptions{})
	defer rudeUpstream.Close()

	gateway := "http://" + rig.Addr()
	rig.StartCaddy(t, fmt.Sprintf(`%[1]s {
		mcp_oauth {
			public_url %[1]s
			encryption_key %[2]s
			actor {header.X-User}
			authenticate {
				request_header X-User {header.X-User}
			}
			authorization_server
			server linear %[3]s
			server wiki %[3]s {
				shared alice
			}
			server rude %[4]s {
				allow {
					not header X-User alice
				}
			}
			server search %[3]s {
				grant client_credentials
				issuer %[5]s
				client_id machine
				client_secret secret
				allow {
					not header X-User alice
				}
			}
		}
		respond /client "The client has its answer."
	}`, gateway, rig.Key, upstream.Endpoint, rudeUpstream.Endpoint, provider.Issuer))

	rig.RunInChromium(t.Context(), t, "pages/pages.js", "GATEWAY="+gateway, "HOSTILE="+hostile)
}

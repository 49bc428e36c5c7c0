package e2e

import (
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// People use examples/sso.Caddyfile in Chromium, on two nodes, as js/sso.js describes.
func TestTheSSOExampleInABrowser(t *testing.T) {
	for name, flags := range map[string][]string{
		"interrupted": nil,
		"renewed":     {"--cookie-refresh=1s", "--scope=openid email offline_access", "--prompt=consent"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			provider := testbed.NewProvider(testbed.ProviderOptions{})
			defer provider.Close()
			provider.Intercept(testbed.AuthorizePath, askForUser)
			linear := testbed.NewUpstream(provider, testbed.UpstreamOptions{})
			defer linear.Close()

			nodes := []string{rig.Addr(), rig.Addr()}
			gateway := serve(t, httptest.NewTLSServer(withHabits(roundRobin(nodes))))
			sso := startSSO(t, gateway, flags...)
			storage := fmt.Sprintf("{\nstorage file_system %q\n}\n", t.TempDir())
			for _, addr := range nodes {
				sso.startNode(t, addr, storage, linear.Endpoint)
			}

			rig.RunInChromium(t.Context(), t, "js/sso.js", "GATEWAY="+gateway, "COMPANY="+sso.company.issuer, "SUITE="+name)
			if live := provider.LiveTokens("reconnecting"); live != 0 {
				t.Errorf("%d tokens outlive a disconnect", live)
			}
		})
	}
}

// askForUser gives the provider a page, on which a person signs in or meets an error.
func askForUser(w http.ResponseWriter, r *http.Request, next http.Handler) {
	switch query := r.URL.Query(); {
	case r.Method == http.MethodGet:
		w.Header().Set("Content-Type", "text/html")
		_, _ = fmt.Fprintf(w, `<form method=post action="%s"><input name=user><button>Allow</button><button name=fail value=1>Fail</button></form>`, html.EscapeString(r.RequestURI))
	case r.PostFormValue("fail") != "":
		failure := url.Values{"error": {"server_error"}, "state": {query.Get("state")}, "iss": {"http://" + r.Host}}
		http.Redirect(w, r, query.Get("redirect_uri")+"?"+failure.Encode(), http.StatusSeeOther)
	default:
		get := httptest.NewRequest(http.MethodGet, r.RequestURI, nil)
		get.Header.Set(testbed.UserHeader, r.PostFormValue("user"))
		next.ServeHTTP(w, get)
	}
}

// withHabits is a load balancer with the habits that a browser's cookie "habit" names.
func withHabits(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply := httptest.NewRecorder()
		next.ServeHTTP(reply, r)
		maps.Copy(w.Header(), reply.Header())
		switch cookies := r.Header.Get("Cookie"); {
		case strings.Contains(cookies, "habit=no-referrer"):
			w.Header().Set("Referrer-Policy", "no-referrer")
		case strings.Contains(cookies, "habit=lose-reply") && r.Method == http.MethodPost && reply.Code == http.StatusSeeOther:
			select { // until the browser gives up, as it does on a second click
			case <-r.Context().Done():
			case <-time.After(patience):
			}
		}
		w.WriteHeader(reply.Code)
		_, _ = reply.Body.WriteTo(w)
	})
}

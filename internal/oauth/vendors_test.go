package oauth

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

// web is an internet in memory: replies by URL, and the last form that it got.
type web struct {
	replies map[string]string
	form    url.Values
}

func (w *web) RoundTrip(r *http.Request) (*http.Response, error) {
	body, _ := io.ReadAll(r.Body)
	w.form, _ = url.ParseQuery(string(body))
	reply := httptest.NewRecorder()
	if text, ok := w.replies[r.URL.String()]; ok {
		_, _ = reply.WriteString(text)
	} else {
		reply.WriteHeader(http.StatusNotFound)
	}
	return reply.Result(), nil
}

func noNetwork(context.Context, string, string) (net.Conn, error) {
	return nil, errors.New("no network")
}

// httpClient can neither dial nor look a name up.
func (w *web) httpClient(t *testing.T, hosts ...string) *HTTPClient {
	transport := &http.Transport{DialContext: noNetwork}
	g, err := NewHTTPClient(transport, hosts)
	if err != nil {
		t.Fatal(err)
	}
	g.Resolver = &net.Resolver{PreferGo: true, Dial: noNetwork}
	transport.RegisterProtocol("https", w)
	return g
}

func TestRulesForVendorsHosts(t *testing.T) {
	const (
		server = "https://mcp.test/mcp"
		entra  = "https://login.microsoftonline.com/"
		tenant = "9188040d-6c67-4c5b-b112-36a304b66dad"
	)
	for _, c := range []struct {
		name, listed, pinned string
		fetched, named       string // the issuer whose metadata is served, and what that calls itself
		login, refresh       string // resource, access_type and prompt; resource and scope
	}{
		{"vendor-parameters/a, issuer-slash", "https://accounts.google.com/", "", "https://accounts.google.com", "https://accounts.google.com",
			server + " offline consent", server + " "},
		{"vendor-parameters/a lookalike", "https://accounts.google.com.test", "", "https://accounts.google.com.test", "https://accounts.google.com.test",
			server + "  ", server + " "},
		{"resource-refused, refresh-parameters/c", entra + tenant + "/v2.0", "", entra + tenant + "/v2.0", entra + tenant + "/v2.0", "  ", " api://x/read"},
		{"issuer-template/common", entra + "common/v2.0", entra + "common/v2.0", entra + "common/v2.0", entra + "{tenantid}/v2.0", "  ", " api://x/read"},
		{"issuer-template/configured as named", entra + "common/v2.0", entra + "{tenantid}/v2.0", entra + "common/v2.0", entra + "{tenantid}/v2.0", "  ", " api://x/read"},
		{"issuer-template/one tenant", entra + "organizations/v2.0", entra + tenant + "/v2.0", entra + tenant + "/v2.0", entra + tenant + "/v2.0", "  ", " api://x/read"},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := &web{replies: map[string]string{
				"https://mcp.test/.well-known/oauth-protected-resource/mcp": fmt.Sprintf(`{"resource":%q,"authorization_servers":[%q],"scopes_supported":["api://x/read"]}`, server, c.listed),
				c.fetched + "/.well-known/openid-configuration":             fmt.Sprintf(`{"issuer":%q,"authorization_endpoint":"%s/authorize","token_endpoint":"%[2]s/token"}`, c.named, c.fetched),
				c.fetched + "/token": `{"access_token":"a"}`,
			}}
			httpClient := w.httpClient(t, "*.test", "*.com")
			d, _, err := Discoverer{HTTP: httpClient, URL: server, Issuer: c.pinned}.Discover(t.Context(), &Challenge{})
			if err != nil {
				t.Fatal(err)
			}
			g := Grant{Provider: d.Provider, Resource: d.Resource, Asked: d.Scopes}
			link, _ := url.Parse(g.AuthorizeURL("https://gateway.test/callback", "state", "verifier", nil))
			q := link.Query()
			if got := strings.Join([]string{q.Get("resource"), q.Get("access_type"), q.Get("prompt")}, " "); got != c.login {
				t.Errorf("the login has %q, want %q", got, c.login)
			}
			if _, err := httpClient.Refresh(t.Context(), g); err != nil {
				t.Fatal(err)
			}
			if got := w.form.Get("resource") + " " + w.form.Get("scope"); got != c.refresh {
				t.Errorf("the refresh has %q, want %q", got, c.refresh)
			}
		})
	}
}

func TestApplicationType(t *testing.T) {
	for callback, want := range map[string]string{"http://localhost:1/c": "native", "https://localhost/c": "web", "https://gateway.test/c": "web"} {
		if got := describe(callback, nil).ApplicationType; got != want {
			t.Errorf("%s: got %s, want %s", callback, got, want)
		}
	}
}

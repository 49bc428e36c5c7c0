package oauth

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
)

func checkShowable(t *testing.T, err error) {
	if text := err.Error(); !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) || len(text) > 16<<10 {
		t.Fatalf("not fit to show: %q", text)
	}
}

func FuzzChallenge(f *testing.F) {
	f.Add(`Bearer realm="a, b", error=invalid_token`, "https://mcp.test/x")
	f.Add(`Basic abc==, Bearer scope = "a b";resource_metadata='/x'`, `a"b\c`)
	f.Fuzz(func(t *testing.T, line, value string) {
		c := ParseChallenge(http.Header{"Www-Authenticate": {line}})
		if len(c.Metadata) > maxMetadataURLs || len(c.Scopes) > MaxScopes || slices.Contains(c.Scopes, "") || slices.Contains(c.Metadata, "") {
			t.Fatalf("%+v", c)
		}
		// Whatever another line holds, a well-formed one is read exactly.
		if value = strings.TrimSpace(value); value != "" && httpguts.ValidHeaderFieldValue(value) {
			quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(value)
			if c := ParseChallenge(http.Header{"Www-Authenticate": {`Bearer resource_metadata="` + quoted + `"`, line}}); c.Metadata[0] != value {
				t.Fatalf("got %q, want %q", c.Metadata[0], value)
			}
		}
	})
}

func FuzzTokenReply(f *testing.F) {
	f.Add(200, `{"access_token":"a","expires_in":"5250","scope":"a,b","refresh_token":null}`)
	f.Add(201, `access_token=a&expires_in=1e9&token_type=DPoP`)
	f.Add(400, `{"error":"the_secret","error_description":"the_secret AADSTS901002"}`)
	f.Add(503, `{"error":{"code":"invalid_grant"}}`)
	f.Fuzz(func(t *testing.T, status int, body string) {
		reply := Reply{Status: status, Body: []byte(body)}
		token, err := readToken(reply, "there", url.Values{"refresh_token": {"the_secret"}, "client_secret": {"other_secret"}, "resource": {"r"}})
		if err != nil {
			checkShowable(t, err)
			if strings.Contains(err.Error(), "the_secret") || strings.Contains(err.Error(), "other_secret") || reply.unavailable() && !Is(err, Outage) {
				t.Fatal(err)
			}
			return
		}
		g := Grant{Reply: token}
		if !reply.OK() || g.Token().AccessToken == "" || !httpguts.ValidHeaderFieldValue(g.Token().AccessToken) || g.Lifetime() < 0 {
			t.Fatalf("accepted %q", body)
		}
		var stored Grant
		if text, err := json.Marshal(g); err != nil || json.Unmarshal(text, &stored) != nil ||
			stored.Token().AccessToken != g.Token().AccessToken || stored.Token().RefreshToken != g.Token().RefreshToken {
			t.Fatalf("%q does not survive storage", body)
		}
	})
}

func FuzzDocuments(f *testing.F) {
	const resource = `{"resource":"https://mcp.test/","authorization_servers":["https://mcp.test"],"scopes_supported":"a b"}`
	f.Add(resource, `{"issuer":"https://mcp.test/","authorization_endpoint":"https://mcp.test/a?state=x","token_endpoint":"https://mcp.test/t",`+
		`"registration_endpoint":"https://mcp.test/r","code_challenge_methods_supported":["S256"]}`, `{"client_id":7,"client_secret":"s"}`)
	f.Add(resource, `{"issuer":"https://other.test/{x}","token_endpoint":"x"}`, `{"error":"no"}`)
	f.Add(`{"resource":["api://x"],"authorization_servers":null}`, "\uFEFF{}", "")
	f.Fuzz(func(t *testing.T, resource, provider, client string) {
		w := &web{replies: map[string]string{
			"https://mcp.test/.well-known/oauth-protected-resource":   resource,
			"https://mcp.test/.well-known/oauth-authorization-server": provider,
			"https://mcp.test/r": client,
		}}
		httpClient := w.httpClient(t, "mcp.test")
		d, _, err := Discoverer{HTTP: httpClient, URL: "https://mcp.test/mcp"}.Discover(t.Context(), &Challenge{})
		if err == nil {
			err = d.Provider.CheckLogin(false)
		}
		g := Grant{Provider: d.Provider, Resource: d.Resource, Asked: d.Scopes}
		if err == nil {
			g.Client, err = httpClient.Register(t.Context(), d.Provider, "https://gateway.test/c", d.Scopes, "")
		}
		if err != nil {
			checkShowable(t, err)
			return
		}
		link, err := ParseURL(g.AuthorizeURL("https://gateway.test/c", "state", "verifier", nil))
		if err != nil || g.Client.ID == "" || !slices.Equal(link.Query()["state"], []string{"state"}) || d.Resource != "" && Origin(d.Resource) != "https://mcp.test" {
			t.Fatalf("%v, %v, %+v", link, err, g)
		}
	})
}

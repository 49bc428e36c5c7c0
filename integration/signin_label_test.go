package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestRequestsAreReadWhateverTheirLabel(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	c := signedInClient(t, w.gateway, w.person("alice"), "demo")
	send := func(endpoint, label, body string) *testbed.Page {
		var headers []string
		if label != "" {
			headers = []string{"Content-Type", label}
		}
		return assert.Must(c.net.Do(http.MethodPost, "/oauth/mcp/"+endpoint, body, headers...))
	}
	asJSON := func(params url.Values) string {
		members := map[string]any{"scope": nil}
		for name := range params {
			if members[name] = params.Get(name); name == "redirect_uris" {
				members[name] = params[name]
			}
		}
		return "\uFEFF " + string(assert.Must(json.Marshal(members)))
	}
	asMultipart := func(params url.Values) (body string) {
		for name := range params {
			body += fmt.Sprintf("--edge\r\nContent-Disposition: form-data; name=%q\r\n\r\n%s\r\n", name, params.Get(name))
		}
		return body + "--edge--\r\n"
	}
	for _, encode := range []func(url.Values) string{url.Values.Encode, func(v url.Values) string { return v.Encode() + "\r\n" }, asJSON, asMultipart} {
		for _, label := range []string{
			"", "application/json, application/x-www-form-urlencoded", "Application/X-WWW-Form-URLEncoded; charset", "text/plain;charset=UTF-8",
			"application/json", "multipart/form-data",
		} {
			c.keep(send("token", label, encode(url.Values{"client_id": {c.id}, "grant_type": {"refresh_token"}, "refresh_token": {c.refresh}})))
			answers(t, send("revoke", label, encode(url.Values{"client_id": {c.id}, "token": {"unknown"}})), http.StatusOK)
			answers(t, send("register", label, encode(url.Values{"client_name": {"Editor"}, "redirect_uris": {c.redirect}})), http.StatusCreated, "Editor", c.redirect)
		}
	}
	for _, unclear := range []string{`{"token":"a","token":"b"}`, `{"token":["a","b"]}`, `{"token":"a"}&token=b`, "--edge\r\ntoken"} {
		isOAuthError(t, send("revoke", "application/json", unclear), http.StatusBadRequest, "invalid_request")
	}
	c.actsAs("alice")
	answers(t, send("revoke", "text/plain", asJSON(url.Values{"client_id": {c.id}, "token": {c.refresh}})), http.StatusOK)
	c.isSignedOut()
}

package authserver

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// safeURI is an independent, textual account of where a code may go.
var safeURI = regexp.MustCompile(`^(?i)(https://|http://(localhost|127\.[\d.]+|\[[\da-f:.]+(%.*)?\])(:\d*)?([/?]|$))`)

func checkRedirect(t *testing.T, uri string) {
	t.Helper()
	scheme, _, _ := strings.Cut(strings.ToLower(uri), ":")
	web := scheme == "http" || scheme == "https"
	if web && !safeURI.MatchString(uri) || slices.Contains([]string{"", "javascript", "data", "file"}, scheme) || strings.ContainsAny(uri, "#\\ \t\r\n") {
		t.Fatalf("%q is permitted", uri)
	}
}

func FuzzRegister(f *testing.F) {
	f.Add(`{"client_name":"Editor","redirect_uris":["cursor://app/cb","data:x","http://[::1]:1/"],"token_endpoint_auth_method":"client_secret_post"}`)
	f.Add(`{"redirect_uris":["https://app.example/cb?a=b"]}`)
	f.Add(`{"client_name":"` + strings.Repeat("<é", 50) + `","redirect_uris":["app:cb","https://app.example/` + strings.Repeat("a", 400) + `"]}`)
	f.Add(`client_name=Editor&redirect_uris=app:cb`)
	f.Fuzz(func(t *testing.T, body string) {
		reply, err := Register([]byte(body))
		if err != nil {
			return
		}
		id := reply["client_id"].(string)
		c, err := unpack(id)
		uris := reply["redirect_uris"].([]string)
		if err != nil || IsDocument(id) || c.Public() != (reply["client_secret"] == nil) || len(uris) <= 5 && len(id) > shortClientID {
			t.Fatalf("%v came back as %v, %v", reply, c, err)
		}
		for _, uri := range uris {
			checkRedirect(t, uri)
			if _, ok := c.redirectFor(uri); !ok {
				t.Fatalf("%q is not registered", uri)
			}
		}
	})
}

// Anyone can compute a client ID's checksum, so its content is input too.
func FuzzClientID(f *testing.F) {
	f.Add("eyJyIjpbImh0dHBzOi8vYS5leGFtcGxlLyIsImRhdGE6eCJdfQ") // {"r":["https://a.example/","data:x"]}
	f.Fuzz(func(t *testing.T, packed string) {
		c, _ := unpack(seal.Sign("", idPrefix, idPrefix+packed))
		for _, uri := range c.RedirectURIs {
			checkRedirect(t, uri)
		}
	})
}

func FuzzDocument(f *testing.F) {
	f.Add(`{"client_id":"https://app.example/c","client_name":"Chat","redirect_uris":["http://localhost/cb"],"token_endpoint_auth_method":"private_key_jwt"}`)
	f.Fuzz(func(t *testing.T, body string) {
		c, err := readDocument("https://app.example/c", []byte(body))
		if err == nil && (len(c.RedirectURIs) == 0 || c.SecretDigest != "") {
			t.Fatalf("accepted %v", c)
		}
		for _, uri := range c.RedirectURIs {
			checkRedirect(t, uri)
		}
	})
}

var loopbackPort = regexp.MustCompile(`^((?i)http://(?:localhost|127\.0\.0\.1|\[::1\])):\d+`)

func FuzzRedirect(f *testing.F) {
	f.Add("http://localhost/cb", "http://localhost:5000/cb")
	f.Add("http://[::1]:1/?x=[::1]:1", "http://[::1]:2/?x=[::1]:1")
	f.Add("https://app.example/cb", "https://app.example:1/cb")
	f.Fuzz(func(t *testing.T, registered, asked string) {
		if !permitted(registered) {
			return
		}
		uri, ok := Client{RedirectURIs: []string{registered}}.redirectFor(asked)
		if !ok {
			return
		}
		checkRedirect(t, uri)
		if loopbackPort.ReplaceAllString(uri, "$1") != loopbackPort.ReplaceAllString(registered, "$1") {
			t.Fatalf("%q matches %q", uri, registered)
		}
	})
}

func FuzzRequest(f *testing.F) {
	const id, uri = "https://app.example/c", "https://app.example/cb?a=b"
	d := &Directory{pinned: map[string]Client{id: {RedirectURIs: []string{uri}}}}
	f.Add("response_type=code&state=a%26b&code_challenge_method=S256&code_challenge=" + strings.Repeat("a", 43))
	f.Fuzz(func(t *testing.T, text string) {
		query, _ := url.ParseQuery(text)
		query.Set("client_id", id) // so that nothing is fetched
		r, err := d.ReadRequest(t.Context(), query)
		if err != nil {
			return
		}
		answer, err := url.Parse(r.Answer("https://gateway.example", url.Values{"code": {"c"}}))
		if err != nil || r.RedirectURI != uri || len(r.Challenge) != 43 || answer.Query().Get("state") != query.Get("state") || answer.Query().Get("code") != "c" {
			t.Fatalf("%+v is answered with %v, %v", r, answer, err)
		}
	})
}

func FuzzTicket(f *testing.F) {
	g := NewTicketBook(Request{})
	g.ID, g.Secret, g.Serial = "id", "secret", 1
	genuine := g.Ticket("holder")
	f.Add(genuine)
	f.Add(strings.Replace(genuine, ".1.", ".01.", 1))
	f.Fuzz(func(t *testing.T, text string) {
		ticket, err := ParseTicket(text)
		if issued := err == nil && g.Issued(ticket); issued != (strings.TrimSpace(text) == genuine) {
			t.Fatalf("%q: issued is %v", text, issued)
		}
	})
}

func FuzzCredentials(f *testing.F) {
	f.Add("client_assertion_type=urn:ietf:params:oauth:client-assertion-type:jwt-bearer&client_id=https://app.example/c&client_assertion=eyJhbGciOiJFUzI1NiJ9.e30.AAAA",
		"", `{"keys":[{"kty":"oct","k":"AAAA"},{"kty":"EC","crv":"P-256"},null]}`)
	f.Add("client_secret=x", "Basic YTpi", "")
	f.Fuzz(func(t *testing.T, text, authorization, jwks string) {
		form, _ := url.ParseQuery(text)
		c, err := ReadCredentials(&http.Request{Header: http.Header{"Authorization": {authorization}}}, form)
		if err == nil && (c.ClientID == "" || c.assertion != nil && c.provenBy([]byte(jwks), []string{"https://gateway.example"})) {
			t.Fatalf("accepted %+v", c)
		}
	})
}

func FuzzParams(f *testing.F) {
	f.Add("a=b&a=c+d\n")
	f.Add(`{"a":["b",null,{}],"c":1}`)
	f.Add("--x\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\nb\r\n--x--")
	f.Fuzz(func(t *testing.T, body string) {
		params, err := ReadParams([]byte(body))
		if err != nil {
			return
		}
		form := strings.ReplaceAll(params.Encode(), "-", "%2D") // or it could begin like a multipart form
		if again, err := ReadParams([]byte(form)); err != nil || again.Encode() != params.Encode() {
			t.Fatalf("%v came back as %v, %v", params, again, err)
		}
	})
}

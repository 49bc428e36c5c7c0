package authserver

import (
	"context"
	"net/url"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Request is a checked authorization request.
type Request struct {
	Client      ClientInfo `json:"client"`
	RedirectURI string     `json:"redirect_uri"`
	State       string     `json:"state,omitempty"`
	Challenge   string     `json:"challenge"`
}

// ClientInfo is what an approval remembers of its client.
type ClientInfo struct {
	Digest      string `json:"digest"` // of the client ID
	Name        string `json:"name"`
	Publisher   string `json:"publisher,omitempty"` // the host of its metadata document
	Destination string `json:"destination"`
	Public      bool   `json:"public,omitempty"`

	Unknown jsontext.Value `json:",embed"` // what a later version has stored
}

const maxState = 4096

var s256Challenge = regexp.MustCompile(`^[A-Za-z0-9_-]{43}$`)

// ReadRequest checks an authorization request. After an error, TakesErrors
// says whether the client may be told.
func (d *Directory) ReadRequest(ctx context.Context, query url.Values) (Request, error) {
	if err := Unambiguous(query); err != nil {
		return Request{}, err
	}
	id := query.Get("client_id")
	client, err := d.Find(ctx, id)
	if err != nil {
		return Request{}, err
	}
	uri, ok := client.redirectFor(query.Get("redirect_uri"))
	if !ok {
		return Request{}, Errorf(InvalidRequest, "the redirect_uri is not one that the client registered, or is missing")
	}
	if len(query.Get("state")) > maxState {
		return Request{}, Errorf(InvalidRequest, "state is longer than the limit of %d characters", maxState)
	}
	r := Request{
		Client:      ClientInfo{Digest: seal.Digest(id), Name: client.Title(), Destination: Destination(uri), Public: client.Public()},
		RedirectURI: uri,
		State:       query.Get("state"),
		Challenge:   strings.TrimSuffix(query.Get("code_challenge"), "="),
	}
	if IsDocument(id) {
		_, r.Client.Publisher, _ = strings.Cut(oauth.Origin(id), "://")
	}
	switch {
	case query.Get("response_type") != "code":
		return r, Errorf("unsupported_response_type", "response_type must be code")
	case query.Get("code_challenge_method") != "S256" || !s256Challenge.MatchString(r.Challenge):
		return r, Errorf(InvalidRequest, "PKCE is required: send code_challenge with code_challenge_method S256")
	}
	return r, nil
}

// TakesErrors reports whether an error may go to the client before the person
// has seen where that is. Anyone can register any URI, so beyond this computer
// it would be an open redirect (RFC 9700, section 4.11.2).
func (r Request) TakesErrors() bool {
	u, err := url.Parse(r.RedirectURI)
	return err == nil && u.Scheme == "http" // permitted only on loopback
}

// Unambiguous refuses a parameter with two values.
func Unambiguous(params url.Values) error {
	for name, values := range params {
		if len(values) > 1 && (name != "resource" || len(oauth.Union(values)) > 1) {
			return Errorf(InvalidRequest, "the parameter %.40s is repeated", oauth.Printable(name))
		}
	}
	return nil
}

// Answer returns the URL that takes params to the client.
func (r Request) Answer(issuer string, params url.Values) string {
	params.Set("iss", issuer)
	if r.State != "" {
		params.Set("state", r.State)
	}
	separator := "?"
	if strings.Contains(r.RedirectURI, "?") {
		separator = "&"
	}
	return r.RedirectURI + separator + params.Encode()
}

// Refusal returns the URL that tells the client of an error.
func (r Request) Refusal(issuer string, e *Error) string {
	return r.Answer(issuer, url.Values{"error": {e.Code}, "error_description": {e.Description}})
}

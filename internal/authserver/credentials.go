package authserver

import (
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Credentials are what a client presents at the token and revocation endpoints.
type Credentials struct {
	ClientID  string
	secret    string
	assertion *jwt.JSONWebToken
}

// SigningAlgorithms are those accepted in client assertions.
var SigningAlgorithms = []jose.SignatureAlgorithm{jose.RS256, jose.PS256, jose.ES256, jose.ES384, jose.EdDSA}

// ReadCredentials takes them from the Basic header or the form. It turns away
// a registered client that is unknown or has the wrong secret; it fetches nothing.
func ReadCredentials(r *http.Request, form url.Values) (Credentials, error) {
	c := Credentials{ClientID: form.Get("client_id"), secret: form.Get("client_secret")}
	if user, password, ok := r.BasicAuth(); ok {
		c.ClientID, _ = url.QueryUnescape(user)
		c.secret = cmp.Or(password, c.secret)
	}
	if raw := form.Get("client_assertion"); raw != "" {
		var claims jwt.Claims
		var err error
		if c.assertion, err = jwt.ParseSigned(raw, SigningAlgorithms); err != nil ||
			form.Get("client_assertion_type") != oauth.AssertionType || c.assertion.UnsafeClaimsWithoutVerification(&claims) != nil {
			return c, Errorf(InvalidClient, "client_assertion is not a JWT of type jwt-bearer with a supported algorithm")
		}
		c.ClientID = cmp.Or(c.ClientID, claims.Subject)
	}
	if IsDocument(c.ClientID) {
		return c, nil
	}
	client, err := unpack(c.ClientID)
	if err == nil && !client.Public() && subtle.ConstantTimeCompare([]byte(seal.Digest(c.secret)), []byte(client.SecretDigest)) != 1 {
		err = Errorf(InvalidClient, "the client secret is missing or wrong")
	}
	return c, err
}

// Authenticate checks that the credentials are those of the book's client.
// Only here, with a genuine ticket in hand, can a request cause a fetch.
func (d *Directory) Authenticate(ctx context.Context, c Credentials, b *TicketBook, audiences ...string) error {
	if seal.Digest(c.ClientID) != b.Client.Digest {
		return Errorf(InvalidGrant, "the grant belongs to another client")
	}
	if !IsDocument(c.ClientID) || b.Client.Public && c.assertion == nil {
		return nil
	}
	if c.assertion == nil {
		return Errorf(InvalidClient, "this client has to authenticate with private_key_jwt")
	}
	client, err := d.Find(ctx, c.ClientID)
	if err != nil {
		return err
	}
	for _, doubted := range []bool{false, true} { // the client may have a new key
		if client.jwksURI != "" {
			if client.jwks, err = d.fetch(ctx, source{keySet, client.jwksURI}, doubted); err != nil {
				return err
			}
		}
		if c.provenBy(client.jwks, audiences) {
			return nil
		}
	}
	return Errorf(InvalidClient, "client_assertion is expired, for another audience, or not signed by the client's keys")
}

const maxAssertionLifetime = 2 * time.Hour

// provenBy checks the assertion. One may be replayed while it lasts: alone it
// redeems nothing.
func (c Credentials) provenBy(jwks []byte, audiences []string) bool {
	return slices.ContainsFunc(keysIn(jwks), func(text json.RawMessage) bool {
		var key jose.JSONWebKey
		var claims jwt.Claims
		return key.UnmarshalJSON(text) == nil && c.assertion.Claims(key.Public().Key, &claims) == nil &&
			claims.Expiry != nil && time.Until(claims.Expiry.Time()) < maxAssertionLifetime &&
			claims.Validate(jwt.Expected{Issuer: c.ClientID, Subject: c.ClientID, AnyAudience: audiences}) == nil
	})
}

// keysIn leaves the keys unread, so that one of an unknown kind spoils no other.
func keysIn(jwks []byte) []json.RawMessage {
	var set struct{ Keys []json.RawMessage }
	_ = json.Unmarshal(jwks, &set) // without keys, nothing verifies
	return set.Keys
}

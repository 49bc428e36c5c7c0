package authserver

import (
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// clientSite is a client's web site, and a directory that may fetch from it.
type clientSite struct {
	*testbed.Server
	*Directory
}

func newClientSite(t *testing.T) clientSite {
	server := testbed.NewProvider(testbed.ProviderOptions{})
	t.Cleanup(server.Close)
	httpClient := must(oauth.NewHTTPClient(&http.Transport{DialContext: new(net.Dialer).DialContext}, []string{"127.0.0.1"}))
	return clientSite{server.Server, must(NewDirectory(httpClient, nil))}
}

func (s clientSite) document(name string, headers ...string) testbed.Interceptor {
	return testbed.Respond(http.StatusOK, fmt.Sprintf(
		`{"client_id":"%s/client","client_name":%q,"redirect_uris":["app:cb"],"jwks_uri":"%[1]s/keys"}`, s.URL, name), headers...)
}

func (s clientSite) age(by time.Duration) {
	for _, key := range s.copies.Keys() {
		doc, _ := s.copies.Get(key)
		doc.fetched, doc.freshTo, doc.tried = doc.fetched.Add(-by), doc.freshTo.Add(-by), doc.tried.Add(-by)
		s.copies.Add(key, doc)
	}
}

func TestDocumentsAreCachedAndOutliveAnOutage(t *testing.T) {
	s := newClientSite(t)
	for i, step := range []struct {
		after   time.Duration
		serve   testbed.Interceptor
		want    string
		fetches int
	}{
		{0, s.document("one", "Cache-Control", "public, max-age=1800"), "one", 1},
		{20 * time.Minute, s.document("two"), "one", 1},
		{11 * time.Minute, s.document("two", "Cache-Control", "no-store"), "two", 2},
		{minFreshness, s.document("three", "Cache-Control", "max-age=9999999"), "three", 3},
		{time.Hour, testbed.Respond(http.StatusBadGateway, ""), "three", 4},
		{time.Hour, testbed.Respond(http.StatusForbidden, "<html>Just a moment", "Cf-Mitigated", "challenge"), "three", 5},
		{maxStaleness, testbed.Respond(http.StatusTooManyRequests, ""), Unavailable, 6},
		{0, s.document("four"), "four", 7},
	} {
		s.age(step.after)
		s.Intercept("/client", step.serve)
		c, err := s.Find(t.Context(), s.URL+"/client")
		if e, ok := errors.AsType[*Error](err); ok {
			c.Name = e.Code
		}
		if fetches := len(s.Requests("/client")); c.Name != step.want || fetches != step.fetches {
			t.Fatalf("step %d: got %q after %d fetches, want %q after %d", i, c.Name, fetches, step.want, step.fetches)
		}
	}
}

func TestAWithdrawnDocumentEndsItsCopy(t *testing.T) {
	s := newClientSite(t)
	for _, from := range []source{{clientDocument, s.URL + "/client"}, {keySet, s.URL + "/client"}} {
		good := s.document("Chat")
		if from.kind == keySet {
			good = testbed.Respond(http.StatusOK, `{"keys":[{}]}`)
		}
		for i, withdrawn := range []testbed.Interceptor{
			testbed.Respond(http.StatusNotFound, ""), testbed.Respond(http.StatusGone, ""), testbed.Respond(http.StatusUnauthorized, ""),
			testbed.Respond(http.StatusForbidden, ""), testbed.Respond(http.StatusMovedPermanently, "", "Location", "/"),
			testbed.Respond(http.StatusNoContent, ""), testbed.Respond(http.StatusOK, "<html>For sale"), testbed.Respond(http.StatusOK, "{}"),
		} {
			expect := func(serve testbed.Interceptor, want string) {
				s.Intercept("/client", serve)
				_, err := s.fetch(t.Context(), from, false)
				if e, _ := errors.AsType[*Error](err); (e == nil) != (want == "") || e != nil && e.Code != want {
					t.Fatalf("%s, answer %d: got %v, want %q", from.kind, i, err, want)
				}
			}
			expect(good, "")
			s.age(usualFresh)
			expect(withdrawn, InvalidClient)
			expect(testbed.Respond(http.StatusBadGateway, ""), Unavailable) // an outage does not bring it back
		}
	}
}

func TestAClientMayRotateItsKey(t *testing.T) {
	s := newClientSite(t)
	s.Intercept("/client", s.document("Chat"))
	id := s.URL + "/client"
	for range 2 {
		public, private, _ := ed25519.GenerateKey(nil)
		set := jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: public}}}
		s.Intercept("/keys", testbed.Respond(http.StatusOK, string(must(json.Marshal(set))), "Cache-Control", "max-age=3600"))
		claims := jwt.Claims{Issuer: id, Subject: id, Audience: jwt.Audience{"gateway"}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour))}
		signed := must(jwt.Signed(must(jose.NewSigner(jose.SigningKey{Algorithm: jose.EdDSA, Key: private}, nil))).Claims(claims).Serialize())
		credentials := Credentials{ClientID: id, assertion: must(jwt.ParseSigned(signed, SigningAlgorithms))}
		if err := s.Authenticate(t.Context(), credentials, &TicketBook{Client: ClientInfo{Digest: seal.Digest(id)}}, "gateway"); err != nil {
			t.Fatal(err)
		}
		s.age(minFreshness)
	}
}

package approval

import (
	"context"
	"encoding/base64"
	"net/url"
	"strconv"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Consent is a client's request for one connection. It travels sealed in the
// consent form, so that showing the form stores nothing.
type Consent struct {
	authserver.Request
	Target  string    `json:"connection"`
	Expires time.Time `json:"expires"` // of the form

	// Pressed says that the person has just pressed Approve. Without it, a
	// request goes on only if an earlier answer lets it.
	Pressed bool `json:"-"`
}

// ID is the same however often the request's URL is opened. Clients make a new
// PKCE challenge for each request, so it is not the same for their next one.
func (asked Consent) ID() string {
	id := record.Hash("request", asked.Client.Digest, asked.RedirectURI, asked.State, asked.Challenge, asked.Target)
	return base64.RawURLEncoding.EncodeToString(id[:])
}

// form differs for each time that the request is shown.
func (asked Consent) form() string { return strconv.FormatInt(asked.Expires.UnixNano(), 36) }

// Ask reads an authorization request. After an *authserver.Error, the
// consent's TakesErrors says whether the client may be told.
func (s *Service) Ask(rawQuery string) (asked Consent, t upstream.Target, err error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return asked, t, authserver.Errorf(authserver.InvalidRequest, "the query is malformed")
	}
	if asked.Request, err = s.Clients.ReadRequest(context.Background(), query); err == nil {
		t, err = s.resourceTarget(query.Get("resource"))
	}
	asked.Target, asked.Expires = t.Name(), time.Now().Add(session.LoginLifetime)
	return asked, t, err
}

// SealConsent returns the value for a form or link that only this person can use.
func (s *Service) SealConsent(who record.Identity, asked Consent) string {
	return s.Store.Keys().SealText(s.consentLabel(who), asked)
}

// ErrStaleForm refuses a consent form that cannot be answered.
var ErrStaleForm = problem.Forbidden("This consent form has expired or was made for someone else. Start again from your MCP client.")

// OpenConsent is the counterpart of SealConsent. It leaves Expires to the
// caller, since it is never too late to deny.
func (s *Service) OpenConsent(who record.Identity, sealed string) (asked Consent, err error) {
	if _, err = s.Store.Keys().OpenText(s.consentLabel(who), sealed, &asked); err != nil {
		return asked, ErrStaleForm
	}
	return asked, nil
}

func (s *Service) consentLabel(who record.Identity) string {
	return "consent " + who.HolderID().String() + s.Catalog.PublicURL
}

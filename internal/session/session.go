package session

import (
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Part is where a record holds a session.
const Part = record.Part[Session]("session")

// Session is the stored state of one account at one server.
type Session struct {
	// These are for listings. What binds a session is the ID of its record.
	record.Identity
	Server      string `json:"server"`
	Account     string `json:"account,omitempty"`
	URL         string `json:"url"`
	ConnectedBy string `json:"connected_by,omitempty"`

	Grant       *Grant  `json:"grant,omitempty"`
	Pending     *Login  `json:"pending,omitempty"`
	AlsoPending []Login `json:"also_pending,omitempty"` // those that began before it, the oldest first

	// Earlier grants, for a disconnect to revoke, and what became of any that it cannot.
	Replaced  []Replaced `json:"replaced,omitempty"`
	Unrevoked Revocation `json:"unrevoked,omitempty"`

	// These name the latest login and tokens. They stay when the grant is
	// cleared, so that a node with unsaved tokens can tell that newer ones came.
	LoginID string `json:"login_id,omitempty"`
	TokenID string `json:"token_id,omitempty"`

	// For the next login.
	Awaited   bool             `json:"awaited,omitempty"` // nodes may have cached that there is no token
	Challenge *oauth.Challenge `json:"challenge,omitempty"`
	Rejected  time.Time        `json:"rejected,omitzero"` // a discovery from before this is not used
	Wanted    []string         `json:"wanted,omitempty"`  // scopes that calls have needed
	InVain    []string         `json:"in_vain,omitempty"` // scopes that the provider called invalid

	// Refreshing waits for these, on every node.
	Failing   Backoff `json:"failing,omitzero"`   // the provider does not refresh
	Rejecting Backoff `json:"rejecting,omitzero"` // the server rejects even new tokens, whatever the request
	Futile    Futile  `json:"futile,omitzero"`    // the server has rejected a new token for some request

	Unknown jsontext.Value `json:",embed"`
}

// The statuses of a session.
const (
	Connected    = "connected"
	Pending      = "pending"
	Disconnected = "disconnected"
)

// Status is what the connections page shows.
func (ses *Session) Status(s *upstream.Server) string {
	g, usable := ses.Grant.Usable(s)
	token := g.Token()
	spent := expired(token.Expiry, time.Now()) || ses.Rejecting.under(s).Active()
	switch {
	case usable && !spent, s.GrantType.CanRenew(token):
		return Connected
	case ses.Pending.CanComplete(s):
		return Pending
	}
	return Disconnected
}

// WantsLogin reports whether a login is missing or would mend something.
func (ses *Session) WantsLogin(s *upstream.Server) bool {
	return s.GrantType.NeedsLogin() && (ses.Status(s) != Connected || len(oauth.Missing(ses.Wanted, ses.Grant.Asked)) > 0 ||
		ses.Suspected(s) || ses.Failing.under(s).Refused)
}

// Suspected reports whether the server has lately rejected the session's token
// for every request, and has taken none since.
func (ses *Session) Suspected(s *upstream.Server) bool { return ses.Rejecting.under(s).Recent() }

// DropAbandoned removes a login that has expired, and empties a session that
// has never had a token and is no longer in use. It reports whether it changed anything.
func (ses *Session) DropAbandoned(in *record.Record) (changed bool) {
	if changed = ses.Pending != nil && time.Now().After(ses.Pending.Expires); changed {
		ses.setPending(nil)
	}
	// What a later version has stored, in the session or beside it, may be a credential of another kind.
	empty := ses.TokenID == "" && ses.Pending == nil && ses.Unknown == nil && len(in.Parts) == 1
	if ses.Server != "" && empty && (changed || time.Since(in.Updated) > 24*time.Hour) {
		*ses, changed = Session{Awaited: ses.Awaited}, true
	}
	return changed
}

// expired is false for a token of unknown lifetime, which is used until it is rejected.
func expired(expiry, now time.Time) bool { return !expiry.IsZero() && !now.Before(expiry) }

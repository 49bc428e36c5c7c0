package mcpoauth

import (
	"cmp"
	"errors"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// session is the stored state of one account at one server.
type session struct {
	// Whose it is, for listings; the record's name is what binds it.
	identity
	Server      string `json:"server"`
	Account     string `json:"account,omitempty"`
	URL         string `json:"url"`
	ConnectedBy string `json:"connected_by,omitempty"`

	Grant   *grant `json:"grant,omitempty"`
	Pending *login `json:"pending,omitempty"`

	// These name the latest login and tokens, and stay when the tokens are
	// cleared: an unsaved result must know whether it has been overtaken.
	LoginID string `json:"login_id,omitempty"`
	TokenID string `json:"token_id,omitempty"`

	// For the next login.
	Challenge *oauth.Challenge `json:"challenge,omitempty"`
	Rejected  time.Time        `json:"rejected,omitzero"` // a discovery from before this is not used
	Wanted    []string         `json:"wanted,omitempty"`  // scopes that calls have needed
	InVain    []string         `json:"in_vain,omitempty"` // scopes that the provider would not hear of

	// Refreshing waits for these, on every node.
	Failing   backoff `json:"failing,omitzero"`   // the provider does not refresh
	Rejecting backoff `json:"rejecting,omitzero"` // the server rejects even new tokens
}

// grant is an oauth.Grant as stored: a configured client is left out.
type grant struct {
	oauth.Grant
	ClientMark string `json:"client_mark,omitempty"`

	// RefusedSecret suspends the grant until the configured credentials change.
	// Clearing it instead would let one mistyped secret sign everybody out.
	RefusedSecret string `json:"refused_secret,omitempty"`
}

// usable returns g with its client, if the config still allows its use.
func (s *Server) usable(g *grant) (oauth.Grant, bool) {
	if g == nil || g.RefusedSecret == s.secretMark || s.Issuer != "" && !oauth.SameURL(s.Issuer, g.Provider.Issuer) {
		return oauth.Grant{}, false
	}
	full := g.Grant
	if g.ClientMark != "" {
		full.Client = s.client
		switch {
		case g.ClientMark != s.clientMark:
			return oauth.Grant{}, false
		case s.client.Key != nil:
			full.Client.AuthMethod = oauth.AuthJWT
		case s.client.Secret != "":
			full.Client.AuthMethod = g.Provider.SecretMethod()
		}
	}
	full.Client.AuthMethod = cmp.Or(s.TokenAuthMethod, full.Client.AuthMethod)
	return full, true
}

// The statuses of a connection.
const (
	connected    = "connected"
	pending      = "pending"
	disconnected = "disconnected"
)

func (s *Server) status(ses *session) string {
	g, ok := s.usable(ses.Grant)
	spent := expired(expiry(g), time.Now()) || ses.Rejecting.active()
	switch {
	case ok && (g.Token().RefreshToken != "" || !spent), s.machine():
		return connected
	case s.pendingLogin(ses) != nil:
		return pending
	}
	return disconnected
}

// wantsLogin reports whether a login is missing or would mend something.
func (s *Server) wantsLogin(ses *session) bool {
	return !s.machine() && (s.status(ses) != connected || len(oauth.Missing(ses.Wanted, ses.Grant.Asked)) > 0 ||
		ses.Rejecting.recent() || ses.Failing.Refused)
}

// expiry is zero for a token of unknown lifetime, which is used until it is rejected.
func expiry(g oauth.Grant) time.Time {
	if lifetime := g.Lifetime(); lifetime > 0 {
		return g.Received.Add(lifetime)
	}
	return time.Time{}
}

func expired(at, now time.Time) bool { return !at.IsZero() && !now.Before(at) }

// backoff spaces out attempts after failures.
type backoff struct {
	Until   time.Time `json:"until"`
	Count   int       `json:"count"`
	Reason  string    `json:"reason,omitempty"`
	Refused bool      `json:"refused,omitempty"` // as opposed to an outage
}

func (b backoff) active() bool { return time.Now().Before(b.Until) }
func (b backoff) recent() bool { return time.Since(b.Until) < 10*time.Minute }

// next doubles the pause, from first up to 32 times that.
func (b backoff) next(first time.Duration) backoff {
	if !b.recent() {
		b.Count = 0
	}
	return backoff{Until: time.Now().Add(first << min(b.Count, 5)), Count: b.Count + 1}
}

// after is next for a provider's error.
func (b backoff) after(err error) backoff {
	e, _ := errors.AsType[*oauth.Error](err)
	if e != nil && e.Kind != oauth.Outage {
		b = b.next(10 * time.Second)
		b.Reason, b.Refused = e.Message, true
		return b
	}
	b = b.next(2 * time.Second)
	if b.Reason = err.Error(); e != nil && e.RetryAfter > time.Until(b.Until) {
		b.Until = time.Now().Add(min(e.RetryAfter, 5*time.Minute))
	}
	return b
}

// err repeats the failure behind the pause.
func (b backoff) err() error {
	if b.Refused {
		return &oauth.Error{Kind: oauth.Refused, Message: b.Reason}
	}
	return unavailable(time.Until(b.Until), "The provider is unavailable: %s. Nobody has been signed out; try again shortly.", b.Reason)
}

package session

import (
	"errors"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Backoff spaces out attempts after failures.
type Backoff struct {
	Until   time.Time `json:"until"`
	Count   int       `json:"count"`
	Reason  string    `json:"reason,omitempty"`
	Refused bool      `json:"refused,omitempty"` // as opposed to an outage

	// Settings is the digest of those under which the failure came, if they may be its cause.
	Settings string `json:"settings,omitempty"`

	Unknown jsontext.Value `json:",embed"`
}

// at ties the pause to the server's present settings.
func (b Backoff) at(s *upstream.Server) Backoff {
	b.Settings = s.OAuth.SettingsDigest
	return b
}

// under returns no pause if the server's settings have changed since, so that a correction works at once.
func (b Backoff) under(s *upstream.Server) Backoff {
	if b.Settings != "" && b.Settings != s.OAuth.SettingsDigest {
		return Backoff{Unknown: b.Unknown}
	}
	return b
}

// Active reports whether the pause is still on.
func (b Backoff) Active() bool { return time.Now().Before(b.Until) }

// Recent reports whether the pause is on or ended a short while ago.
func (b Backoff) Recent() bool { return time.Since(b.Until) < 10*time.Minute }

// next doubles the pause, from first up to 32 times that.
func (b Backoff) next(first time.Duration) Backoff {
	if !b.Recent() {
		b.Count = 0
	}
	return Backoff{Until: time.Now().Add(first << min(b.Count, 5)), Count: b.Count + 1, Unknown: b.Unknown}
}

// after is next for a provider's error.
func (b Backoff) after(err error) Backoff {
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
func (b Backoff) err() error {
	if b.Refused {
		return &oauth.Error{Kind: oauth.Refused, Message: b.Reason}
	}
	return problem.Unavailable(time.Until(b.Until), "The provider is unavailable: %s. Nobody has been signed out; try again shortly.", b.Reason)
}

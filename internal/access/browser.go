package access

import (
	"crypto/rand"
	"net/http"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Browser tells apart the browsers that begin logins, by cookies. They prove no identity.
type Browser struct {
	w      http.ResponseWriter
	r      *http.Request
	secure bool
	value  string
}

const (
	browserCookie = "mcp_oauth_browser"
	waitsCookie   = "mcp_oauth_client_waits"
)

// BrowserOf returns the browser behind a request, which is a new one if it has no cookie.
func BrowserOf(w http.ResponseWriter, r *http.Request, publicURL string) Browser {
	b := Browser{w, r, strings.HasPrefix(publicURL, "https:"), rand.Text()}
	if sent, err := r.Cookie(b.name(browserCookie)); err == nil && len(sent.Value) == len(b.value) {
		b.value = sent.Value
	}
	return b
}

// ID is a digest of the cookie, fit to be stored.
func (b Browser) ID() string { return seal.Digest(b.value) }

// Mark has the browser keep its ID for a while.
func (b Browser) Mark() { b.set(browserCookie, b.value) }

// MarkClientWaits notes that a client has been approved here and waits for a login.
func (b Browser) MarkClientWaits() { b.set(waitsCookie, "yes") }

// ClientWaits reports whether it is worth looking for such a client.
func (b Browser) ClientWaits() bool {
	_, err := b.r.Cookie(b.name(waitsCookie))
	return err == nil
}

func (b Browser) set(cookie, value string) {
	http.SetCookie(b.w, &http.Cookie{
		Name: b.name(cookie), Value: value, Path: "/", MaxAge: int(person.WaitLifetime.Seconds()),
		Secure: b.secure, HttpOnly: true, SameSite: http.SameSiteLaxMode,
	})
}

func (b Browser) name(cookie string) string {
	if b.secure {
		return "__Host-" + cookie
	}
	return cookie
}

package access

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// This file is for a gateway under a path, which Caddy's routes may match or strip.

// SentPath returns the path with which the request came to Caddy.
func SentPath(r *http.Request) string {
	if sent, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		return sent.URL.Path
	}
	return r.URL.Path
}

// Stripped returns what earlier handlers have cut from the front of the path.
func Stripped(r *http.Request) string {
	if cut, ok := strings.CutSuffix(SentPath(r), r.URL.Path); ok {
		return cut
	}
	return ""
}

// PublicPath returns the request's path, with the gateway's prefix put back if
// Caddy has stripped it.
//
// A path that came to Caddy without the prefix is left so. It may have gone
// round whatever guards the prefix, and no header can show that it has not.
func PublicPath(r *http.Request, prefix string) string {
	if prefix == "" {
		return r.URL.Path
	}
	sent := SentPath(r)
	if strings.HasPrefix(sent, prefix) && strings.HasSuffix(sent, r.URL.Path) && len(sent)-len(r.URL.Path) <= len(prefix)+len("/") {
		return sent
	}
	return r.URL.Path
}

// RestorePath gives the request its public path. It changes the request in
// place, so that placeholders follow and a sign-in portal returns the browser there.
func RestorePath(r *http.Request, public string) {
	if r.URL.Path != public {
		r.URL.Path, r.URL.RawPath = public, ""
		r.RequestURI = r.URL.RequestURI()
	}
}

// IsDirectVisit reports whether a browser has come to the origin with no proxy in between,
// so that the path that it sent is the one that the person sees.
func IsDirectVisit(r *http.Request, origin string) bool {
	_, host, _ := strings.Cut(origin, "://")
	proxied := r.Header["X-Forwarded-For"] != nil || r.Header["Forwarded"] != nil || r.Header["X-Real-Ip"] != nil
	return !proxied && strings.EqualFold(r.Host, host) && strings.Contains(r.Header.Get("Accept"), "text/html")
}

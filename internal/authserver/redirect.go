package authserver

import (
	"net/url"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// browserSchemes run or show content instead of reaching an app.
var browserSchemes = []string{"javascript", "vbscript", "data", "file", "blob", "about", "filesystem", "view-source", "ftp", "ws", "wss"}

func permitted(uri string) bool {
	u, err := url.Parse(uri)
	if err != nil || u.Scheme == "" || u.User != nil || strings.ContainsFunc(uri, func(r rune) bool { return r <= ' ' || r > '~' || r == '#' || r == '\\' }) {
		return false
	}
	if u.Scheme == "http" || u.Scheme == "https" {
		_, err = oauth.ParseURL(uri)
	}
	return err == nil && !slices.Contains(browserSchemes, u.Scheme)
}

// redirectFor returns the URI that a request means, if the client registered it.
func (c Client) redirectFor(asked string) (string, bool) {
	if asked == "" && len(c.RedirectURIs) == 1 && c.URIDigests == "" {
		return c.RedirectURIs[0], true
	}
	same := func(uri string) bool { return withoutLoopbackPort(uri) == withoutLoopbackPort(asked) }
	return asked, permitted(asked) && (slices.ContainsFunc(c.RedirectURIs, same) || c.hasDigestOf(asked))
}

// withoutLoopbackPort lets a native app listen on whichever port is free.
func withoutLoopbackPort(uri string) string {
	if u, err := url.Parse(uri); err == nil && u.Scheme == "http" && oauth.IsLocalhost(u.Hostname()) && u.Port() != "" {
		return strings.Replace(uri, u.Host, strings.TrimSuffix(u.Host, ":"+u.Port()), 1)
	}
	return uri
}

// Destination says in a few words where a redirect URI leads.
func Destination(uri string) string {
	u, err := url.Parse(uri)
	switch {
	case err != nil:
		return uri
	case u.Scheme == "https":
		return u.Host
	case u.Scheme == "http":
		return "a program on this computer (" + u.Hostname() + ")"
	}
	return "the app that opens " + u.Scheme + ": links"
}

package approval

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
)

// The errors that a challenge can name.
const (
	InvalidToken      = "invalid_token"
	InsufficientScope = "insufficient_scope"
)

// Challenge has the client of an MCP request sign in. errorCode may be empty.
// It names the metadata of the URL as the client spelt it, since clients refuse
// a document that names another. That is below the public URL, since no other
// path need reach the gateway.
func (s *Service) Challenge(w http.ResponseWriter, r *http.Request, errorCode string) {
	scope := gatewayScope
	if errorCode == InsufficientScope {
		scope += " " + moreScope
	}
	resource := url.URL{Path: strings.TrimPrefix(r.URL.Path, s.Catalog.Prefix)}
	value := fmt.Sprintf("Bearer resource_metadata=%q, scope=%q", s.Catalog.PublicURL+wellKnown+resourceDocument+resource.EscapedPath(), scope)
	if errorCode != "" {
		value += fmt.Sprintf(", error=%q", errorCode)
	}
	w.Header().Set("WWW-Authenticate", value)
}

package oauth

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// Challenge is what a server's WWW-Authenticate headers ask for.
type Challenge struct {
	Metadata []string `json:"metadata,omitempty"` // resource_metadata URLs, in order
	Scopes   []string `json:"scopes,omitempty"`
	Error    string   `json:"error,omitempty"`

	Unknown jsontext.Value `json:",embed"` // what a later version has stored
}

const maxMetadataURLs = 4

// authParam matches name=value, quoted or not, or else a bare word, which
// begins a scheme. Servers bend the grammar too much for a strict parser.
var authParam = regexp.MustCompile(`([^\s,;="]+)(?:\s*(=)\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?`)

var quotedPair = regexp.MustCompile(`\\(.)`)

// ParseChallenge reads every challenge in a reply's headers.
func ParseChallenge(h http.Header) Challenge {
	lines := h.Values("WWW-Authenticate")
	if len(lines) == 0 {
		lines = h.Values("X-Amzn-Remapped-WWW-Authenticate") // AWS API Gateway renames it
	}
	var c Challenge
	for _, line := range lines {
		bearer := true
		for _, m := range authParam.FindAllStringSubmatch(line, 64) {
			name, value := strings.ToLower(m[1]), strings.TrimSpace(quotedPair.ReplaceAllString(m[3], "$1")+strings.Trim(m[4], "';"))
			switch {
			case m[2] == "":
				bearer = !slices.Contains([]string{"basic", "digest", "dpop", "negotiate"}, name)
			case name == "resource_metadata" && value != "" && len(c.Metadata) < maxMetadataURLs:
				c.Metadata = append(c.Metadata, value)
			case name == "scope" && bearer && c.Scopes == nil:
				c.Scopes = SplitScopes(value)
			case name == "error" && bearer && c.Error == "":
				c.Error = strings.ToLower(value)
			}
		}
	}
	return c
}

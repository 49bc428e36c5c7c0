package upstream

import (
	"fmt"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// OtherPrefix reports whether a path ends in one of the gateway's routes but
// has another prefix than the public URL, and returns that prefix.
func (c *Catalog) OtherPrefix(path string) (prefix string, found bool) {
	path = strings.TrimSuffix(path, "/")
	prefix, _, found = strings.Cut(path, RoutePath)
	if !found {
		prefix, found = strings.CutSuffix(path, strings.TrimSuffix(RoutePath, "/"))
	}
	if i := strings.LastIndex(path, MCPPath); !found && i >= 0 {
		prefix = path[:i]
		_, found = c.Find(path[i+len(MCPPath):])
	}
	return prefix, found && prefix != c.Prefix && !strings.Contains(prefix, "/.well-known/")
}

// ExplainPrefix says what to do about a request that came under another prefix.
func (c *Catalog) ExplainPrefix(prefix string) string {
	advice := fmt.Sprintf("This URL is not below the gateway's public_url, %s, where all its links lead.", c.PublicURL)
	if stripped, ok := strings.CutSuffix(c.Prefix, prefix); ok {
		advice += fmt.Sprintf(" If a proxy in front of Caddy strips %s, the operator has to put `rewrite * %s{uri}` before mcp_oauth.", stripped, c.Prefix)
	}
	return advice + fmt.Sprintf(" If the gateway is meant to be here, the operator has to set public_url to %s.", c.Origin+oauth.Printable(prefix))
}

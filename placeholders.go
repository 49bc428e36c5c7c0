package mcpoauth

import (
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// These are the placeholders for access logs. They cost nothing until they are read.
const placeholderPrefix = "http.mcp_oauth."

// placeholder returns those placeholders that every route sets.
func placeholder(key string, about telemetry.Subject) (any, bool) {
	switch key {
	case placeholderPrefix + "actor":
		return about.Actor, true
	case placeholderPrefix + "tenant":
		return about.Tenant, true
	case placeholderPrefix + "server":
		return about.Server, true
	case placeholderPrefix + "account":
		return about.Account, true
	}
	return nil, false
}

// placeholder adds those that only an MCP request has.
func (x *mcpCall) placeholder(key string) (any, bool) {
	switch key {
	case placeholderPrefix + "method":
		return oauth.Printable(x.message().Method), true
	case placeholderPrefix + "tool":
		if m := x.message(); m.Method == "tools/call" {
			return oauth.Printable(m.Name), true
		}
		return "", true
	}
	return placeholder(key, x.subject())
}

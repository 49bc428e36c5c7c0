// Command caddy is the Caddy under test: the standard modules, mcp_oauth, a Redis
// storage and the doubles of the published storage plugins.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddymcpoauth/caddy-mcp-oauth"
	_ "github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/redisstore"
	_ "github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/plugins"
)

func main() { caddycmd.Main() }

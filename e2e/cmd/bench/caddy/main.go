// Command caddy is the Caddy that the benchmark measures: the one under test, with a storage that
// counts, delays and fails calls, and one that lives in memory.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddymcpoauth/caddy-mcp-oauth"
	_ "github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/redisstore"
)

func main() { caddycmd.Main() }

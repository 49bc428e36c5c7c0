#!/usr/bin/env bash
# Builds Caddy with this module by xcaddy, then runs example.Caddyfile on that
# binary: login, tool call, refresh, restart and disconnect. Needs Go and curl.
set -euo pipefail
cd "$(dirname "$0")"

work=$(mktemp -d)
testbed_pid='' caddy_pid=''
clean_up() {
	local status=$?
	for pid in $caddy_pid $testbed_pid; do
		kill "$pid" 2>/dev/null || true
	done
	wait
	if ((status != 0)); then
		tail -n 30 "$work"/*.log >&2 || true
	fi
	rm -rf "$work"
}
trap clean_up EXIT

# expect WHAT TEXT COMMAND... runs the command and wants TEXT in its output.
expect() {
	local what=$1 want=$2 got
	if got=$("${@:3}") && [[ $got == *"$want"* ]]; then
		echo "ok    $what"
	else
		echo "FAIL  $what: want $want in: $got" >&2
		exit 1
	fi
}

http() { curl --silent --show-error --noproxy '*' --max-time 60 "$@"; }
as_alice() { http --user "alice:$password" --cookie "$work/cookies" --cookie-jar "$work/cookies" "$@"; }
connections() { as_alice --header 'Accept: application/json' "$PUBLIC_URL/oauth/mcp/"; }
status_of() { "$@" --output /dev/null --write-out '%{http_code}'; }
redirect_of() { "$@" --output /dev/null --write-out '%{redirect_url}'; }
call_tool() {
	"$@" "$PUBLIC_URL/mcp/demo" \
		--header 'Content-Type: application/json' --header 'Accept: application/json, text/event-stream' \
		--data '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"whoami"}}'
}

start_caddy() {
	XDG_DATA_HOME=$work/data XDG_CONFIG_HOME=$work/config \
		"$work/caddy" run --config "$work/Caddyfile" >>"$work/caddy.log" 2>&1 &
	caddy_pid=$!
	http --retry 30 --retry-delay 1 --retry-connrefused --output /dev/null "$PUBLIC_URL/" 2>>"$work/start.log"
}

echo "Building Caddy with xcaddy"
# With xcaddy's own flags (-trimpath, no cgo) nothing in Go's build cache would fit.
CGO_ENABLED=$(go env CGO_ENABLED) XCADDY_GO_BUILD_FLAGS=${XCADDY_GO_BUILD_FLAGS--buildvcs=false} \
	go run github.com/caddyserver/xcaddy/cmd/xcaddy@v0.4.5 build \
	"$(go list -m -f '{{.Version}}' github.com/caddyserver/caddy/v2)" \
	--with "$(go list -m)@v0.0.0=." --output "$work/caddy" >"$work/xcaddy.log" 2>&1
rm "$work/xcaddy.log"
expect "the module is built in" http.handlers.mcp_oauth "$work/caddy" list-modules

go build -o "$work/testbed" ./internal/testbed/serve
mkfifo "$work/addresses"
"$work/testbed" >"$work/addresses" &
testbed_pid=$!
read -r MCP_SERVER_URL provider port <"$work/addresses"

password=$("$work/caddy" mcp-oauth keygen)
ALICE_PASSWORD_HASH_FILE=$work/alice.hash MCP_OAUTH_KEY_FILE=$work/mcp-oauth.keys
"$work/caddy" hash-password --plaintext "$password" >"$ALICE_PASSWORD_HASH_FILE"
"$work/caddy" mcp-oauth keygen >"$MCP_OAUTH_KEY_FILE"
PUBLIC_URL=http://127.0.0.1:$port
export ALICE_PASSWORD_HASH_FILE MCP_OAUTH_KEY_FILE MCP_SERVER_URL PUBLIC_URL
printf '{\n\tadmin off\n}\n\nimport "%s"\n' "$PWD/example.Caddyfile" >"$work/Caddyfile"
start_caddy

link=$PUBLIC_URL/oauth/mcp/connect/demo
account='"text":"alice-at-provider"'
expect "a stranger is asked to sign in" 401 call_tool status_of http
expect "a call before the login gets the link" "$link" call_tool as_alice

authorize=$(redirect_of as_alice "$link")
callback=$(redirect_of http --header 'X-Provider-User: alice-at-provider' "$authorize")
expect "login" 303 status_of as_alice "$callback"
expect "the status is connected" '"status":"connected"' connections
expect "tool call" "$account" call_tool as_alice

http "$provider/expire"
expect "tool call after the token expired" "$account" call_tool as_alice
expect "one refresh" '"Refreshes":1,' http "$provider/counts"

kill "$caddy_pid"
wait "$caddy_pid"
start_caddy
expect "tool call after a restart" "$account" call_tool as_alice
http "$provider/expire"
expect "the rotated refresh token was kept" "$account" call_tool as_alice
expect "one login and two refreshes in all" '"Exchanges":1,"Refreshes":2,' http "$provider/counts"

expect "disconnect" 204 status_of as_alice --request POST "$PUBLIC_URL/oauth/mcp/disconnect/demo"
expect "the status is disconnected" '"status":"disconnected"' connections
expect "a call after it gets the link" "$link" call_tool as_alice
echo PASS

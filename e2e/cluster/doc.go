// Package cluster tests several real Caddy processes that share one storage, against a provider
// that rotates refresh tokens and revokes the grant when a spent one comes back.
//
// By default every test runs on file storage and on a Redis server that it starts. That needs
// Linux and redis-server. From the e2e directory:
//
//	go test -count=1 ./cluster
//
// The long soak is the same test as the short one. It prints its figures:
//
//	go test -count=1 -v -run Soak ./cluster -rotations 1000 -seed 2
//
// # Qualifying your own backend
//
// Build a Caddy with mcp_oauth and your storage module, and describe the backend:
//
//	export MCP_OAUTH_CADDY=/path/to/caddy
//	export MCP_OAUTH_STORAGE='storage postgres {
//		connection_string postgres://127.0.0.1/scratch
//	}'
//	export MCP_OAUTH_STORAGE_STOP='systemctl stop postgresql'
//	export MCP_OAUTH_STORAGE_START='systemctl start postgresql'
//	export MCP_OAUTH_STORAGE_KEYS='psql -At scratch -c "select key from certmagic_data"'
//	go test -count=1 -timeout 30m ./cluster
//
// MCP_OAUTH_STORAGE is the storage option of a Caddyfile. Give it a store that nothing else uses:
// the tests interrupt it and leave records in it. They then run one at a time, for about
// ten minutes.
//
// STOP and START are shell commands that take the backend away and bring it back with its data.
// Without them, add -skip Outage. KEYS is a shell command that prints the names of the backend's
// keys, and of any locks that it keeps elsewhere. Without it, storage is not checked for leftovers.
package cluster

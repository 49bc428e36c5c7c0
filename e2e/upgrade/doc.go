// Package upgrade tests that the current code can take over from the released version, and run
// beside it in a cluster. Both are real Caddy processes, and the tests rely only on documented
// behaviour.
//
// The released binary is built from git history, once per run. That needs Linux, git, tar and a
// clone with full history; the cluster tests also need redis-server. From the e2e directory:
//
//	go test -count=1 ./upgrade
//
// The constant releasedCommit names the released version. MCP_OAUTH_CADDY names a Caddy to test in
// place of cmd/caddy.
//
// A subtest's name says which version takes over from which:
//
//	restart                    One node restarts from the current binary.
//	restart_with_tenant        The same, in a config that sets tenant.
//	file/released_to_current   Two nodes share files, and requests move to the current one.
//	file/current_to_released   The reverse: a load balancer may send any request to either node.
//	redis/...                  The same two, on Redis.
package upgrade

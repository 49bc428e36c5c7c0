// Package integration tests the gateway through real Caddy processes, against
// the provider, server and browser of internal/testbed. It needs only Go.
package integration

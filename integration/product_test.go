package integration

import (
	"net/http"
	"time"
)

// What the tests expect of the product's names and limits.
const (
	adminPath   = "/mcp-oauth/"
	storageRoot = "mcp_oauth/v1"
	bellKey     = storageRoot + "/bell"

	eventStream   = "text/event-stream"
	sessionHeader = "Mcp-Session-Id"

	maxForm    = 64 << 10
	maxRepairs = 3

	repairWindow     = 10 * time.Minute
	revokeTimeout    = 5 * time.Second
	progressInterval = time.Second

	// After this many failed discoveries in a row, a failure is remembered for this long.
	freeFailures        = 3
	failedDiscoveryLife = 2 * time.Second
)

var mcpMethods = []string{http.MethodGet, http.MethodPost, http.MethodDelete}

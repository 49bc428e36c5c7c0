package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// server is an official MCP server, which itself asks for no sign-in, and one call that it answers.
type server struct {
	addr, path string
	call       *mcp.CallToolParams
	answer     string
}

func startGoServer(t *testing.T, stateless bool) server {
	t.Helper()
	addr := rig.Addr()
	rig.Start(t, addr, nil, rig.EverythingServerBinary(t), "-http="+addr, fmt.Sprint("-stateless=", stateless))
	return server{addr, "/mcp", &mcp.CallToolParams{Name: "test_simple_text"}, "This is a simple text response for testing."}
}

// startTypeScriptServer runs server-everything on "streamableHttp" at /mcp, or on "sse" at /sse.
func startTypeScriptServer(t *testing.T, transport, path string) server {
	t.Helper()
	addr := rig.Addr()
	startScript(t, addr, nil, "node_modules/@modelcontextprotocol/server-everything/dist/index.js", transport)
	return server{addr, path, &mcp.CallToolParams{Name: "echo", Arguments: map[string]string{"message": "hi"}}, "Echo: hi"}
}

// upstream is a server behind the Go SDK's token check, which wants the scope "read".
type upstream struct {
	server
	url        string
	needsWrite atomic.Bool  // whether a tool call also wants the scope "write"
	caller     atomic.Value // whose token the last tool call carried
}

func protect(t *testing.T, s server, p provider) *upstream {
	mux := http.NewServeMux()
	front := serve(t, httptest.NewServer(mux))
	u := &upstream{server: s, url: front + s.path}

	metadataPath := "/.well-known/oauth-protected-resource" + s.path
	mux.Handle(metadataPath, auth.ProtectedResourceMetadataHandler(&oauthex.ProtectedResourceMetadata{
		Resource: u.url, AuthorizationServers: []string{p.issuer},
	}))
	require := func(scope string, next http.Handler) http.Handler {
		options := &auth.RequireBearerTokenOptions{ResourceMetadataURL: front + metadataPath, Scopes: []string{scope}}
		return auth.RequireBearerToken(p.verifier(u.url), options)(next)
	}
	pass := relay(func() string { return s.addr })
	mux.Handle("/", require("read", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next := pass
		if bytes.Contains(peekBody(r), []byte(`"tools/call"`)) {
			u.caller.Store(auth.TokenInfoFromContext(r.Context()).UserID)
			if u.needsWrite.Load() {
				next = require("write", pass)
			}
		}
		next.ServeHTTP(w, r)
	})))
	return u
}

// setting is the server's block. An OpenID provider grants offline_access only with prompt=consent.
func (u *upstream) setting() string {
	return fmt.Sprintf("server tools %s {\nauthorize_params prompt consent\n}\n", u.url)
}

// expectCall checks that the client's tool call is answered, and was made with the person's token.
func (u *upstream) expectCall(t *testing.T, c client, name string) {
	t.Helper()
	u.caller.Store("")
	answer, err := c(u.call)
	if err != nil || answer != u.answer {
		t.Fatalf("%s got %q, %v; want %q", name, answer, err, u.answer)
	}
	if caller := u.caller.Load(); caller != name {
		t.Fatalf("%s's call carried the token of %q", name, caller)
	}
}

// serve ends a test server with the test, open streams included, and returns its URL.
func serve(t *testing.T, s *httptest.Server) string {
	t.Cleanup(func() { _ = s.Config.Close() })
	return s.URL
}

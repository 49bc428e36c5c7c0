package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// The official clients. The TypeScript ones are named after their npm packages.
var (
	streamableClients = []string{"go", "sdk", "client"}
	sseClients        = []string{"go-sse", "sdk-sse"}
)

// client calls a tool and returns its text. It connects on first use and then keeps its session.
type client func(*mcp.CallToolParams) (string, error)

// application is what a client is given. Without an Authorization header it signs in by OAuth.
type application struct {
	url           string
	authorization string
	open          func(url, until string) (string, error) // the person's browser
	certificate   *rig.Certificate                        // the gateway's, if it has one
}

func (a application) start(t *testing.T, kind string) client {
	t.Helper()
	mux := http.NewServeMux()
	home := serve(t, httptest.NewServer(mux))
	redirect := home + "/callback"
	mux.HandleFunc("/callback", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "Signed in.") })
	if kind == "go" || kind == "go-sse" {
		return a.goClient(t, kind, redirect)
	}

	mux.HandleFunc("/open", func(w http.ResponseWriter, r *http.Request) {
		end, err := a.open(string(peekBody(r)), redirect)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_, _ = io.WriteString(w, end)
	})
	env := []string{"KIND=" + kind, "MCP_URL=" + a.url, "AUTHORIZATION=" + a.authorization, "REDIRECT_URL=" + redirect, "OPEN_URL=" + home + "/open"}
	if a.certificate != nil {
		env = append(env, "NODE_EXTRA_CA_CERTS="+a.certificate.File)
	}
	addr := rig.Addr()
	startScript(t, addr, env, "js/client.js")
	return func(call *mcp.CallToolParams) (string, error) { return ask[string]("http://"+addr, call) }
}

func (a application) goClient(t *testing.T, kind, redirect string) client {
	httpClient := &http.Client{Transport: testbed.Loopback}
	if a.certificate != nil {
		httpClient.Transport = a.certificate.Transport()
	}
	streamable := &mcp.StreamableClientTransport{Endpoint: a.url, HTTPClient: httpClient}
	if a.authorization != "" {
		httpClient.Transport = a
	} else {
		handler, err := auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
			DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{
				Metadata: &oauthex.ClientRegistrationMetadata{ClientName: "Go client", RedirectURIs: []string{redirect}},
			},
			AuthorizationCodeFetcher: func(_ context.Context, args *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
				return authorizationResult(a.open(args.URL, redirect))
			},
			Client: httpClient,
		})
		rig.Check(t, err)
		streamable.OAuthHandler = handler
	}
	var transport mcp.Transport = streamable
	if kind == "go-sse" {
		transport = &mcp.SSEClientTransport{Endpoint: a.url, HTTPClient: httpClient}
	}

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	var session *mcp.ClientSession
	return func(call *mcp.CallToolParams) (string, error) {
		if session == nil {
			opened, err := newGoClient().Connect(ctx, transport, nil)
			if err != nil {
				return "", err
			}
			t.Cleanup(func() { _ = opened.Close() })
			session = opened
		}
		params := *call // the SDK adds to _meta
		result, err := session.CallTool(ctx, &params)
		if err != nil {
			return "", err
		}
		return result.Content[0].(*mcp.TextContent).Text, nil
	}
}

// RoundTrip adds the application's Authorization header.
func (a application) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", a.authorization)
	return testbed.Loopback.RoundTrip(r)
}

// newGoClient declares no roots, which server-everything would ask for at a time of its own.
func newGoClient() *mcp.Client {
	return mcp.NewClient(&mcp.Implementation{Name: "e2e", Version: "1"}, &mcp.ClientOptions{Capabilities: &mcp.ClientCapabilities{}})
}

func authorizationResult(callback string, err error) (*auth.AuthorizationResult, error) {
	if err != nil {
		return nil, err
	}
	parsed, err := url.Parse(callback)
	if err != nil {
		return nil, err
	}
	reply := parsed.Query()
	if reply.Has("error") {
		return nil, fmt.Errorf("authorization refused: %v", reply)
	}
	return &auth.AuthorizationResult{Code: reply.Get("code"), State: reply.Get("state"), Iss: reply.Get("iss")}, nil
}

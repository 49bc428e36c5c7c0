// Package transport builds the gateway's outbound HTTP from a transport
// setting, which has the options of reverse_proxy's http transport.
package transport

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// ForServer returns the transport for an MCP server's own requests, and the
// client for its OAuth requests, which may go to the trusted private hosts too.
func ForServer(ctx caddy.Context, config json.RawMessage, server *url.URL, trusted []string) (http.RoundTripper, *oauth.HTTPClient, error) {
	direct, err := load(ctx, config, false)
	if err != nil {
		return nil, nil, err
	}
	client, err := NewClient(ctx, config, append([]string{server.Hostname()}, trusted...))
	if err != nil {
		return nil, nil, err
	}
	client.Direct, client.DirectHost = direct, server.Host
	return direct, client, nil
}

// NewClient returns a client that reaches no private host but the trusted ones.
func NewClient(ctx caddy.Context, config json.RawMessage, trusted []string) (*oauth.HTTPClient, error) {
	t, err := load(ctx, config, true)
	if err != nil {
		return nil, err
	}
	client, err := oauth.NewHTTPClient(t.Transport, trusted)
	if err != nil {
		return nil, fmt.Errorf("allow_private_hosts: %w", err)
	}
	if t.Resolver != nil && len(t.Resolver.Addresses) > 0 {
		client.Resolver = resolverAt(t.Resolver.Addresses)
	}
	client.Prepare = withReplacer
	return client, nil
}

// withReplacer lets a transport expand placeholders, such as in a proxy's URL.
// OAuth requests may outlive their caller, so they cannot use the caller's.
func withReplacer(ctx context.Context) context.Context {
	return context.WithValue(ctx, caddy.ReplacerCtxKey, caddy.NewReplacer())
}

// resolverAt looks names up at the servers of the `resolvers` option. The transport
// has a resolver for them too, but does not export it.
func resolverAt(servers []string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		server, _ := caddy.ParseNetworkAddressWithDefaults(servers[rand.IntN(len(servers))], "udp", 53)
		return new(net.Dialer).DialContext(ctx, server.Network, server.JoinHostPort(0))
	}}
}

// load makes reverse_proxy's http transport, with defaults that suit
// one busy upstream across the internet. For other hosts than the MCP server,
// it drops what can only describe that server.
func load(ctx caddy.Context, config json.RawMessage, otherHosts bool) (*reverseproxy.HTTPTransport, error) {
	var settings struct {
		Protocol string `json:"protocol,omitempty"`
		reverseproxy.HTTPTransport
	}
	if config != nil {
		if err := caddy.StrictUnmarshalJSON(config, &settings); err != nil {
			return nil, fmt.Errorf("transport: only `transport http` and its options are supported: %w", err)
		}
	}
	t := &settings.HTTPTransport
	if cmp.Or(settings.Protocol, "http") != "http" || t.ProxyProtocol != "" {
		return nil, fmt.Errorf("transport: only `transport http` is supported, without proxy_protocol")
	}
	if otherHosts && t.TLS != nil {
		t.TLS.ServerName = ""
	}
	if otherHosts && !slices.Equal(t.Versions, []string{"1.1"}) {
		t.Versions = nil
	}
	t.KeepAlive = cmp.Or(t.KeepAlive, new(reverseproxy.KeepAlive))
	t.KeepAlive.MaxIdleConnsPerHost = cmp.Or(t.KeepAlive.MaxIdleConnsPerHost, 1024)
	t.DialTimeout = cmp.Or(t.DialTimeout, caddy.Duration(10*time.Second))
	t.MaxResponseHeaderSize = cmp.Or(t.MaxResponseHeaderSize, 256<<10)
	t.Compression = new(false) // the caller negotiates that
	// Caddy keeps every module that it loads for as long as one request of the config
	// is left. So the transport is not loaded as a module, but provisioned and cleaned up here.
	if err := t.Provision(ctx); err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = t.Cleanup() }) // it only closes connections
	t.Transport.TLSHandshakeTimeout = cmp.Or(t.Transport.TLSHandshakeTimeout, 10*time.Second)
	t.Transport.OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
		if resp.StatusCode != http.StatusOK { // or its words would pass for the server's
			return fmt.Errorf("the proxy answers with status %d", resp.StatusCode)
		}
		return nil
	}
	return t, nil
}

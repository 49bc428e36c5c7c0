package mcpoauth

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

func (s *Server) provisionTransport(ctx caddy.Context) error {
	config := s.TransportRaw
	s.TransportRaw = nil // trace logs print exported fields, and a proxy URL may hold a password
	direct, err := loadTransport(ctx, config, false)
	if err != nil {
		return err
	}
	s.transport = direct
	trusted := append([]string{s.endpoint.Hostname()}, s.AllowPrivateHosts...)
	if issuer, err := url.Parse(s.Issuer); err == nil && s.Issuer != "" {
		trusted = append(trusted, issuer.Hostname())
	}
	if s.guard, err = loadGuard(ctx, config, trusted); err != nil {
		return err
	}
	s.guard.Direct, s.guard.DirectHost = direct, s.endpoint.Host
	return nil
}

// loadGuard makes a transport of its own, whose connections are all checked.
func loadGuard(ctx caddy.Context, config json.RawMessage, trusted []string) (*oauth.HTTPClient, error) {
	t, err := loadTransport(ctx, config, true)
	if err != nil {
		return nil, err
	}
	guard, err := oauth.NewHTTPClient(t.Transport, trusted)
	if err != nil {
		return nil, fmt.Errorf("allow_private_hosts: %w", err)
	}
	if t.Resolver != nil && len(t.Resolver.Addresses) > 0 {
		guard.Resolver = resolverAt(t.Resolver.Addresses)
	}
	return guard, nil
}

// resolverAt asks the transport's `resolvers`, which it has checked but keeps to itself.
func resolverAt(servers []string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		server, _ := caddy.ParseNetworkAddressWithDefaults(servers[rand.IntN(len(servers))], "udp", 53)
		return new(net.Dialer).DialContext(ctx, server.Network, server.JoinHostPort(0))
	}}
}

// loadTransport loads reverse_proxy's http transport, with defaults that suit
// one busy upstream across the internet. For other hosts than the MCP server,
// it drops what can only describe that server.
func loadTransport(ctx caddy.Context, config json.RawMessage, otherHosts bool) (*reverseproxy.HTTPTransport, error) {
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
	config, err := json.Marshal(t)
	if err != nil {
		return nil, err
	}
	module, err := ctx.LoadModuleByID("http.reverse_proxy.transport.http", config)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	t = module.(*reverseproxy.HTTPTransport)
	t.Transport.TLSHandshakeTimeout = cmp.Or(t.Transport.TLSHandshakeTimeout, 10*time.Second)
	t.Transport.OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
		if resp.StatusCode != http.StatusOK { // or its words would pass for the server's
			return fmt.Errorf("the proxy answers with status %d", resp.StatusCode)
		}
		return nil
	}
	return t, nil
}

// background is the context of OAuth requests that outlive their caller. A
// transport may look in it for placeholders, such as a proxy's URL.
func background() context.Context {
	return context.WithValue(context.Background(), caddy.ReplacerCtxKey, caddy.NewReplacer())
}

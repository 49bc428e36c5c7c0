package oauth

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// HTTPClient sends requests to URLs that strangers chose. It keeps them off plain
// HTTP, and off private addresses other than the allowed ones.
type HTTPClient struct {
	transport *http.Transport
	names     []string // exact, or "*.suffix"
	ranges    []netip.Prefix

	// Direct, if set, carries the requests for DirectHost, which is trusted.
	Direct     http.RoundTripper
	DirectHost string

	// TokenParams are further parameters for every token request.
	TokenParams map[string]string

	// Resolver looks up the names that are checked; nil is the system's.
	Resolver *net.Resolver

	// Prepare, if set, adds to each request's context what the transports look for there.
	Prepare func(context.Context) context.Context
}

var hostPattern = regexp.MustCompile(`^(\*\.)?[\w-][\w.-]*$`)

// NewHTTPClient takes over the dialling of transport. Each allowed entry is a host
// name, "*.suffix", an address or a CIDR range.
func NewHTTPClient(transport *http.Transport, allowed []string) (*HTTPClient, error) {
	hc := &HTTPClient{transport: transport}
	for _, entry := range allowed {
		entry = strings.ToLower(entry)
		if host, _, err := net.SplitHostPort(entry); err == nil && !strings.Contains(entry, "/") {
			entry = host
		}
		if addr, err := netip.ParseAddr(strings.Trim(entry, "[]")); err == nil {
			hc.ranges = append(hc.ranges, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		} else if prefix, err := netip.ParsePrefix(entry); err == nil {
			hc.ranges = append(hc.ranges, prefix)
		} else if !hostPattern.MatchString(entry) {
			return nil, errors.New("each entry must be a host name, *.suffix, an address or a CIDR range")
		}
		hc.names = append(hc.names, strings.TrimSuffix(entry, "."))
	}
	if slices.ContainsFunc(hc.names, IsLocalhost) {
		hc.names = append(hc.names, localhostNames...)
	}
	dial := transport.DialContext
	transport.DialTLSContext = nil // it would dial unchecked
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		host, port, _ := net.SplitHostPort(address)
		if ctx.Value(viaProxy{}) != nil || hc.allowsName(host) {
			return dial(ctx, network, address)
		}
		// Dial the addresses that were checked: a second look-up could differ.
		addrs, err := hc.resolve(ctx, host)
		for i, addr := range addrs {
			patience := fetchTimeout
			if i < len(addrs)-1 {
				patience /= 4 // a dead address must leave time for the next
			}
			attempt, cancel := context.WithTimeout(ctx, patience)
			var conn net.Conn
			conn, err = dial(attempt, network, net.JoinHostPort(addr.String(), port))
			if cancel(); err == nil {
				return conn, nil
			}
		}
		return nil, err
	}
	return hc, nil
}

// viaProxy marks a request whose connection goes to the operator's proxy.
type viaProxy struct{}

func (hc *HTTPClient) roundTrip(req *http.Request) (*http.Response, error) {
	if _, err := ParseURL(req.URL.String()); err != nil {
		return nil, refused("%s %v", Redact(req.URL.String()), err)
	}
	if hc.Prepare != nil {
		req = req.WithContext(hc.Prepare(req.Context()))
	}
	if hc.Direct != nil && strings.EqualFold(req.URL.Host, hc.DirectHost) {
		return hc.Direct.RoundTrip(req)
	}
	if hc.transport.Proxy != nil {
		proxy, err := hc.transport.Proxy(req)
		if err != nil {
			return nil, errors.New("the proxy setting is not usable")
		}
		if proxy != nil {
			// The proxy dials, and judges the names that only it can resolve.
			if err := hc.checkHost(req.Context(), req.URL.Hostname()); err != nil {
				return nil, err
			}
			req = req.WithContext(context.WithValue(req.Context(), viaProxy{}, true))
		}
	}
	return hc.transport.RoundTrip(req)
}

func (hc *HTTPClient) allowsName(host string) bool {
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	return slices.ContainsFunc(hc.names, func(name string) bool {
		return name == host || name[0] == '*' && strings.HasSuffix(host, name[1:])
	})
}

// checkHost refuses a host that is known to be off limits, without dialling it.
func (hc *HTTPClient) checkHost(ctx context.Context, host string) error {
	if hc.allowsName(host) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout/4) // behind a proxy, DNS may never answer
	defer cancel()
	if _, err := hc.resolve(ctx, host); Is(err, Refused) {
		return err
	}
	return nil
}

// resolve returns host's addresses, unless one of them is off limits.
func (hc *HTTPClient) resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	addrs, err := hc.Resolver.LookupNetIP(ctx, "ip", host)
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
		if !IsPublic(addrs[i]) && !within(hc.ranges, addrs[i]) {
			return nil, refused("%[1]s is at a private address; if it is yours, add `allow_private_hosts %[1]s`", Redact(host)).fixedBy("allow_private_hosts", host)
		}
	}
	return addrs, err
}

// reserved lists what netip calls global unicast but the internet does not route.
var reserved = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("240.0.0.0/4"),
	netip.MustParsePrefix("::/96"),
	netip.MustParsePrefix("64:ff9b:1::/48"),
	netip.MustParsePrefix("2001::/32"),
	netip.MustParsePrefix("2002::/16"),
	netip.MustParsePrefix("fec0::/10"),
}

var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// IsPublic reports whether addr is on the open internet.
func IsPublic(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	if nat64.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr.IsGlobalUnicast() && !addr.IsPrivate() && !within(reserved, addr)
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

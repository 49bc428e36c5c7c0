// Package oauth is the client side of MCP authorization: discovery,
// registration, the authorization request and token calls. It keeps no state.
package oauth

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

// UserAgent is sent on every request: firewalls block library defaults.
const UserAgent = "mcp_oauth (Caddy)"

const (
	maxReply     = 1 << 20
	probeTimeout = 5 * time.Second
	fetchTimeout = 10 * time.Second

	// redeemTimeout ends while the browser still waits to be told.
	redeemTimeout = 45 * time.Second

	// TokenTimeout is long because giving up on a refresh may lose the grant.
	TokenTimeout = 60 * time.Second
)

// Reply is a whole, bounded HTTP reply.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
}

// Get fetches a JSON document.
func (hc *HTTPClient) Get(ctx context.Context, target string) (Reply, error) {
	return hc.fetch(ctx, http.MethodGet, target, "", "application/json")
}

func (hc *HTTPClient) fetch(ctx context.Context, method, target, jsonBody, accept string) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	req, err := newRequest(ctx, method, target, "application/json", jsonBody)
	if err != nil {
		return Reply{}, err
	}
	req.Header.Set("Accept", accept)
	return hc.do(req)
}

func newRequest(ctx context.Context, method, target, contentType, body string) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, method, target, strings.NewReader(body))
	if err != nil {
		return nil, refused("%s is not a URL", Redact(target))
	}
	if body != "" {
		req.Header.Set("Content-Type", contentType)
	}
	req.Header.Set("Accept", "application/json")
	req.Header.Set("User-Agent", UserAgent)
	return req, nil
}

// do sends one request and follows no redirect.
func (hc *HTTPClient) do(req *http.Request) (Reply, error) {
	where := Redact(req.URL.String())
	resp, err := hc.roundTrip(req)
	if err != nil {
		if e, ok := errors.AsType[*Error](err); ok {
			return Reply{}, e
		}
		e := outage("%s cannot be reached: %s", where, NetworkCause(err))
		if dns, ok := errors.AsType[*net.DNSError](err); ok {
			e.noSuchHost = dns.IsNotFound
		}
		return Reply{}, e
	}
	defer resp.Body.Close()
	reply := Reply{Status: resp.StatusCode, Header: resp.Header}
	if reply.is("text/event-stream") {
		return reply, nil // it may never end
	}
	if reply.Body, err = io.ReadAll(io.LimitReader(resp.Body, maxReply+1)); err != nil {
		return Reply{}, outage("%s broke off its reply: %s", where, NetworkCause(err))
	}
	if len(reply.Body) > maxReply {
		return Reply{}, refused("the reply from %s is larger than the limit of 1 MiB", where)
	}
	return reply, nil
}

// OK reports a 2xx status.
func (r Reply) OK() bool { return r.Status/100 == 2 }

func (r Reply) is(mediaType string) bool {
	return strings.HasPrefix(strings.ToLower(r.Header.Get("Content-Type")), mediaType)
}

// unavailable reports a status that says nothing about the request.
func (r Reply) unavailable() bool {
	return r.Status >= 500 || r.Status == http.StatusTooManyRequests || r.Status == http.StatusRequestTimeout
}

func (r Reply) retryAfter() time.Duration {
	value := r.Header.Get("Retry-After")
	if at, err := http.ParseTime(value); err == nil {
		return time.Until(at)
	}
	seconds, _ := strconv.ParseUint(value, 10, 16)
	return time.Duration(seconds) * time.Second
}

// Describe names the status, and never quotes the body.
func (r Reply) Describe() string {
	switch {
	case r.Status == http.StatusForbidden && r.is("text/html"), r.Header.Get("Cf-Mitigated") != "":
		return fmt.Sprintf("status %d with an HTML page, probably a firewall block", r.Status)
	case r.Status/100 == 3:
		return fmt.Sprintf("status %d, a redirect to %s, which is not followed", r.Status, Redact(r.Header.Get("Location")))
	}
	return fmt.Sprintf("status %d", r.Status)
}

// Pasted into a config, a stranger's braces would be placeholders for secrets.
var defuser = strings.NewReplacer("{", "%7B", "}", "%7D", "`", "%60")

// Redact makes a URL fit to show: queries and passwords may hold secrets.
func Redact(raw string) string {
	raw, _, hadQuery := strings.Cut(raw, "?")
	if u, err := url.Parse(raw); err == nil && (u.User != nil || u.Fragment != "") {
		u.User, u.Fragment = nil, ""
		raw = u.String()
	}
	if hadQuery {
		raw += "?…"
	}
	return Printable(defuser.Replace(raw))
}

package testbed

import (
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"time"
)

// loopbackSettings reach this machine only, so a wrong link in a test goes nowhere.
// That is also why they can accept any certificate.
var loopbackSettings = &http.Transport{
	DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		host, _, _ := net.SplitHostPort(address)
		if host != "localhost" && !net.ParseIP(host).IsLoopback() {
			return nil, fmt.Errorf("the test bed's browser stays on loopback, and %s is not", host)
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	},
	TLSClientConfig:     &tls.Config{InsecureSkipVerify: true},
	ForceAttemptHTTP2:   true,
	MaxIdleConnsPerHost: 512,
	IdleConnTimeout:     30 * time.Second,
}

// Loopback is the transport for tests. Closing an http.Transport's idle connections
// can cut off a reply that has no body, and every httptest.Server does that to the default one.
var Loopback = new(pools)

// pools keeps the connections to each host apart.
type pools struct {
	mu     sync.Mutex
	byHost map[string]*pool
}

type pool struct {
	transport *http.Transport
	waiting   sync.WaitGroup // requests, for their replies
}

func (all *pools) RoundTrip(r *http.Request) (*http.Response, error) {
	all.mu.Lock()
	if all.byHost == nil {
		all.byHost = map[string]*pool{}
	}
	p := all.byHost[r.URL.Host]
	if p == nil {
		p = &pool{transport: loopbackSettings.Clone()}
		all.byHost[r.URL.Host] = p
	}
	p.waiting.Add(1)
	all.mu.Unlock()
	defer p.waiting.Done()
	return p.transport.RoundTrip(r)
}

// CloseIdleConnections has later requests use new connections, and closes the old
// ones once they have their replies. Call it after restarting a gateway on the
// same port, or before counting goroutines.
func CloseIdleConnections() {
	Loopback.mu.Lock()
	defer Loopback.mu.Unlock()
	for _, p := range Loopback.byHost {
		go func() {
			p.waiting.Wait()
			p.transport.CloseIdleConnections()
		}()
	}
	Loopback.byHost = nil
}

// reservations are kept here so that they stay open.
var reservations sync.Map

// FreePort returns a loopback port that is free now and that no running test
// process has been given. The port lies below those that the kernel hands out, so
// no other listener or outgoing connection gets it by chance while a gateway
// starts or restarts. Like httptest, it panics if it cannot listen.
//
// Two Caddys would share a port without an error. So ports are even, and a
// process reserves one by listening on the odd port after it until it exits.
func FreePort() int {
	const first, count = 11000, 10500 // Browsers refuse some ports up to 10080.
	listen := func(port int) (net.Listener, error) { return net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)) }
	for range 1000 {
		port := first + 2*rand.IntN(count)
		reservation, err := listen(port + 1)
		if err != nil {
			continue
		}
		reservations.Store(port, reservation)
		if probe, err := listen(port); err == nil {
			_ = probe.Close()
			return port
		}
	}
	panic("no free port on loopback")
}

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

// loopback reaches this machine only, so a wrong link in a test goes nowhere.
// That is also why it can accept any certificate.
var loopback = &http.Transport{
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

// CloseIdleConnections closes what the browsers keep open. Call it after
// restarting a gateway on the same port, or before counting goroutines.
func CloseIdleConnections() { loopback.CloseIdleConnections() }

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

// Package rig runs real programs (Caddy, Redis, peers) on loopback, for tests and commands.
// It needs Linux and a working directory inside the e2e module.
//
// Functions that take a T fail it and register their own clean-up.
// Methods return errors, so that any goroutine may call them.
package rig

import (
	"log"
	"net"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// T is the part of testing.TB that the rig uses. A command gets one from Main.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	TempDir() string
}

// Main runs a command's work, cleans up (also when interrupted) and exits, with 1 on failure.
func Main(work func(T)) {
	c := &command{done: make(chan bool, 1)}
	interrupt := make(chan os.Signal, 1)
	signal.Notify(interrupt, os.Interrupt, syscall.SIGTERM)
	go func() {
		work(c)
		c.done <- true
	}()
	select {
	case c.passed = <-c.done:
	case <-interrupt:
	}
	c.mu.Lock()
	cleanups := c.cleanups
	c.mu.Unlock()
	for _, cleanup := range slices.Backward(cleanups) {
		cleanup()
	}
	if c.Failed() {
		os.Exit(1)
	}
	os.Exit(0)
}

type command struct {
	done     chan bool
	passed   bool
	mu       sync.Mutex
	cleanups []func()
}

func (*command) Helper()                         {}
func (*command) Logf(format string, args ...any) { log.Printf(format, args...) }
func (c *command) Failed() bool                  { return !c.passed }

func (c *command) Fatalf(format string, args ...any) {
	log.Printf(format, args...)
	c.done <- false
	runtime.Goexit()
}

func (c *command) Cleanup(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, f)
}

func (c *command) TempDir() string {
	dir, err := os.MkdirTemp("", "mcp-oauth-")
	Check(c, err)
	c.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Check fails t if err is not nil.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Addr returns a free "127.0.0.1:port" that no running test has been given.
func Addr() string { return "127.0.0.1:" + strconv.Itoa(testbed.FreePort()) }

// Port returns the port of an address from Addr.
func Port(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}

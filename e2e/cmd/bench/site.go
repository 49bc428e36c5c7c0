package main

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// site is the nodes of one measurement on remote storage, around a Redis of their own.
// Storage answers at once until slowDown, so that setting up is quick.
type site struct {
	*bench
	build build
	setup setup
	nodes []*proxy

	listening *http.Client

	// ctx ends with the site. Work beside the measurement ends then too, because its node is killed.
	ctx    context.Context
	beside sync.WaitGroup
}

// manager connects the shared account.
var manager = byHeader("manager")

func (b *bench) onSite(g build, measure func(*site)) {
	defer b.cleanUpFrom(len(b.cleanups))
	ctx, cancel := context.WithCancel(context.Background())
	s := &site{bench: b, build: g, ctx: ctx, listening: &http.Client{Transport: &http.Transport{ResponseHeaderTimeout: patience}}, setup: setup{
		storage: "redis " + rig.StartRedis(b).Addr,
		signIn:  true,
		extra: fmt.Sprintf("server %s %s {\nshared %s\n}\nserver %s %s",
			sharedServer, b.plain.endpoint(), manager.user, openServer, b.plain.URL+openPath),
	}}
	defer s.beside.Wait()
	defer func() {
		cancel()
		for _, p := range s.nodes {
			p.process.Kill()
		}
	}()
	measure(s)
}

// freshNode starts a process that has served nobody.
func (s *site) freshNode() *proxy {
	p := s.startGateway(s, s.build, s.setup)
	s.nodes = append(s.nodes, p)
	return p
}

// node starts one that is in use: it has seen a login, and an open stream keeps it polling the bell.
func (s *site) node() *proxy {
	p := s.freshNode()
	_, err := s.listen(p, mcpPath, s.connectNew(p, 1)[0])
	s.check(err)
	return p
}

// listen opens a stream, and returns a channel that is closed when the stream is.
func (s *site) listen(p *proxy, path string, who caller) (<-chan struct{}, error) {
	l, closed := &listeners{client: s.listening, address: p.origin() + path, who: who, events: make(chan event, 1)}, make(chan struct{})
	err := l.open(s.ctx)
	s.beside.Go(func() {
		l.readers.Wait()
		close(closed)
	})
	return closed, err
}

func (s *site) connectShared(p *proxy) {
	_, err := login(s.browser(p, manager), sharedServer)
	s.check(err)
}

// newMember is someone new, for the shared account.
func (s *site) newMember() caller { return s.newPerson().servedAs(manager.user) }

// newAnonymous is someone new, for the server with no sign-in.
func (s *site) newAnonymous() caller { return s.newPerson().servedAs(anonymous) }

// expired connects people, and returns when their tokens have run out. Their next ones last.
// If cachedAt is not nil, that node has served them meanwhile.
func (s *site) expired(p *proxy, n int, cachedAt *proxy) []caller {
	const life = time.Second
	defer s.claimLifetime(life)()
	people := s.connectNew(p, n)
	if cachedAt != nil {
		s.pass(s.newLoad(cachedAt, smallCall, 1, people...))
	}
	for seen := -1; seen != s.provider.Counts().Refreshes; time.Sleep(life) { // an early refresh begins a new life
		seen = s.provider.Counts().Refreshes
	}
	return people
}

// slowDown gives each node a pool of connections, on which every call takes delay and a share fails.
func (s *site) slowDown(delay time.Duration, failing float64) {
	for seed, p := range s.nodes {
		_, err := p.callAdmin(http.MethodPost, fmt.Sprintf("/bench/network?setting=%d,%f,%d", delay, failing, seed))
		s.check(err)
	}
}

// settle waits until the nodes have done nothing but poll for half a round, and returns their
// calls so far, with the polls apart.
func (s *site) settle() (calls, polls float64) {
	calls = -1
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(s.round / 2) {
		var sum storageCounts
		for _, p := range s.nodes {
			counts := s.storageCalls(p)
			sum.Calls, sum.Polls, sum.Busy = sum.Calls+counts.Calls-counts.Polls, sum.Polls+counts.Polls, sum.Busy+counts.Busy
		}
		if sum.Calls == calls && sum.Busy == 0 {
			return calls, polls
		}
		calls, polls = sum.Calls, sum.Polls
	}
	s.Logf("storage is still busy after %s", patience)
	return calls, polls
}

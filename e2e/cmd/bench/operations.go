package main

import (
	"fmt"
	"net/http"
)

// operation is something that a caller waits for, and what it may cost on remote storage.
type operation struct {
	name         string
	calls, trips float64
	prepare      preparation
}

// A preparation sets a site up, and returns the operation itself.
type preparation func(*site) (act func() error)

const noBudget = -1

func (w *world) operations() []operation {
	crowd := w.scaled(1000)
	return []operation{
		{"first request on a node", 5, 3, firstRequest((*site).node)},
		{"first request on a fresh process", 5, 3, firstRequest((*site).freshNode)},
		{"no sign-in, first request", 30, 14, openRequest},
		{"no sign-in, further request", 0, 0, repeated(openRequest)},
		{"not connected, first tools/call", 30, 14, refusedRequest("tools/call")},
		{"not connected, further tools/call", 0, 0, repeated(refusedRequest("tools/call"))},
		{"not connected, first initialize", 30, 14, refusedRequest("initialize")},
		{"not connected, further initialize", 0, 0, repeated(refusedRequest("initialize"))},
		{"refresh, token cached", 24, 12, refresh{cached: true}.prepare},
		{"refresh, token not cached", 24, 12, refresh{}.prepare},
		{"connect and callback", 60, 28, connection{}.prepare},
		{"connect and callback, two nodes", 60, 28, connection{twoNodes: true}.prepare},
		{"connect and callback after a refusal", 60, 28, connection{refused: true}.prepare},
		{"connect and callback after a refusal, two nodes", 60, 28, connection{refused: true, twoNodes: true}.prepare},
		{"refresh of a gateway token", 8, 4, clientRefresh},
		{"connections page, 50 servers, none connected", 200, 12, connectionsPage(50, 0)},
		{"connections page, 50 servers, all connected", 200, 12, connectionsPage(50, 50)},
		{count(crowd) + " first requests on one shared token", 50, noBudget, sharedCrowd(crowd)},
	}
}

func (s *site) request(p *proxy, w work, who caller) func() error {
	l := s.newLoad(p, w, 1, who)
	return func() error { return burst(l).err }
}

// repeated measures an operation's second time.
func repeated(prepare preparation) preparation {
	return func(s *site) func() error {
		act := prepare(s)
		s.check(act())
		return act
	}
}

func firstRequest(start func(*site) *proxy) preparation {
	return func(s *site) func() error {
		who := s.connectNew(s.freshNode(), 1)[0]
		return s.request(start(s), smallCall, who)
	}
}

func openRequest(s *site) func() error { return s.request(s.node(), openCall, s.newAnonymous()) }

func refusedRequest(method string) preparation {
	return func(s *site) func() error {
		p, who := s.node(), s.newPerson()
		return func() error { return s.refuse(p, who, method) }
	}
}

// refuse sends a request that must get the connect link.
func (s *site) refuse(p *proxy, who caller, method string) error {
	reply, err := s.browser(p, who).Call(mcpPath, method, map[string]any{"name": "read_item"})
	if err == nil && reply.ConnectURL() == "" {
		err = fmt.Errorf("want the connect link, but got %s", reply)
	}
	return err
}

type refresh struct{ cached bool }

func (r refresh) prepare(s *site) func() error {
	p := s.node()
	var cachedAt *proxy
	if r.cached {
		cachedAt = p
	}
	send := s.request(p, smallCall, s.expired(s.freshNode(), 1, cachedAt)[0])
	before := s.provider.Counts().Refreshes
	return func() error {
		err := send()
		if sent := s.provider.Counts().Refreshes - before; err == nil && sent != 1 {
			err = fmt.Errorf("an expired token took %d refreshes", sent)
		}
		return err
	}
}

type connection struct{ refused, twoNodes bool }

func (c connection) prepare(s *site) func() error {
	first, who := s.node(), s.newPerson()
	second := first
	if c.twoNodes {
		second = s.node()
	}
	if c.refused {
		s.check(s.refuse(first, who, "tools/call"))
	}
	browser := s.browser(first, who)
	return func() error {
		callback, err := browser.UntilCallback("/oauth/mcp/connect/" + serverName(0))
		if err == nil {
			_, err = visit(browser.Via(second.origin()), http.MethodGet, callback, http.StatusSeeOther)
		}
		return err
	}
}

func clientRefresh(s *site) func() error {
	_, refresh := s.signIn(s.node(), s.newPerson())
	return refresh
}

func connectionsPage(servers, connected int) preparation {
	return func(s *site) func() error {
		s.setup.servers, s.setup.extra = servers, ""
		browser := s.browser(s.node(), s.newPerson())
		s.check(inParallel(connected, func(i int) error {
			_, err := login(browser, serverName(i))
			return err
		}))
		return func() error { return showPage(browser, serverName(servers-1)) }
	}
}

func sharedCrowd(n int) preparation {
	return func(s *site) func() error {
		s.connectShared(s.freshNode())
		l := s.newLoad(s.node(), smallCall.at(sharedServer), n, several(n, s.newMember)...)
		s.check(l.connect())
		return func() error { return burst(l).err }
	}
}

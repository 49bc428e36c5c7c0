package main

import (
	"fmt"
	"time"
)

func overloadRow(b *bench) {
	scenario := func(t *table, name string, measure func(*site) sample, judge func(*contender)) {
		for _, g := range b.builds {
			c := t.add(&contender{name: g.name + ", " + name, round: func() (figures sample) {
				b.onSite(g, func(s *site) { figures = measure(s) })
				return figures
			}})
			t.then(func() { judge(c) })
		}
	}
	var waits, streams table
	slow, brisk := fmt.Sprintf(" at %g ms", ms(b.delay)), fmt.Sprintf(" at %g ms", ms(b.brisk()))

	crowd := b.scaled(2000)
	scenario(&waits, count(crowd)+" expired tokens"+slow, func(s *site) sample { return s.stampede(crowd) }, func(c *contender) {
		b.figureAtLeast(servedRate, c, 12)
		b.figureAtMost(cachedFailed, c, 0)
		b.figureAtMost(cachedSlowest, c, ms(b.delay)) // no longer than one storage call
	})
	unlucky := b.scaled(100)
	scenario(&waits, count(unlucky)+" refreshes"+brisk+", 1% of calls fail", func(s *site) sample { return s.flakyRefreshes(unlucky) }, func(c *contender) {
		b.figureAtMost(unserved, c, 0)
		b.figureAtMost(longestWait, c, 10)
	})
	open := b.scaled(1500)
	scenario(&waits, "one refresh beside an agent's "+count(open)+" calls"+slow, func(s *site) sample { return s.greedyAgent(open) }, func(c *contender) {
		b.figureAtMost(unserved, c, 0)
		b.figureAtMost(longestWait, c, 2)
		b.figureAtMost(cachedFailed, c, 0)
		b.figureAtMost(cachedP50, c, 10)
	})

	closed := func(c *contender) {
		b.figureAtMost(closeTime, c, 2)
		b.figureAtMost(wronglyOpen, c, 0)
	}
	own, shared := b.scaled(1000), b.scaled(500)
	scenario(&streams, count(own)+" streams"+slow+", a few disconnect", func(s *site) sample { return s.fewDisconnect(own) }, func(c *contender) {
		closed(c)
		b.figureAtMost(wronglyClosed, c, 0)
	})
	scenario(&streams, count(shared)+" streams on a shared account"+brisk, func(s *site) sample { return s.sharedDisconnect(shared) }, closed)

	b.interleave(1, waits.lines)
	printTable(waits.lines, servedRate, unserved, longestWait, cachedFailed, cachedP50, cachedSlowest)
	b.interleave(1, streams.lines)
	printTable(streams.lines, disconnectTime, closeTime, wronglyOpen, wronglyClosed)
	waits.judge()
	streams.judge()
}

// stampede has 200 people a second arrive, whatever the scale.
func (s *site) stampede(n int) sample {
	nodes := []*proxy{s.node(), s.node()}
	cached, people := s.cachedPeople(nodes...), s.expired(nodes[0], n, nil)
	s.slowDown(s.delay, 0)
	return s.meanwhile(cached, func() sample { return s.arrive(people, time.Duration(n)*time.Second/200, nodes...) })
}

func (s *site) flakyRefreshes(n int) sample {
	nodes := []*proxy{s.node(), s.node()}
	people := s.expired(nodes[0], n, nil)
	s.slowDown(s.brisk(), 0.01)
	return s.arrive(people, 0, nodes...)
}

// greedyAgent replaces each of its calls when it ends. The server takes a second for one.
func (s *site) greedyAgent(calls int) sample {
	p, who := s.node(), s.newAnonymous()
	cached, other := s.cachedPeople(p), s.expired(p, 1, nil)
	s.check(s.request(p, openCall, who)())
	agent := s.newLoad(p, slowOpenCall, calls, who)
	agent.pause = s.round / 10 // or refusals would make it spin
	s.check(agent.connect())
	s.slowDown(s.delay, 0)
	s.beside.Go(func() { agent.run(s.ctx, 0) })
	return s.meanwhile(cached, func() sample {
		time.Sleep(5 * s.round)
		return s.arrive(other, 0, p)
	})
}

package main

import (
	"context"
	"time"
)

const (
	disconnectTime metric = "Disconnect (s)"
	closeTime      metric = "Until closed (s)"
	wronglyOpen    metric = "Still open"
	wronglyClosed  metric = "Others closed"
)

func (s *site) fewDisconnect(n int) sample {
	listening, other := s.node(), s.node()
	people, few := s.connectNew(other, n), min(n, 5)
	streams := s.listenAll(listening, mcpPath, people)
	s.slowDown(s.delay, 0)
	figures := s.disconnect(other, serverName(0), people[:few], streams[:few])
	figures[wronglyClosed] = float64(n-few) - stillOpen(streams[few:])
	return figures
}

func (s *site) sharedDisconnect(n int) sample {
	listening, other := s.node(), s.node()
	s.connectShared(other)
	streams := s.listenAll(listening, "/mcp/"+sharedServer, several(n, s.newMember))
	s.slowDown(s.brisk(), 0)
	return s.disconnect(other, sharedServer, []caller{manager}, streams)
}

func (s *site) listenAll(p *proxy, path string, people []caller) []<-chan struct{} {
	streams := make([]<-chan struct{}, len(people))
	s.check(inParallel(len(people), func(i int) (err error) {
		streams[i], err = s.listen(p, path, people[i])
		return err
	}))
	s.settle()
	return streams
}

// disconnect times the streams' end from when the last disconnect has answered.
func (s *site) disconnect(p *proxy, server string, people []caller, streams []<-chan struct{}) sample {
	disconnecting := timeOf(func() {
		s.check(inParallel(len(people), func(i int) error { return disconnect(s.browser(p, people[i]), server) }))
	})
	closing := timeOf(func() {
		ctx, cancel := context.WithTimeout(s.ctx, s.limit())
		defer cancel()
		for _, closed := range streams {
			select {
			case <-closed:
			case <-ctx.Done():
			}
		}
	})
	return sample{disconnectTime: disconnecting.Seconds(), closeTime: closing.Round(time.Millisecond).Seconds(), wronglyOpen: stillOpen(streams)}
}

func stillOpen(streams []<-chan struct{}) (n float64) {
	for _, closed := range streams {
		select {
		case <-closed:
		default:
			n++
		}
	}
	return n
}

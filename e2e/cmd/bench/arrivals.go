package main

import (
	"errors"
	"time"
)

const (
	servedRate  metric = "People served/s"
	unserved    metric = "Not served"
	longestWait metric = "Longest wait (s)"
)

// limit ends a scenario that the gateway does not master.
func (w *world) limit() time.Duration { return 120 * w.round }

// arrive has people come evenly over a window and over the nodes. Each wants one call served.
func (s *site) arrive(people []caller, window time.Duration, nodes ...*proxy) sample {
	o, begun := new(outcome), time.Now()
	done := make(chan struct{}, len(people))
	for i, who := range people {
		s.beside.Go(func() {
			if s.sleep(window * time.Duration(i) / time.Duration(len(people))) {
				o.add(s.insist(nodes[i%len(nodes)], who))
			}
			done <- struct{}{}
		})
	}
	waiting, timeout := len(people), time.After(s.limit())
	for waiting > 0 && timeout != nil {
		select {
		case <-done:
			waiting--
		case <-timeout:
			timeout = nil
		}
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	s.tolerate(o)
	longest := quantile(o.times, 1)
	if waiting > 0 {
		longest = s.limit()
	}
	served := float64(len(o.times))
	return sample{servedRate: served / time.Since(begun).Seconds(), unserved: float64(len(people)) - served, longestWait: longest.Seconds()}
}

// insist calls again for as long as a 503 says when to, and returns the whole wait.
func (s *site) insist(p *proxy, who caller) (time.Duration, error) {
	c, begun := newClient(p, smallCall), time.Now()
	defer c.close()
	for {
		_, err := c.call(who)
		if later := new(retryLater); !errors.As(err, later) || !s.sleep(later.after) {
			return time.Since(begun), err
		}
	}
}

// sleep reports whether the site is still there afterwards.
func (s *site) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.ctx.Done():
		return false
	}
}

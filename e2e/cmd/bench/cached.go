package main

import (
	"sync"
	"time"
)

const (
	cachedFailed  metric = "Cached: failed"
	cachedP50     metric = "Cached: p50 (ms)"
	cachedSlowest metric = "Cached: slowest (ms)"
)

// regular is someone whose token a node has cached.
type regular struct {
	node *proxy
	who  caller
}

func (r regular) call() (time.Duration, error) {
	c := newClient(r.node, smallCall)
	defer c.close()
	return c.call(r.who)
}

func (s *site) cachedPeople(nodes ...*proxy) (regulars []regular) {
	for range 10 {
		for _, p := range nodes {
			r := regular{p, s.connectNew(p, 1)[0]}
			_, err := r.call()
			s.check(err)
			regulars = append(regulars, r)
		}
	}
	return regulars
}

// meanwhile has the regulars call in turn for as long as measure takes, and adds their figures.
// A call does not wait for the one before, or a long stall would count as one slow call.
func (s *site) meanwhile(regulars []regular, measure func() sample) sample {
	o, done := new(outcome), make(chan struct{})
	var calls sync.WaitGroup
	calls.Go(func() {
		for turn := 0; ; turn++ {
			calls.Go(func() { o.add(regulars[turn%len(regulars)].call()) })
			select {
			case <-time.After(s.round / 20):
			case <-done:
				return
			}
		}
	})
	figures := func() sample {
		defer close(done)
		return measure()
	}()
	calls.Wait()
	s.tolerate(o)
	figures[cachedFailed], figures[cachedP50], figures[cachedSlowest] = float64(o.failed), ms(quantile(o.times, 0.5)), ms(quantile(o.times, 1))
	return figures
}

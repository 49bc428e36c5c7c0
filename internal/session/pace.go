package session

import (
	"runtime"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

const (
	paceHold     = 10 * time.Millisecond // the longest that one refresh holds up the next
	pacePatience = record.MaxWait / 3    // after which one goes ahead: pacing must fail no request
)

// pace spreads out the starts of one server's refreshes, so that a crowd of
// expired sessions leaves the processor and the disk to other requests too.
type pace chan struct{}

func (c Connection) pace() pace {
	p, _ := c.manager.Memory.paces.LoadOrStore(c.Server.Name, make(pace, runtime.GOMAXPROCS(0)))
	return p.(pace)
}

func (p pace) full() bool { return len(p) == cap(p) }

func (p pace) enter() (leave func()) {
	select {
	case p <- struct{}{}:
	case <-time.After(pacePatience):
		return func() {}
	}
	timer := time.AfterFunc(paceHold, func() { <-p })
	return func() {
		if timer.Stop() {
			<-p
		}
	}
}

package main

import (
	"path"
	"sync"
	"time"
)

// pollGap is a little under the time between a node's polls of the bell.
const pollGap = 200 * time.Millisecond

// counts are the process's storage calls.
type counts struct {
	Calls int // all that have begun
	Lists int // the listings among them
	Polls int // the polls of the bell among them
	Busy  int // those still under way, other than polls
}

var tally struct {
	sync.Mutex
	counts
	lastPoll time.Time
}

func countsNow() counts {
	tally.Lock()
	defer tally.Unlock()
	return tally.counts
}

// begin counts a call. The gateway also reads the bell to confirm that a key is absent, so reads
// that come more often than polls do are ordinary calls.
func begin(method, key string) (end func()) {
	tally.Lock()
	defer tally.Unlock()
	tally.Calls++
	if method == "Load" && path.Base(key) == "bell" && time.Since(tally.lastPoll) >= pollGap {
		tally.Polls++
		tally.lastPoll = time.Now()
		return func() {}
	}
	if method == "List" {
		tally.Lists++
	}
	tally.Busy++
	return func() {
		tally.Lock()
		defer tally.Unlock()
		tally.Busy--
	}
}

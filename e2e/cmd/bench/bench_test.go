package main

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// The figures mean nothing at this scale, but every reply is checked as in a real run.
func TestEveryRowRunsToItsEnd(t *testing.T) {
	w := newWorld(t, options{rounds: 1, round: 20 * time.Millisecond, delay: time.Millisecond, scale: 0.01, ram: t.TempDir()})
	for _, r := range rows {
		judged := w.met + w.missed
		if !w.run(r) || w.met+w.missed == judged {
			t.Errorf("the row %s broke off or judged no target", r.name)
		}
	}
}

func TestOnlyTheRightReplyCounts(t *testing.T) {
	provider := testbed.NewProvider(testbed.ProviderOptions{})
	defer provider.Close()
	to := &proxy{addr: startUpstream(t, provider, false).Listener.Addr().String()}
	alices := "Bearer " + provider.Issue(testbed.Grant{User: "alice"})
	call := func(w work, user, token string) error {
		c := newClient(to, w)
		defer c.close()
		_, err := c.call(caller{user, "Authorization", token})
		return err
	}
	for _, w := range []work{smallCall, eventCall, upload, download} {
		if err := call(w, "alice", alices); err != nil {
			t.Errorf("%s: %v", w.asks.name, err)
		}
		if err := call(w, "carol", alices); !errors.Is(err, errWrongPerson) {
			t.Errorf("%s with another's token: %v", w.asks.name, err)
		}
	}
	if err := call(smallCall, "alice", "Bearer unknown"); err == nil || !strings.Contains(err.Error(), "401") {
		t.Errorf("an unknown token: %v", err)
	}
	if err := call(toolLists[100], "alice", alices); err == nil || !strings.Contains(err.Error(), "bytes") {
		t.Errorf("an unfiltered list: %v", err)
	}
}

func TestRoundsInterleaveAndGiveMedians(t *testing.T) {
	var order string
	line := func(name string, rates ...float64) *contender {
		return &contender{round: func() sample {
			s := sample{rate: rates[0], failures: 1}
			order, rates = order+name, rates[1:]
			return s
		}}
	}
	a, b := line("a", 9, 1, 2), line("b", 5, 70, 6)
	(&bench{T: t, world: new(world)}).interleave(3, []*contender{a, b})
	if order != "abbaab" || a.result[rate] != 2 || b.result[rate] != 6 || a.result[failures] != 3 {
		t.Errorf("order %s, results %v and %v", order, a.result, b.result)
	}
}

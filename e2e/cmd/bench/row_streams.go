package main

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"sync"
	"syscall"
	"time"
)

const (
	delay50 metric = "Event p50 (ms)"
	delay99 metric = "Event p99 (ms)"
)

// streamsRow uses HTTP/2 to the upstream, so that a stream costs each process one open file.
func streamsRow(b *bench) {
	n := b.scaled(10_000)
	var limit syscall.Rlimit
	b.check(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	if need := uint64(n + 1000); limit.Cur < need {
		b.Fatalf("%d streams need a limit of %d open files, not %d; raise `ulimit -Hn` or lower -scale", n, need, limit.Cur)
	}
	fmt.Printf("\nWith %s streams open:\n", count(n))
	line := func(name string, start starter) *contender {
		return &contender{name: name, round: func() sample { return b.streamRound(start, n) }}
	}
	var ours []*contender
	for _, g := range b.builds {
		ours = append(ours, line(g.name, func(b *bench, way path) (*proxy, caller) { return b.gateway(g, setup{path: way}) }))
	}
	stock := line("reverse_proxy", (*bench).stock)
	all := append(ours, stock, line("oauth2-proxy", (*bench).oauth2Proxy), line("no proxy", (*bench).direct))
	b.interleave(b.slowRounds(), all)
	printTable(all, residentEach, liveEach, delay50, delay99)
	for _, c := range ours {
		b.ratioAtMost(residentEach, c, stock, 1)
		b.figureAtMost(delay50, c, 1)
	}
}

// streamRound needs a new process: an old one would reuse the memory of the round before.
func (b *bench) streamRound(start starter, n int) sample {
	p, who := start(b, path{backTLS: true})
	ctx, cancel := context.WithCancel(context.Background())
	transport := b.certificate.Transport()
	transport.ForceAttemptHTTP2, transport.DisableCompression, transport.ResponseHeaderTimeout = true, true, patience
	l := &listeners{client: &http.Client{Transport: transport}, address: p.origin() + mcpPath, who: who, events: make(chan event, n+1)}
	defer func() {
		cancel()
		l.readers.Wait()
		transport.CloseIdleConnections()
		if p.process != nil {
			p.process.Kill()
		}
		for b.secure.streams.Load() > 0 { // or they would swallow the next round's events
			time.Sleep(10 * time.Millisecond)
		}
	}()

	b.check(l.open(ctx)) // what only the first stream costs is not counted
	s := b.growth(p, n, func() { b.check(inParallel(n, func(int) error { return l.open(ctx) })) })
	delays := b.sendEvents(l)
	s[delay50], s[delay99] = ms(quantile(delays, 0.5)), ms(quantile(delays, 0.99))
	b.profile(p.name, p, func() { b.sendEvents(l) })
	return s
}

// sendEvents has one stream after another carry an event, a millisecond apart.
func (b *bench) sendEvents(l *listeners) (delays []time.Duration) {
	for end := time.Now().Add(b.round); time.Now().Before(end); time.Sleep(time.Millisecond) {
		for ask, timeout := b.secure.events, time.After(patience); timeout != nil; {
			select {
			case ask <- struct{}{}:
				ask = nil
			case e := <-l.events:
				b.check(e.err)
				delays, timeout = append(delays, e.delay), nil
			case <-timeout:
				b.Fatalf("an event did not arrive")
			}
		}
	}
	return delays
}

// listeners are the open streams of one caller.
type listeners struct {
	client  *http.Client
	address string
	who     caller
	events  chan event // has room for every stream's last word
	readers sync.WaitGroup
}

type event struct {
	delay time.Duration
	err   error
}

// open returns once a new stream has carried its first event.
func (l *listeners) open(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, l.address, nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "text/event-stream")
	req.Header.Set(l.who.header, l.who.value)
	opened := make(chan event, 1)
	l.readers.Go(func() {
		to := opened
		err := l.listen(req, func(delay time.Duration) { to <- event{delay: delay}; to = l.events })
		to <- event{err: err}
	})
	return (<-opened).err
}

// listen reads events until it fails.
func (l *listeners) listen(req *http.Request, arrived func(time.Duration)) error {
	resp, err := l.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("a stream got %s", resp.Status)
	}
	for reader := bufio.NewReaderSize(resp.Body, 256); ; {
		var user string
		var sent time.Duration
		if _, err := fmt.Fscanf(reader, eventFormat+"\n", &user, &sent); err != nil {
			return fmt.Errorf("a stream broke off: %w", err)
		}
		if user != l.who.user {
			return errWrongPerson
		}
		arrived(time.Since(epoch) - sent)
	}
}

package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// peopleRow gives the disconnects a gateway and a storage of their own, since
// what one costs is paid long after its round.
func peopleRow(b *bench) {
	var t table
	for _, g := range b.builds {
		p, who := b.gateway(g, setup{})
		one := t.add(b.loaded(g.name+", 1 person", b.newLoad(p, smallCall, connections, who)))
		for _, size := range b.crowds() {
			dir, people := b.seeded(g, size)
			l, memory := b.warmCrowd(g, dir, people)
			name := fmt.Sprintf("%s, %s people", g.name, count(size))
			full := t.add(&contender{name: name, proxy: l.to, round: func() sample {
				s := b.timed(l)
				maps.Copy(s, memory)
				return s
			}})
			trickle := b.newLoad(l.to, smallCall, 1, l.callers...)
			trickle.pause = 10 * time.Millisecond
			light := t.add(b.loaded(name+", light traffic", trickle))

			// Storage never writes a file in place, so links make a copy.
			twin := dir + "-" + rand.Text()
			b.check(exec.Command("cp", "-al", dir, twin).Run())
			churn, _ := b.warmCrowd(g, twin, people)
			churn.meanwhile = func(ctx context.Context) error { return b.disconnectEachSecond(ctx, churn.to) }
			b.pass(churn) // from here on, as much of the cache is stale as would be in the long run
			busy := t.add(b.loaded(name+", a disconnect a second", churn))
			t.then(func() {
				b.within(0.1, full, one)
				b.atMost("Resident KiB each beyond the token: "+name, memory[residentEach]-b.tokenKiB(), 4)
				b.atMost("Storage calls/s beyond those of light traffic: "+name, full.result[callRate]-light.result[callRate], 2)
				b.within(0.2, busy, full)
			})
		}
	}
	b.compare(t.lines, rate, cpuEach, p50, p99, resident, residentEach, liveEach, callRate)
	t.judge()
}

// warmCrowd starts a gateway on seeded people, sends a request for each, and returns the memory that took.
func (b *bench) warmCrowd(g build, dir string, people []caller) (*load, sample) {
	p := b.startGateway(b, g, setup{storage: files(dir)})
	b.timed(b.newLoad(p, smallCall, connections, people[0])) // what any traffic costs is not counted
	l := b.newLoad(p, smallCall, connections, people...)
	return l, b.growth(p, len(people), func() { b.pass(l) })
}

func (b *bench) tokenKiB() float64 {
	return float64(len(strings.TrimPrefix(b.bearer().value, "Bearer "))) / 1024
}

// disconnectEachSecond connects new people for the purpose, so that the load's own never fail.
func (w *world) disconnectEachSecond(ctx context.Context, gateway *proxy) error {
	var all errgroup.Group
	for ctx.Err() == nil {
		all.Go(func() error {
			who := w.newPerson()
			err := w.connect(gateway, who)
			if err == nil {
				err = disconnect(w.browser(gateway, who), serverName(0))
			}
			return err
		})
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return all.Wait()
}

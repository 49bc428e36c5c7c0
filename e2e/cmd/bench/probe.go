package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cpu returns the user and system time of all the proxy's threads so far.
func (b *bench) cpu(p *proxy) time.Duration {
	var used unix.Timespec
	if p.process != nil {
		b.check(unix.ClockGettime(int32(^p.process.PID()<<3|2), &used)) // the clock that clock_getcpuclockid(3) names
	}
	return time.Duration(used.Nano())
}

// resident returns the proxy's resident bytes, less the mapped pages of its binary.
func (b *bench) resident(p *proxy) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.process.PID()))
	b.check(err)
	var size, pages, mapped int
	_, err = fmt.Sscan(string(text), &size, &pages, &mapped)
	b.check(err)
	return float64((pages - mapped) * os.Getpagesize())
}

const (
	residentEach metric = "Resident each (KiB)"
	liveEach     metric = "Live each (KiB)"
)

// growth returns the memory that grow adds for each of n things: resident, and for a Caddy also
// the heap and stacks that are left after a collection.
func (b *bench) growth(p *proxy, n int, grow func()) sample {
	if p.process == nil {
		grow()
		return sample{}
	}
	live := func() (bytes float64) {
		if p.admin != "" {
			b.ask(p, "/bench/live", &bytes)
		}
		return bytes
	}
	liveBefore, residentBefore := live(), b.resident(p)
	grow()
	s := sample{residentEach: (b.resident(p) - residentBefore) / float64(n<<10)}
	if p.admin != "" {
		s[liveEach] = (live() - liveBefore) / float64(n<<10)
	}
	return s
}

// storageCounts has the listings and the polls of the bell among its calls. Busy are those under way.
type storageCounts struct{ Calls, Lists, Polls, Busy float64 }

func (b *bench) storageCalls(p *proxy) (counts storageCounts) {
	if p.counted {
		b.ask(p, "/bench/storage", &counts)
	}
	return counts
}

// ask reads JSON from the admin API.
func (b *bench) ask(p *proxy, route string, into any) {
	text, err := p.callAdmin(http.MethodGet, route)
	b.check(err)
	b.check(json.Unmarshal(text, into))
}

var adminClient = http.Client{Timeout: 15 * time.Minute}

func (p *proxy) callAdmin(method, route string) ([]byte, error) {
	req, err := http.NewRequest(method, p.admin+route, nil)
	if err != nil {
		return nil, err
	}
	resp, err := adminClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s with %s: %s", p.name, route, resp.Status, text)
	}
	return text, err
}

// profile repeats work while a gateway takes a CPU profile, if -profile asks for them.
func (b *bench) profile(name string, p *proxy, work func()) {
	if b.profiles == "" || p == nil || p.peer {
		return
	}
	words := regexp.MustCompile(`[\w,]+`).FindAllString(b.row.name+" "+name, -1)
	file := filepath.Join(b.profiles, strings.ReplaceAll(strings.Join(words, "-"), ",", "")+".pprof")
	done := make(chan error, 1)
	go func() {
		data, err := p.callAdmin(http.MethodGet, fmt.Sprintf("/debug/pprof/profile?seconds=%.0f", max(1, 5*b.round.Seconds())))
		if err == nil {
			err = os.WriteFile(file, data, 0o644)
		}
		done <- err
	}()
	for len(done) == 0 {
		work()
	}
	b.check(<-done)
	b.Logf("wrote %s", file)
}

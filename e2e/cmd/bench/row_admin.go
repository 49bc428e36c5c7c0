package main

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

const (
	connectTime  metric = "Connect (ms)"
	callbackTime metric = "Callback (ms)"
	tokenTime    metric = "Token endpoint (ms)"
	pageTime     metric = "Connections page (ms)"
	listTime     metric = "List all (s)"
	resealTime   metric = "Reseal all (s)"

	// repeats is the length of a round of single requests.
	repeats = 15
)

var newKey = base64.StdEncoding.EncodeToString([]byte("the benchmark's second key, 32 B"))

func adminRow(b *bench) {
	var visits, upkeep table
	for _, g := range b.builds {
		var visited, kept []*contender
		for i, size := range b.crowds() {
			dir, _ := b.seeded(g, size)
			servers := []int{10, 100}[i]
			p := b.startGateway(b, g, setup{storage: files(dir), keys: newKey + " " + rig.Key, signIn: true, servers: servers})
			name := fmt.Sprintf("%s, %s people", g.name, count(size))
			visited = append(visited, visits.add(&contender{name: fmt.Sprintf("%s, %d servers", name, servers), proxy: p, round: b.visitRound(p, servers)}))
			kept = append(kept, upkeep.add(&contender{name: name, round: func() sample {
				s := sample{listTime: timeOf(func() { b.listAll(p, size) }).Seconds(), resealTime: timeOf(func() { b.reseal(p, size) }).Seconds()}
				s[resident] = b.resident(p) / (1 << 20)
				b.profile(name+" list", p, func() { b.listAll(p, size) })
				return s
			}}))
		}
		upkeep.then(func() {
			for _, m := range []metric{connectTime, callbackTime, tokenTime, pageTime} {
				b.linear(m, visited[1], visited[0], 10)
			}
			b.linear(listTime, kept[1], kept[0], 10)
			b.linear(resealTime, kept[1], kept[0], 10)
		})
	}
	b.compare(visits.lines, connectTime, callbackTime, tokenTime, pageTime)
	b.interleave(1, upkeep.lines) // after one, nothing is left to reseal
	printTable(upkeep.lines, listTime, resealTime, resident)
	upkeep.judge()
}

// visitRound times requests one by one. The person on the page has connected every server.
func (b *bench) visitRound(p *proxy, servers int) func() sample {
	regular := b.newPerson()
	browser := b.browser(p, regular)
	for i := range servers {
		_, err := login(browser, serverName(i))
		b.check(err)
	}
	_, refresh := b.signIn(p, regular)
	refreshToken := func() { b.check(refresh()) }
	openPage := func() { b.check(showPage(browser, "/oauth/mcp/disconnect/"+serverName(servers-1))) }
	return func() sample {
		times, s := map[metric][]time.Duration{}, sample{}
		for range repeats {
			took, err := login(b.browser(p, b.newPerson()), serverName(0))
			b.check(err)
			for m, d := range map[metric]time.Duration{connectTime: took[0], callbackTime: took[2], tokenTime: timeOf(refreshToken), pageTime: timeOf(openPage)} {
				times[m] = append(times[m], d)
				s[m] = ms(quantile(times[m], 0.5))
			}
		}
		return s
	}
}

func (b *bench) listAll(p *proxy, atLeast int) {
	var found int
	for after := ""; ; {
		var page struct {
			Connections []struct{}
			Next        string
		}
		b.ask(p, "/mcp-oauth/connections?limit=1000"+after, &page)
		if found += len(page.Connections); page.Next == "" {
			break
		}
		after = "&after=" + url.QueryEscape(page.Next)
	}
	if found < atLeast {
		b.Fatalf("the list has %d connections, not %d", found, atLeast)
	}
}

func (b *bench) reseal(p *proxy, atLeast int) {
	text, err := p.callAdmin(http.MethodPost, "/mcp-oauth/reseal")
	b.check(err)
	lines := bytes.Split(bytes.TrimSpace(text), []byte("\n"))
	var last struct {
		Done   bool
		Counts struct{ Resealed int }
	}
	b.check(json.Unmarshal(lines[len(lines)-1], &last))
	if !last.Done || last.Counts.Resealed < atLeast {
		b.Fatalf("reseal should have rewritten %d records, but ended with %s", atLeast, lines[len(lines)-1])
	}
}

func timeOf(work func()) time.Duration {
	begun := time.Now()
	work()
	return time.Since(begun)
}

// Command bench measures the gateway beside stock reverse_proxy, oauth2-proxy and no proxy at all,
// and prints Markdown. docs/performance.md gives the method. In the e2e folder:
//
//	go run ./cmd/bench
//	go run ./cmd/bench -rows call,sse -profile /tmp/profiles
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

type row struct {
	name, title string
	run         func(*bench)
}

// rows run in this order. The last reseals the seeded people under another key.
var rows = []row{
	{"call", "1 KB tool call", callRow},
	{"tls", "1 KB tool call over TLS, with an HTTP/2 upstream", besideStock(smallCall, path{frontTLS: true, backTLS: true})},
	{"logged", "1 KB tool call, with Caddy's access log on", besideStock(smallCall, path{logged: true})},
	{"sse", "SSE replies", besideStock(eventCall, path{})},
	{"upload", "1 MB requests", besideStock(upload, path{})},
	{"download", "10 MB replies", besideStock(download, path{})},
	{"tools", "Tool rules", toolsRow},
	{"streams", "Open streams", streamsRow},
	{"expiry", "Sessions that expire together", expiryRow},
	{"cluster", "One expired token on three nodes", clusterRow},
	{"cold", "Cold start", coldRow},
	{"remote", "Operations on remote storage", remoteRow},
	{"overload", "Remote storage under overload and faults", overloadRow},
	{"people", "Many connected people", peopleRow},
	{"admin", "Logins, pages and upkeep", adminRow},
}

type options struct {
	rounds           int
	round, delay     time.Duration
	scale            float64
	gateway, against string
	profiles, ram    string
}

func main() {
	var names []string
	for _, r := range rows {
		names = append(names, r.name)
	}
	var o options
	list := flag.String("rows", strings.Join(names, ","), "the rows to run")
	flag.IntVar(&o.rounds, "rounds", 7, "rounds for each contender")
	flag.DurationVar(&o.round, "round", time.Second, "the length of a round")
	flag.DurationVar(&o.delay, "delay", 100*time.Millisecond, "the time of a call to slow storage; brisk storage takes a fifth of it")
	flag.Float64Var(&o.scale, "scale", 1, "multiplies the numbers of people, streams and concurrent refreshes")
	flag.StringVar(&o.gateway, "gateway", "", "a `binary` of ./cmd/bench/caddy to measure (default: built now)")
	flag.StringVar(&o.against, "against", "", "a second such `binary`, to measure in the same rounds")
	flag.StringVar(&o.profiles, "profile", "", "a `folder` for CPU profiles of the gateway, taken in extra rounds")
	flag.StringVar(&o.ram, "ram", "/dev/shm", "a RAM-backed `folder` for the seeded people")
	flag.Parse()

	log.SetFlags(log.Ltime)
	chosen := strings.Split(*list, ",")
	for _, name := range chosen {
		if !slices.Contains(names, name) {
			usage("there is no row %q; the rows are %s", name, strings.Join(names, ", "))
		}
	}
	if flag.NArg() > 0 || o.rounds < 1 || o.round < 10*time.Millisecond || o.delay < time.Millisecond || !(o.scale > 0) {
		usage("bench takes only flags: -rounds of at least 1, -round of at least 10ms, -delay of at least 1ms, and -scale above 0")
	}
	rig.Main(func(t rig.T) {
		w := newWorld(t, o)
		w.printSetting()
		var broken []string
		for _, r := range rows {
			if slices.Contains(chosen, r.name) && !w.run(r) {
				broken = append(broken, r.name)
			}
		}
		w.printSummary()
		if broken != nil {
			t.Fatalf("these rows broke off: %s", strings.Join(broken, ", "))
		}
	})
}

func usage(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	os.Exit(2)
}

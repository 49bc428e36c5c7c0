package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

// world is what all rows of a run share.
type world struct {
	options
	root        rig.T
	begun       time.Time
	builds      []build
	certificate *rig.Certificate
	publicURL   string // of every gateway, so that all can use the same stored sessions

	provider      *testbed.Provider
	plain, secure *upstream

	named       atomic.Int64 // people, other than the seeded ones
	seeds       seeds
	met, missed int
}

// build is a gateway binary.
type build struct{ name, path string }

func newWorld(t rig.T, o options) *world {
	if o.gateway == "" {
		o.gateway = rig.Path(t, ".bin/bench-caddy")
		t.Logf("building %s", o.gateway)
		if out, err := exec.Command("go", "build", "-o", o.gateway, rig.Path(t, "cmd/bench/caddy")).CombinedOutput(); err != nil {
			t.Fatalf("go build: %v\n%s", err, out)
		}
	}
	w := &world{options: o, root: t, begun: time.Now(), certificate: rig.NewCertificate(t), publicURL: "http://" + rig.Addr()}
	for _, b := range []build{{"gateway", o.gateway}, {"other build", o.against}} {
		if b.path != "" {
			path, err := filepath.Abs(b.path)
			rig.Check(t, err)
			w.builds = append(w.builds, build{b.name, path})
		}
	}
	if o.profiles != "" {
		rig.Check(t, os.MkdirAll(o.profiles, 0o755))
	}

	// The load and the upstream may take half the cores, and should seldom stop to collect garbage.
	runtime.GOMAXPROCS(max(1, runtime.NumCPU()/2))
	debug.SetGCPercent(400)

	w.provider = testbed.NewProvider(testbed.ProviderOptions{})
	w.provider.StopRecording()
	w.provider.SetTokenLifetime(24 * time.Hour)
	t.Cleanup(w.provider.Close)
	w.plain, w.secure = startUpstream(t, w.provider, false), startUpstream(t, w.provider, true)
	return w
}

// scaled applies -scale to a count.
func (w *world) scaled(n int) int { return max(1, int(float64(n)*w.scale)) }

// bench is one row at work. As a rig.T, it ends its processes with the row, and fails only the row.
type bench struct {
	rig.T
	*world
	row      row
	cleanups []func()
	failed   atomic.Bool
	targets  []string
}

// run reports whether the row ran to its end.
func (w *world) run(r row) bool {
	b := &bench{T: w.root, world: w, row: r}
	fmt.Printf("\n### %s\n", r.title)
	begun := time.Now()
	var work sync.WaitGroup
	work.Go(func() { r.run(b) })
	work.Wait()
	b.cleanUpFrom(0)
	b.printTargets()
	b.Logf("%s took %.0f s", r.name, time.Since(begun).Seconds())
	return !b.Failed()
}

func (b *bench) Cleanup(f func()) {
	once := sync.OnceFunc(f)
	b.cleanups = append(b.cleanups, once)
	b.T.Cleanup(once) // for an interrupt
}

// cleanUpFrom ends what was started since the row had that many clean-ups.
func (b *bench) cleanUpFrom(first int) {
	for _, cleanup := range slices.Backward(b.cleanups[first:]) {
		cleanup()
	}
}

func (b *bench) Failed() bool { return b.failed.Load() }

func (b *bench) Fatalf(format string, args ...any) {
	fmt.Printf("\n**Broke off:** "+format+"\n", args...)
	b.failed.Store(true)
	runtime.Goexit()
}

func (b *bench) check(err error) { rig.Check(b, err) }

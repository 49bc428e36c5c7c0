package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

func (w *world) printSetting() {
	info, _ := os.ReadFile("/proc/cpuinfo") // not every machine names its processor
	model := runtime.GOARCH
	if found := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(info); found != nil {
		model = string(found[1])
	}
	fmt.Printf("Measured on %d cores (%s) with %s: medians of %d rounds of %s, %d connections, scale %g.\n",
		runtime.NumCPU(), model, runtime.Version(), w.rounds, w.round, connections, w.scale)
}

func (w *world) printSummary() {
	fmt.Printf("\n%d of %d targets met. The run took %s.\n", w.met, w.met+w.missed, time.Since(w.begun).Round(time.Second))
}

// printTable adds a column of failures if any were counted.
func printTable(all []*contender, columns ...metric) {
	if slices.ContainsFunc(all, func(c *contender) bool { _, counted := c.result[failures]; return counted }) {
		columns = append(slices.Clone(columns), failures)
	}
	fmt.Print("\n| |")
	for _, m := range columns {
		fmt.Printf(" %s |", m)
	}
	fmt.Printf("\n|---|%s\n", strings.Repeat("--:|", len(columns)))
	for _, c := range all {
		fmt.Printf("| %s |", c.name)
		for _, m := range columns {
			if value, ok := c.result[m]; ok {
				fmt.Print(" ", number(value))
			}
			fmt.Print(" |")
		}
		fmt.Println()
	}
}

// number keeps three digits, or all that come before the point.
func number(value float64) string {
	if math.Abs(value) >= 100 && !math.IsInf(value, 0) {
		return count(int(math.Round(value)))
	}
	return fmt.Sprintf("%.3g", value)
}

func count(n int) string { return humanize.Comma(int64(n)) }

func (b *bench) atMost(what string, value, limit float64) {
	b.target(what, value, "≤ "+number(limit), value <= limit)
}

func (b *bench) atLeast(what string, value, limit float64) {
	b.target(what, value, "≥ "+number(limit), value >= limit)
}

func (b *bench) target(what string, value float64, limit string, met bool) {
	verdict, tally := "**no**", &b.missed
	if met {
		verdict, tally = "yes", &b.met
	}
	*tally++
	b.targets = append(b.targets, fmt.Sprintf("| %s | %s | %s | %s |", what, number(value), limit, verdict))
}

// ratio describes and divides two contenders' medians.
func ratio(m metric, c, base *contender) (string, float64) {
	title, _, _ := strings.Cut(string(m), " (")
	return fmt.Sprintf("%s: %s ÷ %s", title, c.name, base.name), c.result[m] / base.result[m]
}

func (b *bench) ratioAtMost(m metric, c, base *contender, limit float64) {
	what, value := ratio(m, c, base)
	b.atMost(what, value, limit)
}

func (b *bench) ratioAtLeast(m metric, c, base *contender, limit float64) {
	what, value := ratio(m, c, base)
	b.atLeast(what, value, limit)
}

// figureAtMost sets a target for a cell of a table.
func (b *bench) figureAtMost(m metric, c *contender, limit float64) {
	b.atMost(fmt.Sprintf("%s: %s", m, c.name), c.result[m], limit)
}

func (b *bench) figureAtLeast(m metric, c *contender, limit float64) {
	b.atLeast(fmt.Sprintf("%s: %s", m, c.name), c.result[m], limit)
}

// within holds both the rate and the CPU to a fraction of base's.
func (b *bench) within(fraction float64, c, base *contender) {
	b.ratioAtLeast(rate, c, base, 1-fraction)
	b.ratioAtMost(cpuEach, c, base, 1+fraction)
}

// linear allows a cost to grow by half as much again as its input did.
func (b *bench) linear(m metric, large, small *contender, growth float64) {
	b.ratioAtMost(m, large, small, 1.5*growth)
}

func (b *bench) printTargets() {
	if b.targets != nil {
		fmt.Printf("\n| Target | Measured | Limit | Met |\n|---|--:|--:|---|\n%s\n", strings.Join(b.targets, "\n"))
	}
}

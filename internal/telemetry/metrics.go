package telemetry

import (
	"errors"
	"net/http"
	"strconv"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// collectors outlives configs, each of which has a new registry.
var (
	collectors = prometheus.NewRegistry()
	newMetric  = promauto.With(collectors)
)

// The metrics. No label names a person.
var (
	requests    = newMetric.NewCounterVec(counter("requests", "MCP requests, by HTTP status or not_connected."), []string{"server", "code"})
	Logins      = newMetric.NewCounterVec(counter("logins", "Logins at providers, by outcome."), []string{"server", "outcome"})
	Refreshes   = newMetric.NewCounterVec(counter("refreshes", "Token refreshes, by outcome."), []string{"server", "outcome"})
	LeaseWaits  = newMetric.NewCounter(counter("lease_waits", "Operations that waited for another node's lease."))
	Takeovers   = newMetric.NewCounter(counter("lease_takeovers", "Records taken over after a lease expired or a save failed."))
	CacheHits   = newMetric.NewCounter(counter("cache_hits", "Token look-ups answered from memory."))
	CacheMisses = newMetric.NewCounter(counter("cache_misses", "Token look-ups that read storage."))
	OpenStreams = newMetric.NewGauge(gauge("open_streams", "Event streams being relayed."))
)

// CountCacheEntriesBy says, once, how to count the tokens that the process has cached.
func CountCacheEntriesBy(count func() float64) {
	newMetric.NewGaugeFunc(gauge("cache_entries", "Providers' tokens held in memory."), count)
}

func counter(name, help string) prometheus.CounterOpts {
	return prometheus.CounterOpts{Name: "caddy_mcp_oauth_" + name + "_total", Help: help}
}

func gauge(name, help string) prometheus.GaugeOpts {
	return prometheus.GaugeOpts{Name: "caddy_mcp_oauth_" + name, Help: help}
}

// RegisterMetrics adds the metrics to a config's registry.
func RegisterMetrics(registry prometheus.Registerer) error {
	err := registry.Register(collectors)
	if _, twice := errors.AsType[prometheus.AlreadyRegisteredError](err); twice {
		return nil // by another handler of this config
	}
	return err
}

// Requests counts one server's MCP requests.
type Requests struct {
	Server string
	ok     atomic.Value // the prometheus.Counter for 200, which spares most requests a look-up by label
}

// Count counts a request by the status of its reply.
func (c *Requests) Count(status int) {
	counter, _ := c.ok.Load().(prometheus.Counter)
	if status != http.StatusOK || counter == nil {
		counter = requests.WithLabelValues(c.Server, strconv.Itoa(status))
		if status == http.StatusOK {
			c.ok.Store(counter)
		}
	}
	counter.Inc()
}

// CountNotConnected counts a request that was answered with the connect link.
func (c *Requests) CountNotConnected() { requests.WithLabelValues(c.Server, "not_connected").Inc() }

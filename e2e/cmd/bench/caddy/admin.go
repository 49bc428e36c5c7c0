package main

import (
	"encoding/json"
	"net/http"
	"runtime"

	"github.com/caddyserver/caddy/v2"
)

func init() { caddy.RegisterModule(admin{}) }

// admin is the benchmark's way into the process.
type admin struct{}

func (admin) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.bench", New: func() caddy.Module { return admin{} }}
}

func (admin) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		route("POST /bench/save", func(r *http.Request) (any, error) { return "saved", saveMemory(r.FormValue("dir")) }),
		route("POST /bench/network", func(r *http.Request) (any, error) { return "set", setNetwork(r.FormValue("setting")) }),
		route("GET /bench/storage", func(*http.Request) (any, error) { return countsNow(), nil }),
		route("GET /bench/live", func(*http.Request) (any, error) {
			runtime.GC()
			runtime.GC() // a sync.Pool outlasts one
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			return stats.HeapAlloc + stats.StackInuse, nil
		}),
	}
}

func route(pattern string, serve func(*http.Request) (any, error)) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: pattern, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		reply, err := serve(r)
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(reply)
	})}
}

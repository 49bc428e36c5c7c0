package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// userHeader is the identity that a trusted front end would set.
const userHeader = "X-User"

// setup is a gateway's config. The zero value has one server, and new file storage on disk.
type setup struct {
	path
	storage string // a module and its arguments
	keys    string
	signIn  bool   // it issues gateway tokens
	rules   string // for the server
	servers int    // of the usual kind
	extra   string // further lines
}

func files(dir string) string { return fmt.Sprintf("file_system %q", dir) }

// These servers exist on a site only.
const sharedServer, openServer = "team", "open"

func serverName(i int) string {
	if i == 0 {
		return "bench"
	}
	return fmt.Sprint("bench", i)
}

func (w *world) startGateway(t rig.T, b build, s setup) *proxy {
	lines := []string{
		"public_url " + w.publicURL,
		"encryption_key " + cmp.Or(s.keys, rig.Key),
		"actor {header." + userHeader + "}",
		s.extra,
		"storage counted " + cmp.Or(s.storage, files(t.TempDir())),
	}
	if s.signIn {
		lines = append(lines, "authenticate {\nrequest_header "+userHeader+" {header."+userHeader+"}\n}", "authorization_server {\ntoken_lifetime 24h\n}")
	}
	for i := range max(1, s.servers) {
		lines = append(lines, fmt.Sprintf("server %s %s {\n%s\n}", serverName(i), w.upstream(s.path).endpoint(), s.rules))
	}
	p := w.startCaddy(t, b, s.path, "mcp_oauth {\n"+strings.Join(lines, "\n")+"\n}")
	p.counted = true
	return p
}

// gateway starts a gateway with one person connected.
func (b *bench) gateway(g build, s setup) (*proxy, caller) {
	p := b.startGateway(b, g, s)
	return p, b.connectNew(p, 1)[0]
}

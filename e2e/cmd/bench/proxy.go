package main

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// proxy is whatever takes the load.
type proxy struct {
	name    string
	addr    string
	tls     *tls.Config  // to reach it; nil for plain HTTP
	process *rig.Process // nil for the upstream itself
	admin   string       // the origin of Caddy's admin API

	peer    bool // not ours
	counted bool // it counts its storage calls
}

func (p *proxy) origin() string {
	if p.tls != nil {
		return "https://" + p.addr
	}
	return "http://" + p.addr
}

// path is the way through a proxy. The zero value is plain HTTP/1.1 on both sides.
type path struct{ frontTLS, backTLS, logged bool }

func (w *world) upstream(way path) *upstream {
	if way.backTLS {
		return w.secure
	}
	return w.plain
}

func (w *world) newProxy(name, addr string, secure bool) *proxy {
	p := &proxy{name: name, addr: addr}
	if secure {
		p.tls = w.certificate.Transport().TLSClientConfig
		p.tls.ServerName = "127.0.0.1"
	}
	return p
}

// environment has a proxy trust the upstream.
func (w *world) environment() []string { return []string{"SSL_CERT_FILE=" + w.certificate.File} }

const caddyfile = `{
	admin %s
	auto_https off
	persist_config off
	log {
		level ERROR
	}
}
%s://:%s {
	bind 127.0.0.1
	%s
}
`

// startCaddy runs one site. The gateway and stock reverse_proxy differ only in its directive.
func (w *world) startCaddy(t rig.T, b build, way path, directive string) *proxy {
	p, admin, scheme := w.newProxy(b.name, rig.Addr(), way.frontTLS), rig.Addr(), "http"
	if way.frontTLS {
		scheme, directive = "https", fmt.Sprintf("tls %q %q\n%s", w.certificate.File, w.certificate.KeyFile, directive)
	}
	if way.logged {
		directive = "log {\noutput file " + os.DevNull + " {\nroll_disabled\n}\n}\n" + directive
	}
	file := filepath.Join(t.TempDir(), "Caddyfile")
	rig.Check(t, os.WriteFile(file, fmt.Appendf(nil, caddyfile, admin, scheme, rig.Port(p.addr), directive), 0o600))
	p.process, p.admin = rig.Start(t, p.addr, w.environment(), b.path, "run", "--config", file), "http://"+admin
	return p
}

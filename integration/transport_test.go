package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyserver/certmagic"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// selfSigned makes a certificate for a name, or else for 127.0.0.1, and its files.
func (b *quirkBed) selfSigned(name string) (cert tls.Certificate, certFile, keyFile string) {
	key := assert.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}}}
	if name != "" {
		template.IPAddresses, template.DNSNames = nil, []string{name}
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: assert.Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))})
	keyPEM, file := assert.Must(certmagic.PEMEncodePrivateKey(key)), rand.Text()
	return assert.Must(tls.X509KeyPair(certPEM, keyPEM)), b.g.write(file+".crt", string(certPEM)), b.g.write(file+".key", string(keyPEM))
}

// behindMutualTLS puts the server, under serverName, and the provider's back
// channel behind fronts that demand a client certificate. It returns the transport options for them.
func (b *quirkBed) behindMutualTLS(serverName string) (trust, clientAuth string) {
	client, certFile, keyFile := b.selfSigned("gateway")
	clients := x509.NewCertPool()
	clients.AddCert(client.Leaf)
	trust = "tls_trust_pool file"
	front := func(origin, name string) string {
		cert, file, _ := b.selfSigned(name)
		trust += " " + file
		s := httptest.NewUnstartedServer(&httputil.ReverseProxy{Transport: testbed.Loopback, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(assert.Must(url.Parse(origin))) }})
		s.TLS = &tls.Config{Certificates: []tls.Certificate{cert}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: clients}
		s.Config.ErrorLog = log.New(io.Discard, "", 0)
		s.StartTLS()
		b.t.Cleanup(s.Close)
		return s.URL
	}
	provider := front(b.p.URL, "")
	b.url = front(b.u.URL, serverName) + testbed.MCPPath
	b.u.SetResource(b.url)
	b.challenges()
	b.resourceSays("authorization_servers", []string{provider})
	b.callsItself(provider, provider)
	b.providerSays("token_endpoint", provider+testbed.TokenPath, "registration_endpoint", provider+testbed.RegisterPath)
	return trust, "tls_client_auth " + certFile + " " + keyFile
}

func (b *quirkBed) transport(options ...string) {
	b.settings = "transport http {\n" + strings.Join(options, "\n") + "\n}\n"
}

// egressProxy tunnels, for the right password, to the given origins alone.
func egressProxy(t *testing.T, origins ...string) (address string, asked *sync.Map) {
	asked = new(sync.Map)
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(r.Host, true)
		if r.Header.Get("Proxy-Authorization") != "Basic dXNlcjpwcm94eS1wYXNz" || !strings.Contains(strings.Join(origins, " ")+" ", "https://"+r.Host+" ") {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		far, err := net.Dial("tcp", r.Host)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := http.NewResponseController(w).Hijack()
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near) }()
		_, _ = io.Copy(near, far)
	}))
	t.Cleanup(s.Close)
	return s.Listener.Addr().String(), asked
}

// nameServer knows one name, private.test, which is at 127.0.0.2.
func nameServer(t *testing.T) string {
	conn := assert.Must(net.ListenPacket("udp", "127.0.0.1:0"))
	t.Cleanup(func() { conn.Close() })
	go func() {
		for packet := make([]byte, 1500); ; {
			n, from, err := conn.ReadFrom(packet)
			var m dnsmessage.Message
			if err != nil || m.Unpack(packet[:n]) != nil {
				return
			}
			m.Response, m.Authoritative, m.Additionals = true, true, nil
			if q := m.Questions[0]; q.Name.String() != "private.test." {
				m.RCode = dnsmessage.RCodeNameError
			} else if q.Type == dnsmessage.TypeA {
				m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: &dnsmessage.AResource{A: [4]byte{127, 0, 0, 2}}}}
			}
			_, _ = conn.WriteTo(assert.Must(m.Pack()), from)
		}
	}()
	return conn.LocalAddr().String()
}

func TestTransport(t *testing.T) {
	g := newGateway(t)
	g.env = []string{"SERVER_NAME=mcp.test"}
	allTLS := func(b *quirkBed) { b.use(testbed.ProviderOptions{TLS: true}, testbed.UpstreamOptions{TLS: true}) }
	var asked *sync.Map
	viaProxy := func(b *quirkBed, password string) *sync.Map {
		allTLS(b)
		address, asked := egressProxy(b.t, b.p.URL, b.u.URL)
		b.settings = strings.Replace(b.settings, "{", "{\nnetwork_proxy url http://user:"+password+"@"+address, 1)
		return asked
	}
	unavailable := func(words ...string) func(*quirkBed) {
		return func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusServiceUnavailable, words...)
			answers(b.t, b.call("whoami").Page, http.StatusBadGateway, "cannot be reached")
			assert.Equal(b.t, "requests that arrived", len(b.u.Requests("/*"))+len(b.p.Requests("/*")), 0)
		}
	}
	runQuirksOn(g, []quirk{
		{"private CA", allTLS, func(b *quirkBed) {
			b.worksAndRefreshes()
			assert.Equal(b.t, "protocol", b.p.Requests(testbed.TokenPath)[0].Proto, "HTTP/2.0")
		}},
		{"private CA not trusted", func(b *quirkBed) { allTLS(b); b.settings = "" }, unavailable("unknown authority", "tls_trust_pool")},
		{"client certificate", func(b *quirkBed) { b.transport(b.behindMutualTLS("")) }, (*quirkBed).worksAndRefreshes},
		{"client certificate missing", func(b *quirkBed) { trust, _ := b.behindMutualTLS(""); b.transport(trust) }, unavailable("cannot be reached")},
		{"server name is the server's alone", func(b *quirkBed) {
			trust, clientAuth := b.behindMutualTLS("mcp.test")
			b.transport(trust, clientAuth, "tls_server_name {env.SERVER_NAME}")
		}, (*quirkBed).worksAndRefreshes},
		{"proxy", func(b *quirkBed) { asked = viaProxy(b, "proxy-pass") }, func(b *quirkBed) {
			b.worksAndRefreshes()
			for _, origin := range []string{b.p.URL, b.u.URL} {
				_, ok := asked.Load(strings.TrimPrefix(origin, "https://"))
				assert.Equal(b.t, "a tunnel to "+origin, ok, true)
			}
		}},
		{"proxy refuses, and is not bypassed", func(b *quirkBed) { viaProxy(b, "wrong") }, unavailable("the proxy answers with status 407")},
		leadsToPrivateHost("the guard holds behind a proxy", func(b *quirkBed, provider, _ string) {
			viaProxy(b, "proxy-pass")
			b.resourceSays("authorization_servers", []string{provider})
		}, "`allow_private_hosts 127.0.0.2`"),
		leadsToPrivateHost("the guard holds for a name, and under a server name", func(b *quirkBed, provider, _ string) {
			b.transport("resolvers "+nameServer(b.t), "tls_server_name {env.SERVER_NAME}")
			b.resourceSays("authorization_servers", []string{strings.Replace(provider, "http://127.0.0.2", "https://private.test", 1)})
		}, "`allow_private_hosts private.test`"),
		{"a challenge names a host that does not exist", func(b *quirkBed) {
			b.transport("resolvers " + nameServer(b.t))
			b.challenges(wwwAuth, `Bearer resource_metadata="https://unknown.test/metadata"`)
		}, nil},
		{"plain HTTP", func(b *quirkBed) {
			b.transport("resolvers " + nameServer(b.t))
			b.providerSays("token_endpoint", "http://private.test/token")
		}, func(b *quirkBed) { b.refuses("must use https") }},
		{"a script as the authorization endpoint", func(b *quirkBed) { b.providerSays("authorization_endpoint", "javascript://x/%0a1") },
			func(b *quirkBed) { b.refuses("must use https") }},
		{"a redirect from the token endpoint", func(b *quirkBed) {
			b.p.Intercept(testbed.TokenPath, testbed.Respond(307, "", "Location", "/moved"))
		}, func(b *quirkBed) { answers(b.t, b.login(), 502, "not followed"); b.sent("/moved", 0) }},
	})
}

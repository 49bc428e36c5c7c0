package mcpoauth

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// This file is a cluster of whole handlers on a storage that is far away. Time is
// simulated and nothing but storage takes any, so a duration is a count of round trips.

const roundTrip = 100 * time.Millisecond

// remote is the storage, the servers and their provider.
type remote struct {
	*testing.T
	log     *observer.ObservedLogs
	keys    *seal.Ring
	core    *zap.Logger
	callers context.Context

	mu            sync.Mutex
	values        map[string][]byte
	locks         map[string]bool
	calls         int // apart from the polls
	polls         int
	delay         time.Duration
	noLock        bool                       // Lock and Unlock do nothing
	fault         func(op, key string) error // errReplyLost and fs.ErrNotExist have their special meanings
	serials       map[string]int             // of each grant's newest refresh token
	reuses        int
	providerTakes time.Duration
	serve         func(*http.Request) *http.Response // in place of the MCP server, if it returns a reply
}

var errReplyLost = errors.New("the write has landed, but its reply is lost")

func onRemote(t *testing.T, test func(*remote)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		core, log := observer.New(zap.WarnLevel)
		r := &remote{T: t, keys: simKeys, log: log, core: zap.New(core), values: map[string][]byte{}, locks: map[string]bool{}, serials: map[string]int{}}
		defer time.Sleep(10 * time.Minute) // for the work in the background
		defer r.set(func() { r.fault = nil })
		var hangUp func()
		r.callers, hangUp = context.WithCancel(t.Context())
		defer hangUp()
		test(r)
		assert.Equal(t, "spent refresh tokens sent", r.reuses, 0)
	})
}

func (r *remote) set(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

// failOneIn has calls fail at random, in every way that they can.
func (r *remote) failOneIn(n int, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	r.set(func() {
		r.fault = func(op, _ string) error {
			switch {
			case random.IntN(n) != 0:
				return nil
			case random.IntN(2) == 0:
				return errSimFault
			case op == opLoad:
				return fs.ErrNotExist
			}
			return errReplyLost
		}
	})
}

// remoteClient is a node's connections to the storage.
type remoteClient struct {
	certmagic.Storage
	*remote
	pool       chan struct{}
	cutOff     bool
	failsAfter time.Duration // if set, every call does
	readsWork  bool          // even then
}

func (c *remoteClient) call(op, key string, do func() error) (err error) {
	c.pool <- struct{}{}
	defer func() { <-c.pool }()
	var delay, failsAfter time.Duration
	c.set(func() { delay, failsAfter = c.delay, c.failsAfter })
	if c.readsWork && op == opLoad {
		failsAfter = 0
	}
	time.Sleep(delay + failsAfter)
	c.set(func() {
		if op == opLoad && key == bellKey {
			c.polls++
		} else {
			c.calls++
		}
		if c.cutOff || failsAfter > 0 {
			err = errSimFault
		} else if c.fault != nil {
			err = c.fault(op, key)
		}
		if err == nil || errors.Is(err, errReplyLost) {
			err = errors.Join(err, do())
		}
	})
	return err
}

func (c *remoteClient) Load(_ context.Context, key string) (value []byte, err error) {
	err = c.call(opLoad, key, func() error {
		if value = c.values[key]; value == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	return value, err
}

func (c *remoteClient) Exists(ctx context.Context, key string) bool {
	_, err := c.Load(ctx, key)
	return err == nil
}

func (c *remoteClient) Store(_ context.Context, key string, value []byte) error {
	return c.call(opStore, key, func() error { c.values[key] = value; return nil })
}

func (c *remoteClient) Delete(_ context.Context, key string) error {
	return c.call(opDelete, key, func() error { delete(c.values, key); return nil })
}

// Lock fails at once if the lock is held, and a lock lasts for ever.
func (c *remoteClient) Lock(_ context.Context, name string) error {
	if c.noLock {
		return nil
	}
	return c.call(opLock, name, func() error {
		if c.locks[name] {
			return errors.New("held")
		}
		c.locks[name] = true
		return nil
	})
}

func (c *remoteClient) Unlock(_ context.Context, name string) error {
	if c.noLock {
		return nil
	}
	return c.call(opUnlock, name, func() error { delete(c.locks, name); return nil })
}

func reply(status int, body string) *http.Response {
	return &http.Response{
		StatusCode: status, Header: http.Header{"Content-Type": {"application/json"}},
		ContentLength: int64(len(body)), Body: io.NopCloser(strings.NewReader(body)),
	}
}

// RoundTrip is the provider, and servers that answer with whose token they got.
// The one at /open needs none. A token is "<person>.<serial>".
func (r *remote) RoundTrip(req *http.Request) (*http.Response, error) {
	var serve func(*http.Request) *http.Response
	var providerTakes time.Duration
	r.set(func() { serve, providerTakes = r.serve, r.providerTakes })
	person, _, _ := strings.Cut(strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer "), ".")
	switch document := simDocuments[req.URL.Path]; {
	case document != "":
		return reply(http.StatusOK, strings.Replace(document, `"token_endpoint"`, `"registration_endpoint":"`+simOrigin+`/register","token_endpoint"`, 1)), nil
	case req.URL.Path == "/register":
		return reply(http.StatusCreated, `{"client_id":"registered","token_endpoint_auth_method":"none"}`), nil
	case req.URL.Path == simTokenPath:
		defer time.Sleep(providerTakes)
		return r.issue(req), nil
	case person == "" && req.URL.Path != "/open":
		return reply(http.StatusUnauthorized, ""), nil
	case serve != nil:
		if resp := serve(req); resp != nil {
			return resp, nil
		}
	}
	return reply(http.StatusOK, "served "+person), nil
}

func (r *remote) issue(req *http.Request) *http.Response {
	r.mu.Lock()
	defer r.mu.Unlock()
	person, serial, refresh := strings.Cut(req.PostFormValue("code")+req.PostFormValue("refresh_token"), ".")
	if person = cmp.Or(person, "machine"); refresh && serial != fmt.Sprint(r.serials[person]) {
		r.reuses++
	}
	r.serials[person]++
	return reply(http.StatusOK, fmt.Sprintf(`{"access_token":"%s.%d","refresh_token":"%[1]s.%[2]d","expires_in":3600}`, person, r.serials[person]))
}

// remoteNode is a gateway process with 20 connections to the storage.
type remoteNode struct {
	h      *Handler
	r      *remote
	client *remoteClient
}

// start gives a node the servers demo, open, team and jobs, and so many more.
func (r *remote) start(more int) remoteNode {
	ctx, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	r.Cleanup(cancel)
	h := &Handler{PublicURL: simBase, Actor: "{person}", log: telemetry.NewLog(r.core), bodies: relay.NewReader(relay.DefaultMaxBody), Servers: []*Server{
		{Name: "demo", URL: simOrigin + "/mcp"},
		{Name: "open", URL: simOrigin + "/open"},
		{Name: "team", URL: simOrigin + "/mcp", Shared: []string{"manager"}},
		{Name: "jobs", URL: simOrigin + "/mcp", GrantType: "client_credentials", ClientID: "gateway", ClientSecret: "secret", Issuer: simOrigin},
	}}
	for i := range more {
		h.Servers = append(h.Servers, &Server{Name: fmt.Sprint("more", i), URL: simOrigin + "/mcp"})
	}
	assert.NoError(r, errors.Join(h.provisionCatalog(ctx), h.provisionAccess(ctx), h.provisionIdentity(ctx)))
	for _, s := range h.catalog.Servers {
		s.Transport, s.HTTP.Direct = r, r
	}
	client := &remoteClient{remote: r, pool: make(chan struct{}, 20)}
	h.node = &node{stores: newStores(nodeKey{gateway: simBase}), sessions: session.NewMemory(), gatewayTokens: approval.NewMemory()}
	h.store = h.node.stores.attach(client, r.keys, r.core)
	h.sessions = &session.Manager{Store: h.store, Memory: h.node.sessions, Catalog: h.catalog, Tasks: &task.Group{Exiting: caddy.Exiting}, Log: h.log}
	h.AuthorizationServer, h.Authenticate = new(AuthorizationServer), make(caddyhttp.RouteList, 1)
	assert.NoError(r, h.provisionApprovals(ctx))
	h.Authenticate = nil
	return remoteNode{h, r, client}
}

// connection is the person's to demo.
func (n remoteNode) connection(person string) session.Connection {
	return n.h.sessions.Connection(record.Identity{Actor: person}, upstream.Target{Server: n.h.catalog.Servers[0]})
}

func (n remoteNode) do(person, method, address, body string, headers ...string) *httptest.ResponseRecorder {
	req := httptest.NewRequestWithContext(n.r.callers, method, simBase+strings.TrimPrefix(address, simBase), strings.NewReader(body))
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	w, repl := httptest.NewRecorder(), caddy.NewReplacer()
	repl.Set("person", person)
	if err := n.h.ServeHTTP(w, caddyhttp.PrepareRequest(req, repl, w, new(caddyhttp.Server)), nil); err != nil {
		n.r.Error(err)
	}
	return w
}

func (n remoteNode) call(person, server string) *httptest.ResponseRecorder {
	return n.do(person, http.MethodPost, "/mcp/"+server, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"whoami"}}`)
}

func (n remoteNode) expect(w *httptest.ResponseRecorder, text string) {
	if n.r.Helper(); !strings.Contains(w.Body.String(), text) {
		n.r.Errorf("got %d %s, want %q", w.Code, w.Body, text)
	}
}

func (n remoteNode) expectServed(person string) {
	n.r.Helper()
	n.expect(n.call(person, "demo"), "served "+person)
}

// insist calls again for as long as it is told to, and returns how long that took.
func (n remoteNode) insist(person string) time.Duration {
	begun, w := time.Now(), n.call(person, "demo")
	for ; w.Code == http.StatusServiceUnavailable && time.Since(begun) < 5*time.Minute; w = n.call(person, "demo") {
		time.Sleep(time.Second)
	}
	n.expect(w, "served "+person)
	return time.Since(begun)
}

func (n remoteNode) redirect(w *httptest.ResponseRecorder) url.Values {
	if n.r.Helper(); w.Code/100 != 3 {
		n.r.Fatalf("got %d %s, want a redirect", w.Code, w.Body)
	}
	return assert.Must(url.Parse(w.Header().Get("Location"))).Query()
}

// connect begins a login here, and ends it on a node that may be another.
func (n remoteNode) connect(person, server string, end remoteNode) {
	n.r.Helper()
	state := n.redirect(n.do(person, http.MethodGet, "/oauth/mcp/connect/"+server, "")).Get("state")
	n.redirect(end.do(person, http.MethodGet, "/oauth/mcp/callback/"+server+"?"+url.Values{"state": {state}, "code": {person}}.Encode(), ""))
}

// connectMany returns so many people who have connected to demo.
func (n remoteNode) connectMany(prefix string, count int) (people []string) {
	for i := range count {
		people = append(people, fmt.Sprint(prefix, i))
		n.connect(people[i], "demo", n)
	}
	return people
}

// remoteGrant is what an approved client holds.
type remoteGrant struct {
	ClientID string `json:"client_id"`
	Access   string `json:"access_token"`
	Refresh  string `json:"refresh_token"`
}

func (n remoteNode) token(form url.Values) *httptest.ResponseRecorder {
	return n.do("", http.MethodPost, "/oauth/mcp/token", form.Encode(), "Content-Type", "application/x-www-form-urlencoded")
}

// approve has a connected person approve a new client for demo.
func (n remoteNode) approve(person string) (g remoteGrant) {
	assert.NoError(n.r, json.Unmarshal(n.do("", http.MethodPost, "/oauth/mcp/register", `{"redirect_uris":["http://127.0.0.1/"],"token_endpoint_auth_method":"none"}`).Body.Bytes(), &g))
	const verifier, challenge = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk", "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM"
	asked, _, err := n.h.approvals.Ask(url.Values{
		"client_id": {g.ClientID}, "response_type": {"code"}, "code_challenge": {challenge}, "code_challenge_method": {"S256"},
		"resource": {simBase + "/mcp/demo"}, "redirect_uri": {"http://127.0.0.1/"},
	}.Encode())
	assert.NoError(n.r, err)
	form := url.Values{"decision": {"approve"}, "request": {n.h.approvals.SealConsent(record.Identity{Actor: person}, asked)}}
	code := n.redirect(n.do(person, http.MethodPost, "/oauth/mcp/authorize", form.Encode(), "Content-Type", "application/x-www-form-urlencoded")).Get("code")
	return n.keep(g, n.token(url.Values{"client_id": {g.ClientID}, "grant_type": {"authorization_code"}, "code": {code}, "code_verifier": {verifier}}))
}

func (n remoteNode) refresh(g remoteGrant) *httptest.ResponseRecorder {
	return n.token(url.Values{"client_id": {g.ClientID}, "grant_type": {"refresh_token"}, "refresh_token": {g.Refresh}})
}

func (n remoteNode) keep(g remoteGrant, w *httptest.ResponseRecorder) remoteGrant {
	n.r.Helper()
	n.expect(w, "refresh_token")
	_ = json.Unmarshal(w.Body.Bytes(), &g) // expect has reported a bad reply
	return g
}

// all runs work for each person at the same time.
func all(people []string, work func(i int, person string)) {
	_ = task.Each(len(people), func(i int) error { work(i, people[i]); return nil })
}

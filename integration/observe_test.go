package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// manualExample returns the Caddyfile in the operations page that holds a word, with replacements.
func manualExample(t *testing.T, word string, oldNew ...string) string {
	for _, block := range strings.Split(string(assert.Must(os.ReadFile("../docs/operations.md"))), "```caddyfile\n")[1:] {
		if block, _, _ = strings.Cut(block, "```"); strings.Contains(block, word) {
			return strings.NewReplacer(oldNew...).Replace(block)
		}
	}
	t.Fatalf("no example has %q", word)
	return ""
}

// logged returns some fields of each line that a logger wrote.
func logged(log, logger string, fields ...string) (lines []string) {
	for text := range strings.Lines(log) {
		var line map[string]any
		if json.Unmarshal([]byte(text), &line) == nil && strings.HasPrefix(fmt.Sprint(line["logger"]), logger) {
			var values []string
			for _, field := range fields {
				if value := line[field]; value != nil && value != "" {
					values = append(values, fmt.Sprint(value))
				}
			}
			lines = append(lines, strings.Join(values, " "))
		}
	}
	return lines
}

func TestMetricsSurviveReloadsAndNameNobody(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{JSON: true})
	w.site = fmt.Sprintf("mcp_oauth {\npublic_url %s/b\nencryption_key %s\nactor %s\nserver second %s\n}", w.origin, w.keys, w.actor, w.upstream.Endpoint)
	settings := w.settings("", "tools deny write")
	w.start(settings)
	scrape := func() string { return w.adminCall(http.MethodGet, "/metrics", "").Body }
	alice := w.connected("alice")
	whoami(alice, "demo")
	whoami(w.person("bob"), "demo@private")
	assert.Must(alice.CallTool("/b/mcp/second", "whoami", nil))
	assert.Must(alice.CallTool("/mcp/demo", "write", nil))
	w.reload(settings)
	w.provider.ExpireAccessTokens()
	whoami(alice, "demo")

	w.upstream.SetHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", eventStream)
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	stream, err := alice.Client().Get(w.publicURL + "/mcp/demo")
	assert.NoError(t, err)
	text := scrape()
	for _, line := range []string{
		`requests_total{code="200",server="demo"} 3`, `requests_total{code="403",server="demo"} 1`,
		`requests_total{code="not_connected",server="demo"} 1`, `requests_total{code="not_connected",server="second"} 1`,
		`logins_total{outcome="started",server="demo"} 1`, `logins_total{outcome="ok",server="demo"} 1`,
		`refreshes_total{outcome="ok",server="demo"} 1`, `lease_waits_total 0`, `lease_takeovers_total 0`, `cache_entries 1`, `open_streams 1`,
	} {
		assert.Contains(t, text, "\ncaddy_mcp_oauth_"+line+"\n")
	}
	assert.Lacks(t, text, "alice", "bob", "private", "cache_hits_total 0", "cache_misses_total 0")
	assert.NoError(t, stream.Body.Close())
	assert.Eventually(t, "the stream is counted out", func() bool { return strings.Contains(scrape(), "open_streams 0\n") })
}

func TestAuditLogHasOneLineForEachEvent(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	file := filepath.Join(w.home, "audit.log")
	w.global = strings.Trim(manualExample(t, "log audit", "/var/log/caddy/mcp-audit.log", file), "{\n")
	w.global = strings.TrimSuffix(w.global, "}")
	w.start(w.settings(withSignIn+"tenant one", "tools deny write"))
	alice := w.person("alice")
	assert.NoError(t, assert.Must(alice.SignIn(t.Context(), w.publicURL+"/mcp/demo")).Close())
	whoami(alice, "demo")
	assert.Must(alice.CallTool("/mcp/demo", "write", nil))
	assert.Must(alice.Get("/oauth/mcp/callback/demo?state=demo.x&code=y"))
	w.provider.RevokeGrants()
	whoami(alice, "demo")
	whoami(alice, "demo")
	var status struct {
		Clients []struct {
			RevokeURL string `json:"revoke_url"`
		}
	}
	assert.NoError(t, assert.Must(alice.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).JSON(&status))
	assert.Must(alice.Do(http.MethodPost, status.Clients[0].RevokeURL, ""))
	assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", ""))
	w.adminCall(http.MethodPost, "/mcp-oauth/remove?tenant=one&actor=bob", "")

	log := string(assert.Must(os.ReadFile(file)))
	assert.Equal(t, "the audit log", strings.Join(logged(log, "", "msg", "tenant", "actor", "server", "tool", "outcome", "client", "by", "counts"), "\n"), `connect one alice demo
approval one alice demo Test client
refusal one alice demo write
refusal one alice demo
refresh failure one alice demo invalid_grant
revocation one alice demo Test client the person
disconnect one alice demo alice
removal one bob map[not_found:1]`)
	assert.Lacks(t, log, w.provider.Secrets()...)
}

func TestAccessLogPlaceholders(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.site = manualExample(t, "log_append", "log\n", "") + "log_append account {http.mcp_oauth.account}"
	w.start(w.settings("", ""))
	alice := w.connected("alice")
	assert.Must(alice.CallTool("/mcp/demo", "echo", map[string]any{"text": strings.Repeat("an argument ", 10000)}))
	assert.Must(alice.Call("/mcp/demo", "prompts/get", map[string]any{"name": "a prompt"}, "Mcp-Name", "made up"))
	assert.Must(w.person("bob").CallTool("/mcp/demo@work", "{env.HOME}\nx", nil))
	for _, want := range []string{"alice", "alice demo tools/call echo", "alice demo prompts/get", "bob demo work tools/call {env.HOME} x"} {
		assert.Eventually(t, "the access log has "+want, func() bool {
			return strings.Contains("\n"+strings.Join(logged(w.log(), "http.log.access", "actor", "server", "account", "mcp_method", "tool"), "\n")+"\n", "\n"+want+"\n")
		})
	}
	assert.Lacks(t, w.log(), "an argument")
}

func TestLogFilterForEarlierHandlers(t *testing.T) {
	t.Parallel()
	signIn := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-User") == "broken" {
			panic(http.ErrAbortHandler)
		}
		http.Redirect(w, r, "/sign-in?then="+url.QueryEscape(r.Header.Get("X-Forwarded-Uri")), http.StatusFound)
	}))
	defer signIn.Close()
	g := newGateway(t)
	g.startWith(manualExample(t, "hide_oauth_queries", "log default {", "default_bind 127.0.0.1\nlog default {\nlevel debug",
		"mcp.example.com {", g.origin+" {\nforward_auth "+signIn.URL+" {\nuri /check\n}"))
	const callback = "/oauth/mcp/callback/demo?code=the-code&state=the-state"
	answers(t, assert.Must(g.person("lapsed").Do(http.MethodGet, callback, "", "Referer", g.origin+callback)), http.StatusFound)
	answers(t, assert.Must(g.person("broken").Do(http.MethodGet, callback, "")), http.StatusBadGateway)
	assert.Eventually(t, "both are logged", func() bool { return len(logged(g.log(), "http.log.access")) == 2 })
	assert.Contains(t, g.log(), `"uri":"/oauth/mcp/callback/demo"`, "http.log.error", "upstream roundtrip")
	assert.Lacks(t, g.log(), "the-code", "the-state")
}

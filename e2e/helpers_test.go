package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"os"
	"regexp"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

const (
	patience = 2 * time.Minute
	password = "test password"
)

// connectLink finds the link in a refusal's message, where a person would.
var connectLink = regexp.MustCompile(`http://[\w.:]+/oauth/mcp/connect/\w+`)

func TestMain(m *testing.M) {
	// The conformance suite runs this binary as the client under test.
	if os.Getenv("MCP_CONFORMANCE_SCENARIO") != "" {
		rig.Main(driveScenario)
	}
	m.Run()
}

// startGateway runs a Caddy with these mcp_oauth settings and returns its URL.
func startGateway(t rig.T, settings string) string {
	t.Helper()
	addr := rig.Addr()
	rig.StartCaddy(t, site(addr, "http://"+addr, settings))
	return "http://" + addr
}

// site names no host, so that a foreign Host reaches the gateway's own check.
func site(addr, publicURL, settings string) string {
	return fmt.Sprintf(`http://:%s {
		mcp_oauth {
			public_url %s
			encryption_key %s
			%s
		}
	}`, rig.Port(addr), publicURL, rig.Key, settings)
}

// basicAuth is the setting that lets alice and bob in with their password.
func basicAuth(t *testing.T) string {
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
	rig.Check(t, err)
	return fmt.Sprintf("authenticate {\nbasic_auth {\nalice %s\nbob %[1]s\n}\n}\n", hash)
}

func basicHeader(name string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(name+":"+password))
}

// startScript runs a Node.js server that takes its port from PORT.
func startScript(t *testing.T, addr string, env []string, script string, args ...string) *rig.Process {
	t.Helper()
	return rig.Start(t, addr, append(env, "PORT="+rig.Port(addr)), rig.Node(t, script, args...)...)
}

// ask sends JSON to one of our scripts and decodes the answer.
func ask[Answer any](url string, question any) (answer Answer, err error) {
	body, err := json.Marshal(question)
	if err != nil {
		return answer, err
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Post(url, "application/json", bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(resp.Body)
		return answer, fmt.Errorf("%s: %s", resp.Status, text)
	}
	return answer, json.NewDecoder(resp.Body).Decode(&answer)
}

// relay passes each request, Host included, to the address that next returns.
func relay(next func() string) http.Handler {
	return &httputil.ReverseProxy{Transport: testbed.Loopback, Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host = "http", next()
		if r.Out.Body != nil {
			peekBody(r.Out) // net/http cuts a reply that begins while the request body is being read
		}
	}}
}

// peekBody reads a request's body and puts it back.
func peekBody(r *http.Request) []byte {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	return body
}

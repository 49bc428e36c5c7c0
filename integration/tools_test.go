package integration

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func TestToolRulesWithTheSDK(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"JSON", "SSE", "HTTP+SSE"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{JSON: transport == "JSON", Stateful: true})
			w.start(w.settings("", "tools allow w*\ntools deny write"))
			alice, endpoint := w.connected("alice"), w.publicURL+"/mcp/demo"
			var via mcp.Transport = &mcp.StreamableClientTransport{Endpoint: endpoint, HTTPClient: alice.Client()}
			if transport == "HTTP+SSE" {
				w.upstream.SetHandler(mcp.NewSSEHandler(func(*http.Request) *mcp.Server { return w.upstream.MCP }, nil))
				via = &mcp.SSEClientTransport{Endpoint: endpoint, HTTPClient: alice.Client()}
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			client, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(ctx, via, nil)
			assert.NoError(t, err)
			defer client.Close()

			list, err := client.ListTools(ctx, nil)
			assert.NoError(t, err)
			assert.Equal(t, "tools", len(list.Tools), 1)
			_, err = client.CallTool(ctx, &mcp.CallToolParams{Name: list.Tools[0].Name})
			assert.NoError(t, err)
			_, err = client.CallTool(ctx, &mcp.CallToolParams{Name: "write"})
			if transport == "HTTP+SSE" { // its client reads only the status
				assert.Contains(t, fmt.Sprint(err), "403")
			} else {
				assert.Contains(t, fmt.Sprint(err), `"write" is not allowed`)
			}
		})
	}
}

func TestToolRulesRefuseWhatCouldSlipPast(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "server free $UPSTREAM", "tools deny write")
	alice := w.connected("alice")
	connect(t, alice, "free")
	w.upstream.SetHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write(testbed.Body(r)) }))
	call := func(params string) string {
		return `{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{` + params + `}}`
	}
	echo, write := call(`"name":"echo"`), call(`"name":"write"`)
	for _, row := range []struct {
		body         string
		status, code int
		headers      []string
	}{
		{write, 200, mcpwire.CodeInvalidParams, nil},
		{call(`"n\u0061me":"\u0057rite"`), 200, mcpwire.CodeInvalidParams, nil},
		{"[" + echo + "," + write + "]", 200, mcpwire.CodeInvalidParams, nil},
		{`{"method":"tools/call","params":{"name":"write"}}`, 403, mcpwire.CodeInvalidParams, nil},
		{call(`"name":"write","name":"echo"`), 400, mcpwire.CodeInvalidRequest, nil},
		{call(`"name":"echo","Name":"write"`), 400, mcpwire.CodeInvalidRequest, nil},
		{echo + write, 400, mcpwire.CodeInvalidRequest, nil},
		{echo, 400, mcpwire.CodeInvalidRequest, []string{"Content-Encoding", "gzip"}},
		{call(`"name":"+AHc-rite"`), 400, mcpwire.CodeInvalidRequest, []string{"Content-Type", "application/json; charset=utf-7"}},
		{echo, 400, mcpwire.CodeHeaderMismatch, []string{"Mcp-Name", "write"}},
		{write, 400, mcpwire.CodeHeaderMismatch, []string{"Mcp-Name", "echo"}},
		{write, 400, mcpwire.CodeHeaderMismatch, []string{"Mcp-Method", "ping"}},
	} {
		sent := len(w.upstream.Requests("*"))
		for _, method := range mcpMethods {
			page := assert.Must(alice.Do(method, "/mcp/demo", row.body, append([]string{"Content-Type", "application/json"}, row.headers...)...))
			answers(t, page, row.status, fmt.Sprintf(`"code":%d`, row.code))
		}
		assert.Equal(t, "requests sent on for "+row.body, len(w.upstream.Requests("*")), sent)
		assert.Equal(t, "without rules", assert.Must(alice.CallRaw("/mcp/free", row.body, row.headers...)).Body, row.body)
	}
	allowed := "[ " + echo + ", " + call(`"name":"echo","arguments":{"name":"write","n":1e400}`) + "]"
	assert.Equal(t, "an allowed batch", assert.Must(alice.CallRaw("/mcp/demo", allowed)).Body, allowed)
}

func TestToolRulesFilterEveryKindOfList(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "tools deny write")
	alice := w.connected("alice")
	const (
		ask  = `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`
		full = `{"id":1,"result":{"tools":[{"name":"write"},null,{"name":"echo"},{"name":7}],"nextCursor":"c"}}`
		cut  = `{"id":1,"result":{"tools":[{"name":"echo"}],"nextCursor":"c"}}`
	)
	for name, row := range map[string]struct{ method, request, contentType, encoding, reply, want string }{
		"JSON":             {"POST", ask, "application/json", "", full, cut},
		"mislabelled":      {"POST", ask, "text/plain", "", full, cut},
		"a batch":          {"POST", `[{"id":2,"method":"ping"},` + ask + `]`, "application/json", "", `[{"id":2},` + full + `]`, `[{"id":2},` + cut + `]`},
		"an event":         {"POST", ask, eventStream, "", ": hi\n\nid: 1\ndata:\n\ndata: " + full[:8] + "\ndata: " + full[8:] + "\n\n", ": hi\n\nid: 1\ndata:\n\ndata: " + cut[:8] + "\ndata: " + cut[8:] + "\n\n"},
		"a resumed stream": {"GET", "", eventStream, "", "id: 2\ndata: " + full + "\n\n", "id: 2\ndata: " + cut + "\n\n"},
		"compressed":       {"POST", ask, "application/json", "gzip", full, ""},
		"broken":           {"POST", ask, "application/json", "", full[:50], ""},
	} {
		w.upstream.SetHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Accept-Encoding") != "" {
				t.Errorf("%s: the server may compress", name)
			}
			w.Header().Set("Content-Type", row.contentType)
			w.Header().Set("Content-Encoding", row.encoding)
			_, _ = io.WriteString(w, row.reply)
		}))
		page := assert.Must(alice.Do(row.method, "/mcp/demo", row.request, "Content-Type", "application/json", "Accept-Encoding", "gzip", "Last-Event-ID", "1"))
		if row.want == "" {
			answers(t, page, http.StatusBadGateway, "withheld")
		} else {
			assert.Equal(t, name, page.Body, row.want)
		}
	}
}

package main

import (
	"fmt"
	"strings"
	"time"
)

// work is one kind of request, and the reply that it must get.
type work struct {
	path   string
	method string
	body   string
	asks   *reply // of the upstream
	gets   *reply // from the proxy
}

var (
	smallCall = toolCall(1<<10, toolResult("small", 1<<10))
	eventCall = toolCall(1<<10, asEvents(toolResult("events", 1<<10)))
	upload    = toolCall(1<<20, smallCall.asks)
	download  = toolCall(1<<10, toolResult("large", 10<<20))
	toolLists = map[int]work{100: toolList(100), 1000: toolList(1000), 10000: toolList(10000)}

	openCall     = smallCall.at(openServer)
	slowOpenCall = toolCall(1<<10, delayed(toolResult("slow", 1<<10))).at(openServer)
)

// at is the same work for another of the gateway's servers.
func (w work) at(server string) work {
	w.path = "/mcp/" + server
	return w
}

// reply is a canned body, with the name of the token's holder between head and tail.
type reply struct {
	name       string
	head, tail []byte
	last       []byte // if set, the reply is a stream, and this follows after a flush
	delay      time.Duration
}

// replyHeader names the reply that a request wants.
const replyHeader = "Mcp-Param-Reply"

var replies = map[string]*reply{}

func newReply(name, fields string) *reply {
	replies[name] = &reply{name: name, head: []byte(`{"jsonrpc":"2.0","id":1,"result":{"_meta":{"user":"`), tail: []byte(`"},` + fields + `}}`)}
	return replies[name]
}

func (r *reply) length(user string) int { return len(r.head) + len(user) + len(r.tail) + len(r.last) }

func toolResult(name string, size int) *reply {
	return newReply(name, `"content":[{"type":"text","text":"`+prose(size-100)+`"}]`)
}

func delayed(r *reply) *reply {
	r.delay = time.Second
	return r
}

// asEvents makes r two events: progress, then the result.
func asEvents(r *reply) *reply {
	r.last = fmt.Appendf(nil, "event: message\ndata: %s%s\n\n", r.head, r.tail)
	r.head = []byte("event: message\ndata: " + `{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":1,"progress":1,"message":"`)
	r.tail = []byte("\"}}\n\n")
	return r
}

func toolCall(size int, r *reply) work {
	body := `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read_item","arguments":{"text":"` + prose(size-100) + `"}}}`
	return work{mcpPath, "tools/call", body, r, r}
}

// toolRules cut every second tool out of a toolList.
const toolRules = "tools allow read_* write_*\ntools deny write_*"

func toolList(n int) work {
	var all, allowed []string
	for i := range n {
		tool := fmt.Sprintf(`{"name":"%s_%05d","description":"%s","inputSchema":{"type":"object","properties":{"id":{"type":"string"}},"required":["id"]}}`,
			[]string{"read", "write"}[i%2], i, prose(300))
		if all = append(all, tool); i%2 == 0 {
			allowed = append(allowed, tool)
		}
	}
	list := func(name string, tools []string) *reply {
		return newReply(fmt.Sprint(name, n), `"tools":[`+strings.Join(tools, ",")+`]`)
	}
	return work{mcpPath, "tools/list", `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`, list("all", all), list("allowed", allowed)}
}

func prose(size int) string {
	const words = "Some words to fill a message with. "
	return strings.Repeat(words, size/len(words)+1)[:size]
}

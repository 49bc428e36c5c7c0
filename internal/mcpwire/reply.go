package mcpwire

import (
	"bytes"
	"encoding/json"
	"net/http"
)

// Error codes. The gateway's own lie outside the range that JSON-RPC reserves.
const (
	CodeInvalidRequest = -32600
	CodeInvalidParams  = -32602
	CodeHeaderMismatch = -32020
	CodeConnect        = 4030 // a person must connect, or grant more scope
	CodeRefused        = 4000
	CodeUnavailable    = 5030
)

// Error is a JSON-RPC error.
type Error struct {
	Code    int               `json:"code"`
	Message string            `json:"message"`
	Data    map[string]string `json:"data,omitempty"`
	Tool    string            `json:"-"` // the one refused, for the audit log
}

func (e *Error) Error() string { return e.Message }

type response struct {
	JSONRPC string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id"`
	Error   *Error          `json:"error,omitempty"`
	Result  any             `json:"result,omitempty"`
}

// Refuse returns the reply that gives e to every request in the body.
func (b Body) Refuse(e *Error) any {
	var replies []response
	for _, m := range b.Messages {
		if m.IsRequest() {
			replies = append(replies, response{JSONRPC: "2.0", ID: m.ID, Error: e})
		}
	}
	switch {
	case len(replies) == 0:
		return response{JSONRPC: "2.0", Error: e}
	case b.Batch:
		return replies
	}
	return replies[0]
}

// RefusalStatus is the status under which clients show a refusal's text.
// After a 200, a client that probed with server/discover would hide it.
func (b Body) RefusalStatus() int {
	for _, m := range b.Messages {
		if m.IsRequest() && m.Method != "server/discover" {
			return http.StatusOK
		}
	}
	return http.StatusForbidden
}

// connectKey names the gateway's own input request. Every body is searched for
// its suffix, which is quick because "~" is rare.
const (
	connectSuffix = "~mcp_oauth"
	connectKey    = "connect" + connectSuffix
)

// AskToOpen returns a result that has the client open link and try again, or
// nil if this request cannot take one. Only revision 2026-07-28 has them.
func (b Body) AskToOpen(data []byte, link, message string) any {
	if b.Batch || len(b.Messages) == 0 {
		return nil
	}
	m := b.Messages[0]
	if m.ID == nil || m.Method != "tools/call" && m.Method != "prompts/get" && m.Method != "resources/read" {
		return nil
	}
	var request struct {
		Params struct {
			Meta struct {
				Capabilities struct {
					Elicitation struct{ URL *struct{} }
				} `json:"io.modelcontextprotocol/clientCapabilities"`
			} `json:"_meta"`
			// Asking in the middle of the server's own exchange would lose these.
			InputResponses, RequestState any
		}
	}
	p := &request.Params
	if json.Unmarshal(data, &request) != nil || p.Meta.Capabilities.Elicitation.URL == nil || p.InputResponses != nil || p.RequestState != nil {
		return nil
	}
	return response{JSONRPC: "2.0", ID: m.ID, Result: map[string]any{
		"resultType": "input_required",
		"inputRequests": map[string]any{connectKey: map[string]any{
			"method": "elicitation/create",
			"params": map[string]string{"mode": "url", "url": link, "message": message},
		}},
	}}
}

// TakeAnswer removes the client's answer to AskToOpen from a request, and
// returns its action. A request without one comes back as it is.
func TakeAnswer(data []byte) (rest []byte, action string) {
	if !bytes.Contains(data, []byte(connectSuffix)) {
		return data, ""
	}
	var request, params, answers map[string]json.RawMessage
	var answer struct{ Action string }
	if json.Unmarshal(data, &request) != nil || json.Unmarshal(request["params"], &params) != nil ||
		json.Unmarshal(params["inputResponses"], &answers) != nil || json.Unmarshal(answers[connectKey], &answer) != nil || answer.Action == "" {
		return data, ""
	}
	delete(answers, connectKey)
	params["inputResponses"], _ = json.Marshal(answers)
	if len(answers) == 0 {
		delete(params, "inputResponses")
	}
	request["params"], _ = json.Marshal(params)
	rest, _ = json.Marshal(request)
	return rest, answer.Action
}

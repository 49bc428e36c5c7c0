package mcpwire

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/go-json-experiment/json/jsontext"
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
	Code    int    `json:"code"`
	Message string `json:"message"`
	Data    any    `json:"data,omitempty"`
	Tool    string `json:"-"` // the one refused, for the audit log
}

func (e *Error) Error() string { return e.Message }

type response struct {
	JSONRPC string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id,omitempty"` // MCP has no null ID
	Error   *Error          `json:"error,omitempty"`
	Result  any             `json:"result,omitempty"`
}

// Refuse returns the reply that gives e to every request in the body.
func (b Body) Refuse(e *Error) any {
	var replies []response
	for _, m := range b.Messages {
		if m.IsRequest() {
			replies = append(replies, response{JSONRPC: "2.0", ID: m.replyID(), Error: e})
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

// replyID returns the message's ID if it is a string or a number, as a reply's has to be.
func (m Message) replyID() []byte {
	if kind := jsontext.Value(m.ID).Kind(); kind != '"' && kind != '0' {
		return nil
	}
	return m.ID
}

// HasRequest reports whether a reply can name what it answers.
func (b Body) HasRequest() bool {
	return slices.ContainsFunc(b.Messages, func(m Message) bool { return m.IsRequest() && m.replyID() != nil })
}

// HasCall reports whether clients show the text of an error that comes under
// status 200. One that has probed with server/discover hides it.
func (b Body) HasCall() bool {
	return b.HasRequest() && slices.ContainsFunc(b.Messages, func(m Message) bool { return m.IsRequest() && m.Method != "server/discover" })
}

// ErrorIn returns the error in a server's reply, or nil if it is no JSON-RPC error.
func ErrorIn(reply []byte) *Error {
	var r struct {
		Error struct {
			Code    *int
			Message string
			Data    json.RawMessage
		}
	}
	if json.Unmarshal(reply, &r) != nil || r.Error.Code == nil {
		return nil
	}
	e := &Error{Code: *r.Error.Code, Message: r.Error.Message}
	if r.Error.Data != nil {
		e.Data = r.Error.Data
	}
	return e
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
	if m.replyID() == nil || m.Method != "tools/call" && m.Method != "prompts/get" && m.Method != "resources/read" {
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

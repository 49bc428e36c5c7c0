package mcpwire

import (
	"encoding/base64"
	"fmt"
	"mime"
	"net/http"
	"regexp"
	"strings"
)

// ToolRules decides which tools can be listed and called.
type ToolRules struct{ allow, deny *regexp.Regexp }

// NewToolRules compiles globs, in which * and ? match any characters. With no
// allow globs, every tool that is not denied is allowed.
func NewToolRules(allow, deny []string) *ToolRules {
	return &ToolRules{compileGlobs(allow, false), compileGlobs(deny, true)}
}

const maxToolName = 1024

// Allows reports whether the tool may be used.
func (t *ToolRules) Allows(name string) bool {
	return name != "" && len(name) <= maxToolName && name == loosen(name) &&
		(t.allow == nil || t.allow.MatchString(name)) && (t.deny == nil || !t.deny.MatchString(name))
}

// Judge reads a request as the server will, and refuses it if it calls a tool
// that is not allowed or could be read in more than one way.
func (t *ToolRules) Judge(h http.Header, data []byte) (Body, *Error) {
	if !isPlainJSON(h) {
		return Body{}, &Error{Code: CodeInvalidRequest, Message: "This server has tool rules, so a request must be uncompressed application/json in UTF-8."}
	}
	body, err := Parse(data)
	if err != nil {
		return body, &Error{Code: CodeInvalidRequest, Message: fmt.Sprintf("The request is not clear JSON-RPC: %.200v.", err)}
	}
	for _, m := range body.Messages {
		isCall := resembles(m.Method, "tools/call")
		if !mirrors(h["Mcp-Method"], m.Method) || isCall && !mirrors(h["Mcp-Name"], m.Name) {
			return body, &Error{Code: CodeHeaderMismatch, Message: "The Mcp-Method or Mcp-Name header does not match the request's body."}
		}
		if isCall && !t.Allows(m.Name) {
			return body, &Error{Code: CodeInvalidParams, Message: fmt.Sprintf("The tool %.128q is not allowed by this gateway.", m.Name), Tool: m.Name}
		}
	}
	return body, nil
}

func isPlainJSON(h http.Header) bool {
	types, encodings := h["Content-Type"], h["Content-Encoding"]
	if len(types) != 1 || len(encodings) > 1 || len(encodings) == 1 && !strings.EqualFold(encodings[0], "identity") {
		return false
	}
	if types[0] == "application/json" {
		return true
	}
	mediaType, params, err := mime.ParseMediaType(types[0])
	charset, given := params["charset"]
	return err == nil && mediaType == "application/json" && !strings.Contains(types[0], "*") && (!given || strings.EqualFold(charset, "utf-8"))
}

// mirrors reports whether every value of a header that repeats the body agrees with it.
func mirrors(values []string, want string) bool {
	for _, value := range values {
		if encoded, ok := strings.CutPrefix(value, "=?base64?"); ok {
			decoded, err := base64.StdEncoding.DecodeString(strings.TrimSuffix(encoded, "?="))
			if err != nil {
				return false
			}
			value = string(decoded)
		}
		if value != want {
			return false
		}
	}
	return true
}

// ListsTools reports whether a reply to the body may hold a tool list.
func (b Body) ListsTools() bool {
	for _, m := range b.Messages {
		if resembles(m.Method, "tools/list") {
			return true
		}
	}
	return false
}

package access

import (
	"encoding/json"
	"net/http"
	"regexp"
	"strings"
)

const (
	authPrefix   = "http.auth."
	headerPrefix = "http.request.header."
	varPrefix    = "http.vars."
)

// inputs is what an allow rule reads that authenticate may have set.
// Variables are listed as their placeholders.
type inputs struct{ headers, placeholders []string }

var (
	placeholderKey = regexp.MustCompile(`\{([A-Za-z_][\w.:/-]*)\}`)
	liveKey        = regexp.MustCompile(`^(http\.(request|regexp|mcp_oauth)|env|file|system|time)\.|^http\.vars\.client_ip$`)
	matcherCall    = regexp.MustCompile(`\b(header|vars)(_regexp)?\s*\(`)
	quotedName     = regexp.MustCompile(`['"]([\w.-]+)['"]`)
)

// inputsOf reads a rule's JSON.
func inputsOf(rule []byte) (in inputs) {
	for _, m := range placeholderKey.FindAllSubmatch(rule, -1) {
		in.add(string(m[1]))
	}
	var tree any
	_ = json.Unmarshal(rule, &tree) // loading the matchers reports a fault
	in.walk("", tree)
	return in
}

func (in *inputs) walk(key string, value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			in.walk(key, item)
		}
	case map[string]any:
		for name, item := range value {
			in.addField(key, name)
			in.walk(name, item)
		}
	case string: // in an expression that calls these matchers, any quoted word may be the name
		for _, call := range matcherCall.FindAllStringSubmatch(value, -1) {
			for _, word := range quotedName.FindAllStringSubmatch(value, -1) {
				in.addField(call[1], word[1])
			}
		}
	}
}

func (in *inputs) addField(matcher, name string) {
	switch matcher = strings.TrimSuffix(matcher, "_regexp"); {
	case matcher == "header":
		in.add(headerPrefix + name)
	case matcher == "vars" && !strings.HasPrefix(name, "{"):
		in.add(varPrefix + name)
	}
}

func (in *inputs) add(key string) {
	if name, isHeader := strings.CutPrefix(key, headerPrefix); isHeader {
		in.headers = append(in.headers, http.CanonicalHeaderKey(name))
	} else if !liveKey.MatchString(key) {
		in.placeholders = append(in.placeholders, key)
	}
}

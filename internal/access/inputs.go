package access

import (
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

const (
	authPrefix    = "http.auth."
	userKey       = authPrefix + "user.id"
	headerPrefix  = "http.request.header."
	cookiePrefix  = "http.request.cookie."
	capturePrefix = "http.regexp."
	varPrefix     = "http.vars."
)

// inputs is what a rule or a template reads that the caller may have sent, or
// authenticate may have set.
type inputs struct {
	headers      []string
	query        bool
	placeholders []string // variables are listed as their placeholders
	captures     []string // the placeholders of regular expressions
	unknown      bool     // a plugin's matcher may read anything
}

var (
	placeholderKey = regexp.MustCompile(`\{([A-Za-z_][\w.:/-]*)\}`)
	liveKey        = regexp.MustCompile(`^(http\.(request|mcp_oauth)|env|file|system|time)\.|^http\.vars\.client_ip$`)
	queryKey       = regexp.MustCompile(`^http\.request\.(orig_)?uri($|_escaped|\.(prefixed_)?query)`)
	ownMatcher     = regexp.MustCompile(`^((header|vars|path)(_regexp)?|(client|remote)_ip|expression|not|query|method|host|protocol|tls|file)$`)
	matcherCall    = regexp.MustCompile(`\b(header|vars|query|ph)(_regexp)?\s*\(`)
	quotedName     = regexp.MustCompile(`['"]([\w.-]+)['"]`)
)

// inputsOfRule reads a rule's JSON.
func inputsOfRule(rule []byte) inputs {
	in := inputsOf(string(rule))
	var tree any
	_ = json.Unmarshal(rule, &tree) // loading the matchers reports a fault
	in.walk("", tree)
	return in
}

// HeadersIn returns the request headers that templates name.
func HeadersIn(templates ...string) []string { return inputsOf(templates...).headers }

// inputsOf reads the placeholders in templates.
func inputsOf(templates ...string) (in inputs) {
	for _, m := range placeholderKey.FindAllStringSubmatch(strings.Join(templates, " "), -1) {
		in.add(m[1])
	}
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
			if namesMatcher := key == "" || key == "not"; namesMatcher && !ownMatcher.MatchString(name) {
				in.unknown = true
			}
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
	case matcher == "query":
		in.query = true
	case matcher == "vars" && !strings.HasPrefix(name, "{"):
		in.add(varPrefix + name)
	case matcher == "ph" && strings.HasPrefix(name, "http."): // the long form of a placeholder in an expression
		in.add(name)
	}
}

func (in *inputs) add(key string) {
	switch name, isHeader := strings.CutPrefix(key, headerPrefix); {
	case isHeader:
		in.headers = union(in.headers, http.CanonicalHeaderKey(name))
	case strings.HasPrefix(key, cookiePrefix):
		in.headers = union(in.headers, "Cookie")
	case queryKey.MatchString(key):
		in.query = true
	case strings.HasPrefix(key, capturePrefix):
		in.captures = union(in.captures, key)
	case !liveKey.MatchString(key):
		in.placeholders = union(in.placeholders, key)
	}
}

func union(list []string, more ...string) []string {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

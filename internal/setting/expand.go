// Package setting reads config values as people write them: with placeholders
// for the environment and for files, and with stray spaces and separators.
package setting

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

var lonePlaceholder = regexp.MustCompile(`^\{([A-Z_][A-Z0-9_]*|\w+\.[^{}"]+)\}$`)

// Expand resolves {env.*} and {file.*} in a setting.
func Expand(name string, value *string) error {
	// An unknown placeholder is an error only if it is the whole value. Within a
	// value, braces may be part of a secret or of JSON.
	resolved, err := caddy.NewReplacer().ReplaceOrErr(*value, true, lonePlaceholder.MatchString(*value))
	if err != nil {
		return fmt.Errorf("%s: %w; use {env.NAME} with the variable set, or {file.PATH} with the file readable", name, err)
	}
	*value = strings.TrimSpace(strings.TrimPrefix(resolved, "\uFEFF"))
	return nil
}

// ExpandValues is Expand for each value of a map.
func ExpandValues(name string, values map[string]string) error {
	for key, value := range values {
		if err := Expand(name, &value); err != nil {
			return err
		}
		values[key] = value
	}
	return nil
}

var ipv6Literal = regexp.MustCompile(`\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*\]`)

// ExpandList is Expand for a list, in which one value may hold several entries.
func ExpandList(name string, values []string) ([]string, error) {
	var all []string
	for _, value := range values {
		if err := Expand(name, &value); err != nil {
			return nil, err
		}
		if strings.ContainsAny(ipv6Literal.ReplaceAllString(value, ""), `[]"'`) {
			return nil, fmt.Errorf("%s: separate the entries by spaces, without brackets or quotes", name)
		}
		all = append(all, strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r <= ' ' })...)
	}
	return all, nil
}

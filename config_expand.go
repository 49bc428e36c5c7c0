package mcpoauth

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

var lonePlaceholder = regexp.MustCompile(`^\{([A-Z_][A-Z0-9_]*|\w+\.[^{}"]+)\}$`)

// expand resolves {env.*} and {file.*} in a setting.
func expand(setting string, value *string) error {
	// An unknown placeholder is an error only if it is the whole value. Within a
	// value, braces may be part of a secret or of JSON.
	resolved, err := caddy.NewReplacer().ReplaceOrErr(*value, true, lonePlaceholder.MatchString(*value))
	if err != nil {
		return fmt.Errorf("%s: %w; use {env.NAME} with the variable set, or {file.PATH} with the file readable", setting, err)
	}
	*value = strings.TrimSpace(strings.TrimPrefix(resolved, "\uFEFF"))
	return nil
}

// expandValues is expand for each value of a map.
func expandValues(setting string, values map[string]string) error {
	for name, value := range values {
		if err := expand(setting, &value); err != nil {
			return err
		}
		values[name] = value
	}
	return nil
}

var ipv6Literal = regexp.MustCompile(`\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*\]`)

// expandList is expand for a list, in which one value may hold several entries.
func expandList(setting string, values []string) ([]string, error) {
	var all []string
	for _, value := range values {
		if err := expand(setting, &value); err != nil {
			return nil, err
		}
		if strings.ContainsAny(ipv6Literal.ReplaceAllString(value, ""), `[]"'`) {
			return nil, fmt.Errorf("%s: separate the entries by spaces, without brackets or quotes", setting)
		}
		all = append(all, strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r <= ' ' })...)
	}
	return all, nil
}

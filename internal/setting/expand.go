// Package setting reads config values as people write them: with placeholders
// for the environment and for files, and with stray spaces and separators.
package setting

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2"
)

var (
	lonePlaceholder = regexp.MustCompile(`^\{([A-Z_][A-Z0-9_]*|\w+\.[^{}"]+)\}$`)
	filePlaceholder = regexp.MustCompile(`\{file\.([^{}]+)\}`)
)

// Expand resolves {env.*} and {file.*} in a setting.
func Expand(name string, value *string) error {
	if strings.TrimLeft(*value, curlyQuotes) != *value {
		return fmt.Errorf("%s has curly quotes; remove them", name)
	}
	const advice = "use {file.PATH} with the file readable, or use {env.NAME} with the variable set"
	for _, match := range filePlaceholder.FindAllStringSubmatch(*value, -1) {
		// Caddy would log the path, which may be the secret itself.
		if _, err := os.Stat(match[1]); err != nil {
			return fmt.Errorf("%s: %w: %w; %s", name, Conceal(errors.New(match[0]), *value), errors.Unwrap(err), advice)
		}
	}
	// An unknown placeholder is an error only if it is the whole value. Within a
	// value, braces may be part of a secret or of JSON.
	resolved, err := caddy.NewReplacer().ReplaceOrErr(*value, true, lonePlaceholder.MatchString(*value))
	if err != nil {
		return fmt.Errorf("%s: %w; %s", name, Conceal(err, *value), advice)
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
		// A scope may have a semicolon inside it.
		if strings.Contains(value+" ", "; ") || name != "scopes" && strings.Contains(value, ";") {
			return nil, fmt.Errorf("%s: separate the entries by spaces, without semicolons", name)
		}
		all = append(all, strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r <= ' ' || unicode.IsSpace(r) })...)
	}
	for i, entry := range all {
		if err := checkPasted(entry); err != nil {
			return nil, fmt.Errorf("%s: entry %d %w", name, i+1, err)
		}
	}
	return all, nil
}

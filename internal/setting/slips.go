package setting

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"
)

// This file finds the slips that leave a value looking right and matching nothing.

const curlyQuotes = "“”„‟‘’‚‛«»‹›＂＇"

func invisible(r rune) bool {
	return !unicode.IsSpace(r) && (!unicode.IsGraphic(r) || unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector))
}

// checkPasted finds what a word processor or a chat window adds to text.
func checkPasted(text string) error {
	for _, r := range text {
		if invisible(r) {
			return fmt.Errorf("has the invisible character %U; type it again", r)
		}
	}
	if strings.Trim(text, curlyQuotes) != text {
		return errors.New("has curly quotes; remove them")
	}
	return nil
}

// notOneActor is a pattern, a quoted name or a list. A name such as cn=alice,ou=staff or "Doe, Jane" is neither.
var notOneActor = regexp.MustCompile("\\*|^[\\['\"`]|;$|^[^=]*(;|,\\S)[^=]*$")

// ExpandActors is Expand for a list of people, whose names may hold spaces and commas.
func ExpandActors(name string, values []string) ([]string, error) {
	var actors []string
	for i, value := range values {
		value = strings.TrimSuffix(value, ",")
		if err := Expand(name, &value); err != nil {
			return nil, err
		}
		if err := checkPasted(value); err != nil {
			return nil, fmt.Errorf("%s: entry %d %w", name, i+1, err)
		}
		if notOneActor.MatchString(value) || strings.Contains(value, "\n") {
			return nil, fmt.Errorf("%s: entry %d is not one actor; write each in full, separated by spaces, without wildcards, brackets or quotes", name, i+1)
		}
		if value != "" {
			actors = append(actors, value)
		}
	}
	return actors, nil
}

// matchAllIfEmpty lists the matchers that let everyone in when they have nothing to compare.
var matchAllIfEmpty = []string{"header", "header_regexp", "vars", "vars_regexp", "query"}

// CheckMatchers looks for slips in the JSON of matcher sets. Below `not`, each would let everyone in.
func CheckMatchers(config []byte) error {
	var sets []map[string]json.RawMessage
	_ = json.Unmarshal(config, &sets) // loading the matchers reports another shape
	if len(sets) == 0 {
		return errors.New("it is empty; add a matcher, or remove it to allow everyone")
	}
	for _, set := range sets {
		if len(set) == 0 {
			return CheckMatchers(nil)
		}
		for matcher, raw := range set {
			if err := checkMatcher(matcher, raw); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkMatcher(matcher string, config []byte) error {
	if matcher == "not" {
		return CheckMatchers(config)
	}
	if !slices.Contains(matchAllIfEmpty, matcher) {
		return nil
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(config, &fields) == nil && len(fields) == 0 {
		return fmt.Errorf("%s has nothing to compare, so it would allow everyone; give it a name and a value", matcher)
	}
	for name, raw := range fields {
		if strings.HasPrefix(matcher, "header") && !httpguts.ValidHeaderFieldName(name) {
			return fmt.Errorf("%s takes a header's bare name, as in `header X-Group admins`", matcher)
		}
		var values []string
		var expression struct{ Pattern string }
		if json.Unmarshal(raw, &values) != nil && json.Unmarshal(raw, &expression) != nil {
			continue
		}
		if slices.ContainsFunc(values, func(v string) bool { return strings.TrimRight(v, ",;") != v }) {
			return fmt.Errorf("a value of %s ends in a comma or a semicolon, which would have to match too; remove it", matcher)
		}
		for _, text := range append(values, name, expression.Pattern) {
			if err := checkPasted(text); err != nil {
				return fmt.Errorf("%s %w", matcher, err)
			}
		}
	}
	return nil
}

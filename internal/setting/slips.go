package setting

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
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

// surnameFirst is one person, although it looks like a list.
var surnameFirst = regexp.MustCompile(`^\p{Lu}[\pL' -]+,\p{Lu}[\pL' .-]*$`)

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
		if notOneActor.MatchString(value) && !surnameFirst.MatchString(value) || strings.Contains(value, "\n") {
			return nil, fmt.Errorf("%s: entry %d is not one actor; write each in full, separated by spaces, without wildcards, brackets or quotes", name, i+1)
		}
		if value != "" {
			actors = append(actors, value)
		}
	}
	return actors, nil
}

var (
	// comparesList is a matcher that an unset variable may leave with nothing to compare.
	comparesList = regexp.MustCompile(`^((header|vars|path)(_regexp)?|(client|remote)_ip|query|host|method)$`)
	emptyConfig  = regexp.MustCompile(`^(null|\[\]|\{\}|\{"ranges":(null|\[\])\})$`)

	// comparesFields is a matcher that maps names to values or to a pattern.
	comparesFields = regexp.MustCompile(`^((header|vars)(_regexp)?|query)$`)

	lostItsBraces = regexp.MustCompile(`^(http|header|vars|rp)\.`)

	// listOrPattern is a value that is compared as it stands, but was not meant so.
	listOrPattern = regexp.MustCompile(`^[\w.@-]+([,|][\w.@-]+)+$|^\^|^'.*'$`)

	// fromOutside is a value that Caddy reads from the environment or a file, and takes for empty if it cannot.
	fromOutside = regexp.MustCompile(`^\{(env|file)\.[^{}]+\}$`)

	replyHeader = regexp.MustCompile(`\{http\.reverse_proxy\.header\.([\w-]+)\}`)

	// lastOfList is a header value such as `*,admins,`, whose final separator is meant.
	lastOfList = regexp.MustCompile(`^\*[,;].*[^*][,;]$`)
)

// CheckMatchers looks for slips in the compact JSON of matcher sets. Below `not`, each would let everyone in.
func CheckMatchers(config []byte) error {
	for _, m := range replyHeader.FindAllSubmatch(config, -1) {
		if name := http.CanonicalHeaderKey(string(m[1])); name != string(m[1]) {
			return fmt.Errorf("write {rp.header.%s}; Caddy finds a reply's header in no other letter case", name)
		}
	}
	return checkSets(config, false)
}

func checkSets(config []byte, negated bool) error {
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
			if err := checkMatcher(matcher, raw, negated); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkMatcher(matcher string, config []byte, negated bool) error {
	switch {
	case matcher == "not":
		return checkSets(config, !negated)
	case comparesList.MatchString(matcher) && emptyConfig.Match(config):
		return nothingToCompare(matcher)
	case matcher == "path_regexp":
		return checkField(matcher, "", config, negated)
	case !comparesFields.MatchString(matcher):
		return nil
	}
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(config, &fields)
	for name, raw := range fields {
		if err := checkField(matcher, name, raw, negated); err != nil {
			return err
		}
	}
	return nil
}

func checkField(matcher, name string, config []byte, negated bool) error {
	var values []string
	var expression struct{ Pattern string }
	if json.Unmarshal(config, &values) != nil && json.Unmarshal(config, &expression) != nil {
		return nil
	}
	endsInSeparator := func(v string) bool {
		return strings.TrimRight(v, ",;") != v && (matcher != "header" || !lastOfList.MatchString(v))
	}
	switch {
	case strings.HasPrefix(matcher, "header") && !httpguts.ValidHeaderFieldName(name):
		return fmt.Errorf("%s takes a header's bare name, as in `header X-Group admins`", matcher)
	case strings.HasPrefix(matcher, "vars") && lostItsBraces.MatchString(name):
		return fmt.Errorf("%s takes a placeholder in braces, as in `vars {http.auth.user.id} alice`", matcher)
	case strings.HasSuffix(matcher, "_regexp") && expression.Pattern == "", matcher == "vars" && len(values) == 0:
		return nothingToCompare(matcher)
	case slices.ContainsFunc(values, endsInSeparator):
		return fmt.Errorf("a value of %s ends in a comma or a semicolon, which would have to match too; remove it", matcher)
	case matcher == "vars" && negated && slices.ContainsFunc(values, notOneActor.MatchString):
		return errors.New("vars compares whole values, so below `not` a list or a wildcard keeps nobody out; separate the values by spaces, or use vars_regexp")
	case matcher == "header" && negated && slices.ContainsFunc(values, listOrPattern.MatchString),
		matcher == "vars" && negated && slices.ContainsFunc(values, func(v string) bool { return strings.HasPrefix(v, "^") }):
		return fmt.Errorf("%s takes neither a list nor a regular expression, so below `not` this keeps nobody out; use %[1]s_regexp", matcher)
	}
	for _, value := range values {
		if !fromOutside.MatchString(value) {
			continue
		}
		if err := Expand(matcher, &value); err != nil {
			return err
		}
	}
	for _, text := range append(values, name, expression.Pattern) {
		if err := checkPasted(text); err != nil {
			return fmt.Errorf("%s %w", matcher, err)
		}
	}
	return nil
}

func nothingToCompare(matcher string) error {
	return fmt.Errorf("%s has nothing to compare, so it would match every request or none; give it a value, and see that each {$VARIABLE} is set", matcher)
}

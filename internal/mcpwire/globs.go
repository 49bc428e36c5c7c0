package mcpwire

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
)

var (
	// regexpSyntax is what only a regular expression or a sentence would have.
	regexpSyntax = regexp.MustCompile(`(^|[_-])\.[*?]|^[/-]|[.:/]$`)

	// mixedAlphabets is a word in which a letter only looks Latin.
	mixedAlphabets = regexp.MustCompile(`[A-Za-z][\p{Cyrillic}\p{Greek}]|[\p{Cyrillic}\p{Greek}][A-Za-z]`)

	// turnsRule finds a word after which a list means the opposite, as in `tools allow * except delete_*`.
	turnsRule = map[string]*regexp.Regexp{
		"allow": regexp.MustCompile(`(?i) (deny|except|exclude|not|but) `),
		"deny":  regexp.MustCompile(`(?i) (allow|except|exclude|not|but) `),
	}
)

// CheckRule refuses a server's allow or deny list if it would not do what it seems to say.
func CheckRule(rule string, globs []string, server string) error {
	if err := CheckGlobs(globs); err != nil {
		return err
	}
	list, prefix := " "+strings.Join(globs, " "), "mcp__"+server+"__"
	switch {
	case turnsRule[rule].MatchString(list):
		return errors.New("it takes one rule to a line, without exceptions; write `tools allow` and `tools deny` on lines of their own. If a tool has a name such as deny or except, list it last")
	case strings.Contains(strings.ToLower(list), " "+prefix):
		return fmt.Errorf("remove %s, which a client adds to a tool's name and the server does not", prefix)
	case rule == "allow" && len(globs) > 1 && slices.Contains(globs, "*"):
		return errors.New("a lone * allows every tool, whatever stands beside it; remove it, the space before it, or the other globs")
	}
	return nil
}

// CheckGlobs refuses what was not written as a glob. It would match no tool, and
// so deny none. An error does not quote the glob, which could be a misplaced secret.
func CheckGlobs(globs []string) error {
	for i, glob := range globs {
		if err := checkGlob(glob); err != nil {
			return fmt.Errorf("entry %d %w", i+1, err)
		}
	}
	return nil
}

func checkGlob(glob string) error {
	const advice = "write globs separated by spaces, as in `delete_* drop_*`, in which * is any text and ? any one character"
	for _, r := range glob {
		inNames := unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark) && norm.NFKC.IsNormalString(string(r))
		if !inNames && !strings.ContainsRune("*?_-./:@", r) {
			return fmt.Errorf("has the character %#U; %s", r, advice)
		}
	}
	switch {
	case regexpSyntax.MatchString(glob):
		return errors.New("is a regular expression, or has stray punctuation; " + advice)
	case mixedAlphabets.MatchString(glob):
		return errors.New("mixes Latin letters with Cyrillic or Greek ones that look alike; type it again")
	}
	return nil
}

// dottedWord is the end of "admin.*", which may be a glob or a regular expression.
var dottedWord = regexp.MustCompile(`([\pL\d])\\\.\.\*`)

func compileGlobs(globs []string, denial bool) *regexp.Regexp {
	if len(globs) == 0 {
		return nil
	}
	patterns := slices.Clone(globs)
	for i, glob := range globs {
		patterns[i] = strings.NewReplacer(`\*`, ".*", `\?`, ".").Replace(regexp.QuoteMeta(strings.ToValidUTF8(glob, "?")))
	}
	pattern := strings.Join(patterns, "|")
	if denial {
		// A server may look a name up loosely, so a denial covers every letter case. And
		// whichever way delete.* was meant, it covers each name whose first word is delete.
		pattern = "(?i)" + dottedWord.ReplaceAllString(pattern, "${1}(?:(?-i:[^a-z]).*)?")
	}
	return regexp.MustCompile("^(?s:" + pattern + ")$")
}

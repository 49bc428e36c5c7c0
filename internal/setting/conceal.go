package setting

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// minSecret is the length below which text is too short to tell from an error's own words.
const minSecret = 5

var (
	word = regexp.MustCompile("[^\\s\"'`]+")
	run  = regexp.MustCompile(`[\w-]+`)

	// plainName is how options, modules and English words are written.
	plainName = regexp.MustCompile(`^([A-Z]?[a-z]{1,12}(ation)?|[a-z]{1,12}(_[a-z]{1,12}|[A-Z][a-z]{2,12}){1,4})$`)

	// place is a path or a placeholder. It says where a secret is, and is none itself.
	place = regexp.MustCompile(`^((file\.)?(\.{0,2}/[A-Z]?[a-z]+[/.][^+=]*|[a-z-]+\.[a-z]+)|file\.[a-z_.-]+(/[a-z\d_.-]+)+` +
		`|env\.([A-Z][A-Z_]*\d*|[A-Z][A-Z\d]{0,11}(_[A-Z\d]{1,12})+)|http(\.[A-Z]?[a-z_]+)+)$`)
)

// IsName reports whether text is written like the name of an option, so that an error may quote it.
func IsName(text string) bool { return plainName.MatchString(text) }

// Conceal is for errors of other modules, which quote what they do not
// understand. It takes out each word that comes from config and may be a secret.
func Conceal[Text ~string | ~[]byte](err error, config Text) error {
	if err == nil {
		return nil
	}
	source := strings.ToLower(string(config))
	mayBeSecret := func(text string) bool {
		return len(text) >= minSecret && !IsName(text) && strings.Contains(source, strings.ToLower(text))
	}
	return errors.New(word.ReplaceAllStringFunc(err.Error(), func(w string) string {
		bare := strings.Trim(w, `.,:;()[]{}\`)
		// The error may have cut the secret short, or joined it to a word of its own.
		if !place.MatchString(bare) && (mayBeSecret(bare) || slices.ContainsFunc(run.FindAllString(bare, -1), mayBeSecret)) {
			return strings.Replace(w, bare, "…", 1)
		}
		return w
	}))
}

package mcpwire

import (
	"strings"
	"testing"
)

func FuzzADenialCoversWhatItsGlobDescribes(f *testing.F) {
	for _, glob := range []string{"delete_*", "admin.*", "a.*.b?", "删除*", "^a$"} {
		f.Add(glob)
	}
	f.Fuzz(func(t *testing.T, glob string) {
		name := strings.NewReplacer("*", "any", "?", "x").Replace(glob)
		if len(glob) < 200 && CheckGlobs([]string{glob}) == nil && NewToolRules(nil, []string{glob}).Allows(name) {
			t.Errorf("%q does not deny %q", glob, name)
		}
	})
}

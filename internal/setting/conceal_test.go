package setting

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

func FuzzConcealHidesAKey(f *testing.F) {
	f.Add([]byte("some thirty-two bytes, as in a key"))
	f.Add([]byte("\xff\xfe a key that starts with a slash"))
	f.Fuzz(func(t *testing.T, secret []byte) {
		key := base64.StdEncoding.EncodeToString(append(secret, make([]byte, 32)...)[:32])
		if got := Conceal(fmt.Errorf("bad %q", key), key).Error(); strings.Contains(got, key) {
			t.Errorf("got %s", got)
		}
	})
}

func FuzzCheckMatchers(f *testing.F) {
	f.Add(`[{"not":[{"header":{"X-Group":["a"]}}],"vars_regexp":{"a":{"pattern":"b"}}}]`)
	f.Fuzz(func(t *testing.T, config string) {
		if CheckMatchers([]byte(config)) == nil && !strings.Contains(config, ":") {
			t.Errorf("%q has no matcher, and passed", config)
		}
	})
}

package oauth

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
)

func FuzzComplaintLeavesOutASecret(f *testing.F) {
	for _, errors := range []string{`{"client_name":["is bad"]}`, `[{"msg":"bad","input":{}}]`, `"bad"`, `null`} {
		f.Add(errors)
	}
	f.Fuzz(func(t *testing.T, errors string) {
		complaint(Reply{Status: http.StatusBadRequest, Body: []byte(errors)})
		body, err := json.Marshal(map[string]any{"errors": json.RawMessage(errors), "client_secret": "hush-hush"})
		if said := complaint(Reply{Status: http.StatusBadRequest, Body: body}); err == nil && strings.Contains(said, "client_secret: hush-hush") && !strings.Contains(errors, "hush") {
			t.Errorf("got %s", said)
		}
	})
}

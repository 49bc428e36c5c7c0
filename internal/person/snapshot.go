package person

import (
	"net/http"

	"github.com/go-json-experiment/json/jsontext"
)

// Snapshot is what authenticate had established when a person approved a client.
//
// Whatever the allow rule reads has an entry, even if it was absent then. That
// tells "was absent" from "was not looked at", which a rule such as "not in
// this group" must not take for the same.
type Snapshot struct {
	Header       http.Header       `json:"header,omitempty"`
	Placeholders map[string]string `json:"placeholders,omitempty"`

	// Vouched says that nothing here, nor the person's identity, rests on the
	// caller's own word. Earlier versions did not check that.
	Vouched bool `json:"vouched,omitempty"`

	Unknown jsontext.Value `json:",embed"`
}

package oauth

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// Document is a provider's JSON object, kept whole. Its getters are lenient:
// a field that is null, empty or of the wrong type is absent.
type Document map[string]json.RawMessage

// maxDepth bounds the nesting of a field. A document is stored inside a record,
// and the two together must stay within what a JSON encoder takes.
const maxDepth = 100

// UnmarshalJSON leaves out the fields that are nested too deeply. The others
// may hold a token that cannot be had again.
func (d *Document) UnmarshalJSON(text []byte) error {
	err := json.Unmarshal(text, (*map[string]json.RawMessage)(d))
	maps.DeleteFunc(*d, func(_ string, value json.RawMessage) bool { return tooDeep(value) })
	return err
}

func tooDeep(value []byte) bool {
	if value[0] != '{' && value[0] != '[' {
		return false
	}
	tokens := jsontext.NewDecoder(bytes.NewBuffer(value), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	for tokens.StackDepth() <= maxDepth {
		if _, err := tokens.ReadToken(); err != nil {
			return false
		}
	}
	return true
}

// parseDocument returns nil unless body is a JSON object.
func parseDocument(body []byte) Document {
	var d Document
	if json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &d) != nil {
		return nil
	}
	return d
}

// Text returns a string field, or a number as it was written.
func (d Document) Text(name string) string {
	var text string
	if json.Unmarshal(d[name], &text) == nil {
		return text
	}
	var number json.Number
	_ = json.Unmarshal(d[name], &number)
	return number.String()
}

// word is Text for values in which surrounding space is a slip.
func (d Document) word(name string) string { return strings.TrimSpace(d.Text(name)) }

// List returns an array of strings, or the words of a string.
func (d Document) List(name string) []string {
	var list []string
	if json.Unmarshal(d[name], &list) != nil {
		list = []string{d.Text(name)}
	}
	return strings.Fields(strings.Join(list, " "))
}

func (d Document) lists(name, value string) bool {
	return slices.ContainsFunc(d.List(name), func(v string) bool { return strings.EqualFold(v, value) })
}

func (d Document) flag(name string) bool {
	return string(d[name]) == "true" || strings.EqualFold(d.word(name), "true")
}

// number returns a field between 0 and limit, else 0.
func (d Document) number(name string, limit float64) float64 {
	if n, err := strconv.ParseFloat(d.word(name), 64); err == nil && n > 0 && n <= limit {
		return n
	}
	return 0
}

func (d Document) set(name, text string) { d[name], _ = json.Marshal(text) }

package authserver

import (
	"bytes"
	"errors"
	"io"
	"mime/multipart"
	"net/url"

	"github.com/go-json-experiment/json"
)

// ReadParams reads a request's body as a form, a JSON object or a multipart
// form. It goes by how the body begins, since clients label it in every way.
func ReadParams(body []byte) (url.Values, error) {
	switch body = trim(body); {
	case isJSON(body):
		return jsonParams(body)
	case bytes.HasPrefix(body, []byte("--")):
		return multipartParams(body)
	}
	return url.ParseQuery(string(body))
}

// trim drops a byte order mark, and the newline that ends a body from a file.
func trim(body []byte) []byte { return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF"))) }

func isJSON(body []byte) bool { return bytes.HasPrefix(body, []byte("{")) }

// jsonParams takes a list for a repeated parameter, and leaves out all that is not text.
func jsonParams(body []byte) (url.Values, error) {
	var members map[string]any
	if err := json.Unmarshal(body, &members); err != nil { // which a repeated name is
		return nil, err
	}
	params := url.Values{}
	for name, member := range members {
		list, isList := member.([]any)
		if !isList {
			list = []any{member}
		}
		for _, item := range list {
			if text, ok := item.(string); ok {
				params.Add(name, text)
			}
		}
	}
	return params, nil
}

func multipartParams(body []byte) (url.Values, error) {
	firstLine, _, _ := bytes.Cut(body, []byte("\n"))
	parts := multipart.NewReader(bytes.NewReader(body), string(bytes.TrimSpace(firstLine[len("--"):])))
	params := url.Values{}
	for {
		part, err := parts.NextPart()
		if errors.Is(err, io.EOF) {
			return params, nil
		}
		if err != nil {
			return nil, err
		}
		value, err := io.ReadAll(part)
		if err != nil {
			return nil, err
		}
		params.Add(part.FormName(), string(value))
	}
}

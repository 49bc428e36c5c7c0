package integration

import (
	"fmt"
	"html"
	"regexp"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// answers checks a page's status, and words in its text.
func answers(t testing.TB, page *testbed.Page, status int, words ...string) {
	t.Helper()
	if page.Status != status {
		t.Fatalf("want status %d, got %s", status, textOf(page))
	}
	assert.Contains(t, textOf(page), words...)
}

var markup = regexp.MustCompile(`(?s)<head>.*</head>|<[^>]*>`)

// textOf returns a page's status and what a person would read on it.
func textOf(page *testbed.Page) string {
	text := page.Body
	if strings.HasPrefix(page.Header.Get("Content-Type"), "text/html") {
		text = strings.Join(strings.Fields(html.UnescapeString(markup.ReplaceAllString(text, ""))), " ")
	}
	return fmt.Sprintf("%d %s", page.Status, text)
}

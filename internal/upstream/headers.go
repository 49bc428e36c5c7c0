package upstream

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Headers decides which of a caller's request headers reach a server. All names are in canonical form.
type Headers struct {
	Extra   []string // from pass_headers
	Private []string // that the config shows to say who is calling

	read func() (identity, all []string)
}

var (
	headerWord = regexp.MustCompile(`[A-Za-z0-9]+(-[A-Za-z0-9]+)*`)

	credentialHeader = regexp.MustCompile(`(?i)(^|-)(o?auth|authorization|authentication|bearer|cookie2?|credentials?|jwt|assertion|dpop|passw(or)?d|secret|signature)(-|$)` +
		`|(token|(api|access|auth|client|functions|mcp|private|subscription)-?key)$`)

	// hopHeader describes one connection, or is the gateway's own to set.
	hopHeader = regexp.MustCompile(`^(Connection|Content-Length|Expect|Forwarded|Host|Http2-Settings|Keep-Alive|Te|Trailer|Transfer-Encoding|Upgrade|User-Agent|Via|(Proxy|X-Forwarded)-.*)$`)
)

// ParseHeaders reads the names in pass_headers.
func ParseHeaders(names []string) (h Headers, err error) {
	for i, name := range names {
		name = http.CanonicalHeaderKey(name)
		switch {
		case name == "X-Mcp-*": // these pass anyway
			continue
		case headerWord.FindString(name) != name:
			err = errors.New("is not a header's name; write each in full, with only letters, digits and hyphens")
		case credentialHeader.MatchString(name):
			err = errors.New("is named like a credential, and OAuth is the only credential; remove it")
		case hopHeader.MatchString(name):
			err = errors.New("describes the connection, so the gateway sets or drops it; remove it")
		}
		if err != nil {
			return h, fmt.Errorf("entry %d %w", i+1, err)
		}
		h.Extra = append(h.Extra, name)
	}
	return h, nil
}

// HeadersNamedIn returns every word in the config of handlers that could be a header's
// name. That also finds what a plugin reads or sets, whatever it calls the option.
// Each entry of excused takes away one mention.
func HeadersNamedIn(config []byte, excused []string) (names []string) {
	for _, word := range headerWord.FindAllString(string(config), -1) {
		names = append(names, http.CanonicalHeaderKey(word))
	}
	for _, name := range excused {
		if i := slices.Index(names, name); i >= 0 {
			names = slices.Delete(names, i, i+1)
		}
	}
	return names
}

// Withhold keeps back the headers that say who is calling: those in private, and those that
// read returns, on which actor and tenant depend, and on which they or any allow rule do.
func (h *Headers) Withhold(private []string, read func() (identity, all []string)) error {
	h.read = read
	for _, name := range private {
		if slices.Contains(h.Extra, name) {
			return fmt.Errorf("%s is used by `actor`, `tenant`, `allow` or `authenticate`, so it never goes to a server; remove it", name)
		}
		if h.offers(name) { // the others need no look-up for each request
			h.Private = append(h.Private, name)
		}
	}
	return nil
}

// MayRestrict reports whether a header is of the kind with which callers restrict themselves.
func MayRestrict(name string) bool {
	return strings.HasPrefix(name, "X-Mcp-") && !credentialHeader.MatchString(name)
}

// Select returns those of a request's headers that pass.
func (h *Headers) Select(from http.Header) http.Header {
	passed, connection := make(http.Header, 8), from["Connection"]
	identity, read := h.read()
	for name, values := range from {
		if h.passes(name, identity, read, connection) {
			passed[name] = values
		}
	}
	return passed
}

func (h *Headers) passes(name string, identity, read, connection []string) bool {
	switch {
	case slices.Contains(identity, name):
		return false
	case ofProtocol(name): // a rule may read these, and the server still needs them
		return true
	case h.offers(name):
		return !slices.Contains(h.Private, name) && !slices.Contains(read, name) &&
			!credentialHeader.MatchString(name) && !httpguts.HeaderValuesContainsToken(connection, name)
	}
	return false
}

func (h *Headers) offers(name string) bool {
	return strings.HasPrefix(name, "Mcp-") || strings.HasPrefix(name, "X-Mcp-") || slices.Contains(h.Extra, name)
}

func ofProtocol(name string) bool {
	switch name {
	case "Accept", "Accept-Encoding", "Accept-Language", "Content-Type", "Content-Encoding", "Last-Event-Id", "Traceparent", "Tracestate",
		"Mcp-Session-Id", "Mcp-Protocol-Version", "Mcp-Method", "Mcp-Name":
		return true
	}
	return strings.HasPrefix(name, "Mcp-Param-")
}

// DropChanged takes out of passed what handlers have set or removed since Select.
// Only the headers of the protocol follow such a change.
func (h *Headers) DropChanged(passed, now http.Header) {
	for name, values := range passed {
		if !slices.Equal(values, now[name]) {
			delete(passed, name)
		}
	}
	identity, _ := h.read()
	for name, values := range now {
		if ofProtocol(name) && !slices.Contains(identity, name) {
			passed[name] = values
		}
	}
}

package oauth

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"time"
	"unicode"
)

// Error is a failure at the provider. Its text holds no secret.
type Error struct {
	Kind       Kind
	Message    string
	RetryAfter time.Duration // what the provider asked for, if anything
	Fix        Setting       // what would resolve it, if that is known

	brief           string // Message without its list of look-ups, if it has one
	noSuchHost      bool
	anotherProvider bool // the server uses one that works, and is not the configured issuer
	omitResource    bool // the same token request may work without the resource parameter
}

// Setting is a line of a server block. Value is empty where only the operator can know it.
type Setting struct{ Name, Value string }

// plainValue is text that means nothing special in a Caddyfile.
var plainValue = regexp.MustCompile(`^[\w.~:/%@+=,\[\]-]+$`)

// Pasteable returns a stranger's value if it is safe in a config, and else the fallback.
func Pasteable(value, fallback string) string {
	if plainValue.MatchString(value) {
		return value
	}
	return fallback
}

func (e *Error) fixedBy(name, value string) *Error {
	e.Fix = Setting{name, Pasteable(value, "")}
	return e
}

// listing appends the look-ups that led to the error.
func (e *Error) listing(lookUps string) *Error {
	e.brief, e.Message = e.Message, e.Message+". "+lookUps
	return e
}

// and joins a later failure to e. If either may pass, so may the whole.
func (e *Error) and(later *Error) *Error {
	if e.Message != later.Message {
		e.Message += "; and " + later.Message
	}
	if later.Kind == Outage {
		e.Kind = Outage
	}
	return e
}

// Brief is the message for a reader who has been shown the look-ups already.
func (e *Error) Brief() string { return cmp.Or(e.brief, e.Message) }

// Kind says what a failure means for stored state.
type Kind int

// The kinds of failure.
const (
	Refused    Kind = iota // trying again will not help, but nothing is known to be dead
	Outage                 // nothing was learnt; try again later
	DeadGrant              // the code or refresh token is no longer good
	DeadClient             // the provider does not accept the client
	NoLogin                // the server asks for no token and offers none
)

func (e *Error) Error() string { return e.Message }

// Is reports whether err is an Error of the kind.
func Is(err error, kind Kind) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Kind == kind
}

func refused(format string, args ...any) *Error {
	return &Error{Kind: Refused, Message: fmt.Sprintf(format, args...)}
}

func outage(format string, args ...any) *Error {
	return &Error{Kind: Outage, Message: fmt.Sprintf(format, args...)}
}

const alertCertificateRequired = 116 // RFC 8446

// NetworkCause explains a transport error. Those that net/http builds from a
// malformed reply quote it, and it may hold a token, so only known kinds pass.
func NetworkCause(err error) string {
	if e, ok := errors.AsType[net.Error](err); ok && e.Timeout() || errors.Is(err, context.DeadlineExceeded) {
		return "timed out"
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "its certificate is from an unknown authority; for a private CA, set tls_trust_pool in `transport http`"
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		if strings.HasSuffix(e.Error(), tls.AlertError(alertCertificateRequired).Error()) { // crypto/tls does not export the type of a received alert
			return "it demands a client certificate; set tls_client_auth in `transport http`"
		}
		return e.Error()
	}
	if text, _, _ := strings.Cut(err.Error(), `"`); text != "" {
		return Printable(text)
	}
	return "the reply is not HTTP"
}

// Printable turns a stranger's text into one short line.
func Printable(text string) string {
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
	if len(text) > 300 {
		text = text[:300] + "…"
	}
	return strings.ToValidUTF8(text, "")
}

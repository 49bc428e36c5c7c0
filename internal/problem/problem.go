// Package problem turns errors into what a caller is told: a status, and words
// that are safe to show.
package problem

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Problem is an error as a caller is told it.
type Problem struct {
	Status     int
	Message    string
	RetryAfter time.Duration
	Remedy     Remedy
	OneRequest bool  // the server has refused one request, which says too little of the connection to open a browser
	Audited    bool  // a refusal that the audit log records
	Cause      error // for the log only
}

// Remedy is what a person can do about a problem.
type Remedy int

// The remedies.
const (
	NoRemedy   Remedy = iota
	NewLogin          // connect the server
	WiderLogin        // connect it again, with more scope
)

func (p *Problem) Error() string { return p.Message }

// New returns a problem with the status.
func New(status int, format string, args ...any) *Problem {
	return &Problem{Status: status, Message: fmt.Sprintf(format, args...)}
}

// Forbidden is a refusal that is audited.
func Forbidden(format string, args ...any) *Problem {
	p := New(http.StatusForbidden, format, args...)
	p.Audited = true
	return p
}

// NeedsLogin is a problem that connecting would solve.
func NeedsLogin(format string, args ...any) *Problem {
	p := New(http.StatusForbidden, format, args...)
	p.Remedy = NewLogin
	return p
}

// LoginFailed refuses a provider's callback. The person can start over.
func LoginFailed(format string, args ...any) *Problem {
	p := NeedsLogin(format, args...)
	p.Status, p.Audited = http.StatusBadRequest, true
	return p
}

// Unavailable is a problem that should pass by itself.
func Unavailable(retryAfter time.Duration, format string, args ...any) *Problem {
	p := New(http.StatusServiceUnavailable, format, args...)
	p.RetryAfter = retryAfter
	return p
}

// CheckMethod refuses a request whose method is none of the given ones.
func CheckMethod(w http.ResponseWriter, r *http.Request, methods ...string) error {
	if slices.Contains(methods, r.Method) {
		return nil
	}
	w.Header().Set("Allow", strings.Join(methods, ", "))
	return New(http.StatusMethodNotAllowed, "This URL takes only %s.", strings.Join(methods, ", "))
}

// SetRetryAfter adds that header to a 503, in whole seconds, rounded up.
func (p *Problem) SetRetryAfter(w http.ResponseWriter) {
	if p.Status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", strconv.Itoa(int(max(p.RetryAfter+time.Second-1, time.Second)/time.Second)))
	}
}

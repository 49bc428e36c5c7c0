// Package authserver holds the rules of the gateway's own authorization
// server: who a client is, where its codes may go, and how its tokens rotate.
// Storage and HTTP routing are the caller's.
package authserver

import (
	"fmt"
	"net/http"
)

// The error codes on which clients act.
const (
	InvalidRequest = "invalid_request"
	InvalidClient  = "invalid_client" // makes clients register again
	InvalidGrant   = "invalid_grant"  // makes clients authorize again
	InvalidTarget  = "invalid_target"
	Unavailable    = "temporarily_unavailable"
)

// Error is an OAuth error reply.
type Error struct {
	Code        string `json:"error"`
	Description string `json:"error_description"`
}

// Errorf returns an Error with the code.
func Errorf(code, format string, args ...any) *Error {
	return &Error{code, fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Description }

// Status is the HTTP status that goes with the code.
func (e *Error) Status() int {
	switch e.Code {
	case InvalidClient:
		return http.StatusUnauthorized
	case Unavailable:
		return http.StatusServiceUnavailable
	}
	return http.StatusBadRequest
}

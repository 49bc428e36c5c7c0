package oauth

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// ReservedParams are the authorization parameters that only the gateway sets.
// It leaves response_mode at its default, since the callback reads only its query.
var ReservedParams = []string{"response_type", "response_mode", "client_id", "redirect_uri", "state", "code_challenge", "code_challenge_method"}

// reservedTokenParams are the same for token requests.
var reservedTokenParams = []string{
	"grant_type", "code", "code_verifier", "redirect_uri", "refresh_token", "client_id", "client_secret", "client_assertion", "client_assertion_type",
}

var paramName = regexp.MustCompile(`^\w([\w.:/\[\]-]*[\w\]])?$`)

// CheckAuthorizeParams refuses the further parameters that an authorization request cannot carry.
func CheckAuthorizeParams(params map[string]string) error {
	return checkParams(params, append([]string{"client_secret", "code_verifier"}, ReservedParams...)) // the browser sees them
}

// CheckTokenParams does so for token requests.
func CheckTokenParams(params map[string]string) error {
	return checkParams(params, reservedTokenParams)
}

func checkParams(params map[string]string, reserved []string) error {
	for name := range params {
		switch name = strings.ToLower(name); {
		case !paramName.MatchString(name):
			return errors.New("takes a parameter's bare name and then its value, as in `audience https://api.example.com`")
		case name == "scope" || name == "resource":
			return fmt.Errorf("cannot set %s; use the `scopes` or `resource` setting", name)
		case slices.Contains(reserved, name):
			return fmt.Errorf("cannot set %s; the gateway does", name)
		}
	}
	return nil
}

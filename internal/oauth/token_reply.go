package oauth

import (
	"cmp"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The spellings of error codes, by what they mean for stored state.
var (
	deadGrant   = regexp.MustCompile(`^(invalid_grant|(bad|invalid|expired|revoked)_(refresh_)?token|(refresh_)?token_(expired|revoked|invalid|reused|not_found|already_used))$`)
	deadClients = []string{"invalid_client", "invalid_client_id", "bad_client_secret", "incorrect_client_credentials"}
	outages     = []string{"server_error", "temporarily_unavailable", "slow_down", "internal_error", "service_unavailable", "ratelimited"}

	plainCode = regexp.MustCompile(`^[a-z][a-z_]{0,47}$`)
	entraCode = regexp.MustCompile(`AADSTS\d{4,8}\b`)
)

// readToken takes a token endpoint's reply to form as JSON or as a form. An
// error repeats only its code, since the rest may echo a secret.
func readToken(reply Reply, where string, form url.Values) (Document, error) {
	doc := parseDocument(reply.Body)
	if values, _ := url.ParseQuery(strings.TrimSpace(string(reply.Body))); doc == nil && (values.Has("access_token") || values.Has("error")) {
		doc = Document{}
		for name := range values {
			doc.set(name, values.Get(name))
		}
	}
	code := strings.ToLower(cmp.Or(doc.word("error"), parseDocument(doc["error"]).word("code")))
	if text := strings.TrimSpace(string(reply.Body)); doc == nil && !reply.OK() && strings.Contains(text, "_") && plainCode.MatchString(text) {
		code = text // the bare code, as plain text
	}
	if code == "0" { // some providers' way to say that all is well
		code = ""
	}
	if token := doc.word("access_token"); reply.OK() && code == "" && token != "" {
		if kind := strings.ToLower(doc.word("token_type")); kind == "dpop" || kind == "mac" || kind == "pop" {
			return nil, refused("%s issues tokens of type %s, which need proof of possession; only bearer tokens work", where, doc.word("token_type"))
		}
		if !httpguts.ValidHeaderFieldValue(token) {
			return nil, refused("%s issued an access token that cannot be sent in a header", where)
		}
		return doc, nil
	}

	e := outage("%s answers with %s", where, reply.Describe())
	if plainCode.MatchString(code) && !echoes(code, form) {
		e.Message += " and the error " + code
	} else if reply.OK() {
		e.Message += " but no access token"
	}
	detail := entraCode.FindString(doc.Text("error_description"))
	if detail != "" {
		e.Message += " (" + detail + ")"
	}
	if form.Has("resource") {
		hint := ResourceHint(code + doc.Text("error_description"))
		e.Message += hint
		e.omitResource = hint != "" || reply.Status == http.StatusBadRequest
	}
	switch {
	case reply.unavailable() || slices.Contains(outages, code):
		e.RetryAfter = reply.retryAfter()
	case deadGrant.MatchString(code):
		e.Kind = DeadGrant
	case slices.Contains(deadClients, code):
		e.Kind = DeadClient
	case code != "" && reply.Status/100 != 3,
		doc != nil && slices.Contains([]int{http.StatusBadRequest, http.StatusUnauthorized, http.StatusUnprocessableEntity}, reply.Status):
		e.Kind = Refused
	}
	return nil, e
}

// publicParams are the parameters of a token request that hold no secret. Any other may, as those of token_params do.
var publicParams = []string{"grant_type", "scope", "resource", "client_id", "redirect_uri"}

// echoes reports whether an error code repeats a secret of the request.
func echoes(code string, form url.Values) bool {
	for name := range form {
		secret := strings.ToLower(form.Get(name))
		if !slices.Contains(publicParams, name) && (secret == code || len(secret) >= 8 && strings.Contains(code, secret)) {
			return true
		}
	}
	return false
}

var blamesResource = regexp.MustCompile(`(?i)invalid_target|\bresource\b|AADSTS901002\b|AADSTS9010010\b`)

// ResourceHint names the way out, if a provider's error blames the resource parameter.
func ResourceHint(providerText string) string {
	if blamesResource.MatchString(providerText) {
		return "; if the provider does not take the resource parameter, set `resource off`"
	}
	return ""
}

package oauth

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/oauthex"
)

// This file reads a refused registration: what the provider said, what to change, and what to tell the operator.

var (
	// reasonField holds prose. Any other member is a field's name, with what is wrong with it.
	reasonField = regexp.MustCompile(`(?i)^(errors?|error_?(description|message|summary|causes)|messages?|msg|details?|description|reason|title)$`)

	// otherField explains nothing, repeats the request or may hold a secret.
	otherField = regexp.MustCompile(`(?i)^(input|request|received|payload|ctx|type|url|instance|status|success|ok)$|secret|(token|assertion|timestamp|link|error_uri|(trace|request|correlation|error)_?id)$`)
)

// complaint is what a refusal says, in OAuth's fields, a web framework's or plain text.
func complaint(reply Reply) string {
	text := strings.TrimSpace(strings.TrimPrefix(string(reply.Body), "\uFEFF"))
	var tree any
	switch {
	case json.Unmarshal([]byte(text), &tree) == nil:
		if fields, ok := tree.(map[string]any); ok && reply.OK() { // the rest may be a client
			maps.DeleteFunc(fields, func(name string, _ any) bool { return !reasonField.MatchString(name) })
		}
		return strings.Join(appendWords(nil, tree), " ")
	case reply.OK(), reply.is("text/html"), strings.IndexAny(text, "<{[") == 0:
		return ""
	}
	return cmp.Or(text, reply.Header.Get("WWW-Authenticate"))
}

// appendWords adds the strings in a JSON value, with the prose first.
func appendWords(words []string, value any) []string {
	switch value := value.(type) {
	case string:
		if value != "" {
			words = append(words, value)
		}
	case []any:
		for _, item := range value {
			words = appendWords(words, item)
		}
	case map[string]any:
		names := slices.Sorted(maps.Keys(value))
		for _, name := range names {
			if reasonField.MatchString(name) {
				words = appendWords(words, value[name])
			}
		}
		for _, name := range names {
			if reasonField.MatchString(name) || otherField.MatchString(name) {
				continue
			}
			if labelled := appendWords(append(words, name+":"), value[name]); len(labelled) > len(words)+1 {
				words = labelled
			}
		}
	}
	return words
}

// registration is what the gateway asks a provider for.
type registration = oauthex.ClientRegistrationMetadata

// concession changes a field of a registration that the provider has objected to.
type concession struct {
	objection *regexp.Regexp
	change    func(*registration)
}

func concede(objection string, change func(*registration)) concession {
	return concession{regexp.MustCompile("(?i)" + objection), change}
}

// concessions are tried in order, each at most once. Those that cost nothing come first.
var concessions = []concession{
	concede(`client.?name|\bname\b`, plainName),
	concede(`application.?type`, func(r *registration) { r.ApplicationType = "" }),
	concede(`response.?type`, func(r *registration) { r.ResponseTypes = nil }),
	concede(`auth(entication)?.?method|public client`, nextAuthMethod),
	concede(`auth(entication)?.?method`, nextAuthMethod),
	concede(`client.?uri`, func(r *registration) { r.ClientURI = Origin(r.RedirectURIs[0]) }),
	concede(`software.?(id|version)`, func(r *registration) { r.SoftwareID, r.SoftwareVersion = "mcp-oauth", "1" }),
	concede(`scope`, func(r *registration) { r.Scope = "" }), // it settles scopes at the login
	concede(`grant.?type|refresh.?token`, func(r *registration) { // some refuse refresh_token, and some insist on it
		r.GrantTypes = grantTypes(len(r.GrantTypes) == 1)
	}),
	concede(`invalid_client_metadata`, func(r *registration) { plainName(r); r.ApplicationType = "" }), // it may not say which
}

// plainName suits a provider that wants a name short, in one word or unique.
func plainName(r *registration) { r.ClientName = "MCPGateway" + rand.Text()[:5] }

func nextAuthMethod(r *registration) {
	r.TokenEndpointAuthMethod = map[string]string{AuthNone: AuthPost, AuthPost: AuthBasic, AuthBasic: AuthNone}[r.TokenEndpointAuthMethod]
}

// objectedTo returns the index of the first concession that answers a refusal, or -1.
func objectedTo(left []concession, reply Reply) int {
	if reply.Status != http.StatusBadRequest && reply.Status != http.StatusUnprocessableEntity && reply.Status != http.StatusConflict {
		return -1
	}
	said := complaint(reply)
	return slices.IndexFunc(left, func(c concession) bool { return c.objection.MatchString(said) })
}

var (
	blamesCallback = regexp.MustCompile(`(?i)redirect|callback`)
	blamesMetadata = regexp.MustCompile(`(?i)invalid_client_metadata|contacts|(logo|tos|policy)_uri|software_statement`)
)

func registrationError(p Provider, callback string, reply Reply) error {
	what, said := Redact(p.Metadata.word("registration_endpoint"))+" answers with "+reply.Describe(), complaint(reply)
	if said != "" {
		what += " (" + Printable(said) + ")"
	} else if reply.OK() {
		what += " but no client_id"
	}
	var e *Error
	switch {
	case reply.unavailable():
		e = outage("registration failed: %s", what)
		e.RetryAfter = reply.retryAfter()
		return e
	case p.Guessed():
		e = p.Unconfirmed()
		e.Message += ". The default " + what
		return e
	case blamesCallback.MatchString(said):
		e = refused("the provider does not accept the gateway's callback URL: %s. Have it approve a client with exactly the callback URL %s, then %s", what, callback, setClient(p))
	case objectedTo(concessions, reply) >= 0, blamesMetadata.MatchString(said), reply.Status == http.StatusUnprocessableEntity:
		e = refused("the provider does not accept the gateway's description of itself: %s. Create a client there, then %s", what, setClient(p))
	default:
		e = NeedsClient(p, callback, "the provider refused to register the gateway: "+what)
	}
	if p.ReadsClientMetadata() {
		e.Message += ", or try `client_metadata`"
	}
	return e.fixedBy("client_id", "")
}

// NeedsClient tells an operator how to do without dynamic registration.
func NeedsClient(p Provider, callback, because string) *Error {
	return refused("%s. To do without registration, create a client there with exactly the callback URL %s, then %s", because, callback, setClient(p)).fixedBy("client_id", "")
}

func setClient(p Provider) string {
	return "set `client_id`, `client_secret` and `issuer " + Redact(p.Issuer) + "`"
}

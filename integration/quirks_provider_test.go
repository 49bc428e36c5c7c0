package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func (b *quirkBed) setEndpoints() {
	b.set("authorization_endpoint " + b.p.URL + testbed.AuthorizePath)
	b.set("token_endpoint " + b.p.URL + testbed.TokenPath)
	b.set("revocation_endpoint " + b.p.URL + testbed.RevokePath)
}

func (b *quirkBed) revokes() {
	b.t.Helper()
	page := assert.Must(b.person.Do(http.MethodPost, "/oauth/mcp/disconnect/"+b.name, ""))
	assert.Equal(b.t, "revocation", page.Header.Get("Mcp-Oauth-Revocation"), "revoked")
}

func TestQuirksOfAnUnusableProvider(t *testing.T) {
	hangUp := func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }
	lists := func(b *quirkBed, issuers ...string) { b.resourceSays("authorization_servers", issuers) }
	var quirks []quirk
	for name, failure := range map[string]testbed.Interceptor{
		"404": notThere, "HTML": testbed.Respond(200, "<html>", "Content-Type", "text/html"), "500": testbed.Respond(500, ""),
		"redirect": testbed.Respond(302, "", "Location", "/login"), "hang-up": hangUp, "too large": testbed.Respond(200, strings.Repeat(" ", 1<<20+1)),
		"wrong issuer": respondJSON(map[string]string{"issuer": "https://other.invalid", "token_endpoint": "https://other.invalid/token"}),
	} {
		listsBroken := func(b *quirkBed) {
			broken := b.newProvider(testbed.ProviderOptions{})
			broken.Intercept("/*", failure)
			lists(b, broken.URL+"/oauth")
		}
		quirks = append(quirks,
			quirk{name + "/advice", listsBroken, func(b *quirkBed) { assert.Contains(b.t, b.login().Body, "`issuer") }},
			quirk{name + "/issuer", func(b *quirkBed) { listsBroken(b); b.set("issuer " + b.p.Issuer) }, (*quirkBed).worksAndRefreshes},
			quirk{name + "/endpoints", func(b *quirkBed) {
				b.p.Intercept("/.well-known/*", failure)
				b.preregister("endpoint-secret", "")
				b.setEndpoints()
			}, func(b *quirkBed) { b.works(); b.refreshes() }})
	}
	another := func(b *quirkBed) { lists(b, b.u.URL+"/oauth", b.newProvider(testbed.ProviderOptions{}).Issuer) }
	noMetadata := func(b *quirkBed) { b.p.Intercept("/.well-known/*", notThere) }
	runQuirks(t, append(quirks,
		quirk{"listed/no URL", func(b *quirkBed) { lists(b, "oauth"); b.set("issuer " + b.p.Issuer) }, nil},
		quirk{"listed/a private address", func(b *quirkBed) {
			private, _ := privateHost(b.t, http.NotFoundHandler())
			lists(b, private)
			b.set("issuer " + b.p.Issuer)
		}, nil},
		quirk{"listed/relative endpoints", func(b *quirkBed) {
			lists(b, b.u.URL+"/oauth")
			b.u.Intercept(testbed.MetadataPath+"/oauth", respondJSON(map[string]string{"issuer": b.u.URL + "/oauth", "token_endpoint": "/token"}))
			b.set("issuer " + b.p.Issuer)
		}, nil},
		quirk{"endpoints/revocation after an outage", func(b *quirkBed) {
			b.p.Intercept("/.well-known/*", testbed.Respond(503, "").Times(1))
			b.preregister("passing-secret", "")
			b.set("authorization_endpoint " + b.p.URL + testbed.AuthorizePath + "\ntoken_endpoint " + b.p.URL + testbed.TokenPath)
		}, func(b *quirkBed) { b.works(); b.refreshes(); b.revokes() }},
		quirk{"endpoints/an outage without a client", func(b *quirkBed) {
			b.p.Intercept("/.well-known/*", testbed.Respond(503, "").Times(1))
			b.set("issuer " + b.p.Issuer)
			b.setEndpoints()
		}, func(b *quirkBed) { answers(b.t, b.login(), http.StatusServiceUnavailable, "status 503"); b.works() }},
		quirk{"token_params/an echo", func(b *quirkBed) {
			b.set("token_params api_key abcdef_hush")
			b.p.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"bad_abcdef_hush"}`))
		}, func(b *quirkBed) {
			page := b.login()
			answers(b.t, page, http.StatusBadRequest, "status 400")
			assert.Lacks(b.t, page.Body, "hush")
		}},
		quirk{"listed/an outage stays one", func(b *quirkBed) {
			b.p.Intercept("/.well-known/*", testbed.Respond(500, ""))
			b.set("issuer " + b.u.URL + "/name")
		}, func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusServiceUnavailable, "status 500", "`token_endpoint`")
		}},
		quirk{"another provider/issuer", func(b *quirkBed) { another(b); b.set("issuer " + b.p.Issuer) }, func(b *quirkBed) { b.refuses("but `issuer` is") }},
		quirk{"another provider/endpoints", func(b *quirkBed) { another(b); b.preregister("other-secret", ""); b.setEndpoints() }, func(b *quirkBed) {
			b.refuses("but `issuer` is")
			b.sent("/*", 0)
		}},
		quirk{"endpoints/advice", func(b *quirkBed) { noMetadata(b); b.preregister("advice-secret", "") }, func(b *quirkBed) {
			b.refuses("`token_endpoint`", "`authorization_endpoint`")
		}},
		quirk{"endpoints/no client", func(b *quirkBed) { noMetadata(b); b.set("issuer " + b.p.Issuer); b.setEndpoints() }, func(b *quirkBed) { b.refuses("`client_id`") }},
		quirk{"endpoints/a document", func(b *quirkBed) { noMetadata(b); b.set("client_metadata\nissuer " + b.p.Issuer); b.setEndpoints() }, nil},
		quirk{"endpoints/resource metadata fails too", func(b *quirkBed) {
			noMetadata(b)
			b.u.Intercept("/.well-known/*", testbed.Respond(500, ""))
			b.preregister("bare-secret", "")
			b.setEndpoints()
		}, func(b *quirkBed) { b.works(); b.revokes() }},
		quirk{"endpoints/a machine", func(b *quirkBed) {
			noMetadata(b)
			b.preregister("machine-secret", "")
			b.set("grant client_credentials\ntoken_endpoint " + b.p.URL + testbed.TokenPath)
		}, func(b *quirkBed) { assert.Equal(b.t, "caller", b.whoami(), "static") }},
		quirk{"endpoints/correct the metadata", func(b *quirkBed) {
			b.providerSays("token_endpoint", "http://backend.invalid/token")
			b.set("issuer " + b.p.Issuer + "\ntoken_endpoint " + b.p.URL + testbed.TokenPath)
		}, (*quirkBed).worksAndRefreshes},
		quirk{"endpoints/a stranger cannot add one", func(b *quirkBed) {
			stranger := b.newProvider(testbed.ProviderOptions{})
			stranger.Intercept(testbed.MetadataPath, withFields("issuer", b.p.Issuer))
			lists(b, stranger.Issuer)
			noMetadata(b)
			b.preregister("kept-secret", "")
			b.set("authorization_endpoint " + b.p.URL + testbed.AuthorizePath + "\ntoken_endpoint " + b.p.URL + testbed.TokenPath)
		}, func(b *quirkBed) {
			b.works()
			page := assert.Must(b.person.Do(http.MethodPost, "/oauth/mcp/disconnect/"+b.name, ""))
			assert.Equal(b.t, "revocation", page.Header.Get("Mcp-Oauth-Revocation"), "not_offered")
		}},
	))
}

func TestSettingsThatComeAfterALogin(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.Intercept(testbed.MetadataPath, withFields("revocation_endpoint", nil))
	w.provider.Intercept("/mistyped", testbed.Respond(400, `{"error":"invalid_grant"}`))
	w.start(w.settings("", ""))
	alice := w.connected("alice")

	w.reload(w.settings("", "issuer $ISSUER\ntoken_endpoint $ISSUER/mistyped\nrevocation_endpoint $ISSUER"+testbed.RevokePath))
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "after a refresh where the token came from", whoami(alice, "demo"), "alice")
	page := assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", ""))
	assert.Equal(t, "revocation", page.Header.Get("Mcp-Oauth-Revocation"), "revoked")

	w.reload(w.settings("", "token_auth_method client_secret_basic"))
	w.connected("bob")
	w.connected("carol")
	requests := w.provider.Requests(testbed.TokenPath)
	assert.Contains(t, requests[len(requests)-1].Header.Get("Authorization"), "Basic ")
	assert.Equal(t, "registrations", w.provider.Counts().Registrations, 2)
}

// validates has the provider answer with refusal while a field of the registration, as fmt prints it, does not match.
func validates(field, pattern string, status int, refusal string) func(*quirkBed) {
	return func(b *quirkBed) {
		b.p.Intercept(testbed.RegisterPath, testbed.Respond(status, refusal).When(func(r *http.Request) bool {
			var fields map[string]any
			return json.Unmarshal(testbed.Body(r), &fields) != nil || !regexp.MustCompile("^("+pattern+")$").MatchString(fmt.Sprint(fields[field]))
		}))
	}
}

func TestQuirksOfRegistrationFields(t *testing.T) {
	const plainName = "[A-Za-z0-9 -]+"
	shows := func(name string, status int, refusal, reason string) quirk {
		return quirk{"reason/" + name, validates("client_name", "never", status, refusal), func(b *quirkBed) {
			b.refuses(reason, "`client_id`")
			assert.Lacks(b.t, b.login().Body, "callback URL", "hush")
		}}
	}
	runQuirks(t, []quirk{
		{"name/characters", validates("client_name", plainName, 400, "no"), func(b *quirkBed) { b.works(); b.sent(testbed.RegisterPath, 1) }},
		{"name/length", validates("client_name", `\w{1,16}`, 422, `{"errors":{"client_name":["is too long"]}}`), nil},
		{"name/unnamed", validates("client_name", `\w+`, 400, `{"error":"invalid_client_metadata"}`), nil},
		{"name/described vaguely", validates("client_name", `\w+`, 400, `{"error":"invalid_client_metadata","error_description":"A field is invalid."}`), nil},
		{"name/in the document", nil, func(b *quirkBed) {
			var doc map[string]any
			assert.NoError(b.t, assert.Must(b.person.Get("/oauth/mcp/client/"+b.name+".json")).JSON(&doc))
			assert.Equal(b.t, "name", doc["client_name"], "MCP gateway at 127-0-0-1")
		}},
		{"application_type", validates("application_type", "<nil>", 400, `Unrecognized field "application_type"`), nil},
		{"response_types", validates("response_types", "<nil>", 400, `{"message":["property response_types should not exist"]}`), nil},
		{"grant_types/no refresh", validates("grant_types", `\[authorization_code\]`, 400, `{"error_description":"unsupported grant type"}`), nil},
		{"grant_types/refresh required", func(b *quirkBed) {
			b.providerSays("grant_types_supported", []string{"authorization_code"})
			validates("grant_types", ".*refresh_token.*", 400, `{"error_description":"grant_types must have both"}`)(b)
		}, nil},
		{"auth method", validates("token_endpoint_auth_method", "client_secret_basic", 400, `{"token_endpoint_auth_method":["not a valid choice"]}`), (*quirkBed).worksAndRefreshes},
		{"client_uri", validates("client_uri", "http.*", 422, `{"detail":[{"loc":["body","client_uri"],"msg":"Field required"}]}`), nil},
		{"scope under errors", validates("scope", "<nil>", 422, `{"errors":[{"field":"scope","message":"unknown"}]}`), nil},
		shows("by field", 400, `{"error":"invalid_client_metadata","errors":{"client_name":["is reserved"]}}`, "client_name: is reserved"),
		shows("list", 400, `{"errors":["client_name is reserved"],"client_secret":"hush"}`, "client_name is reserved"),
		shows("nested", 400, `{"error":{"code":"invalid_client_metadata","message":"is reserved"}}`, "is reserved"),
		shows("with the input", 422, `{"detail":[{"msg":"is reserved","input":{"redirect_uris":["x"]}}]}`, "is reserved"),
		shows("causes", 400, `{"errorSummary":"Failed","errorCauses":[{"errorSummary":"name: is reserved"}]}`, "is reserved"),
		shows("array", 400, `[{"path":"client_name","message":"is reserved"}]`, "is reserved"),
		shows("text", 400, "client_name is reserved", "client_name is reserved"),
		{"reason/the callback", validates("redirect_uris", "never", 400, `{"errors":{"redirect_uris":["is not on the list"]}}`), func(b *quirkBed) {
			b.refuses("does not accept the gateway", "callback URL "+b.callback(), "is not on the list")
			b.sent(testbed.RegisterPath, 1)
		}},
	})
}

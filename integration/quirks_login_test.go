package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const authMethodsField = "token_endpoint_auth_methods_supported"

// registersAs makes the provider register clients for this method, whatever they ask.
func (b *quirkBed) registersAs(method string) {
	b.p.Intercept(testbed.RegisterPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.Body = io.NopCloser(bytes.NewReader(bytes.Replace(testbed.Body(r), []byte(`"none"`), []byte(`"`+method+`"`), 1)))
		next.ServeHTTP(w, r)
	})
}

func unaskedSecret(demands string, reports any) func(*quirkBed) {
	return func(b *quirkBed) {
		b.registersAs(demands)
		b.p.Intercept(testbed.RegisterPath, withFields("token_endpoint_auth_method", reports))
	}
}

func registrationRefused(name string, status int, body string, words ...string) quirk {
	return quirk{name, func(b *quirkBed) { b.p.Intercept(testbed.RegisterPath, testbed.Respond(status, body)) }, func(b *quirkBed) {
		for range 3 {
			b.refuses(append(words, fmt.Sprint("status ", status), "exactly the callback URL "+b.callback(), "`client_id`", "`client_secret`")...)
		}
		b.sent(testbed.RegisterPath, 1)
	}}
}

func (b *quirkBed) registrations(want int) {
	b.t.Helper()
	assert.Equal(b.t, "registrations", b.p.Counts().Registrations, want)
}

func TestQuirksOfRegistration(t *testing.T) {
	null := json.RawMessage("null")
	replies := func(pairs ...any) func(*quirkBed) {
		return func(b *quirkBed) { b.p.Intercept(testbed.RegisterPath, withFields(pairs...)) }
	}
	runQuirks(t, []quirk{
		{"dcr-loose-reply/a empty", replies("client_uri", "", "logo_uri", "", "tos_uri", "", "contacts", null), nil},
		{"dcr-loose-reply/b null", replies("grant_types", null, "response_types", null, "token_endpoint_auth_method", "",
			"registration_client_uri", "/register/1", "client_secret", null, "client_id_issued_at", "today"), nil},
		{"dcr-loose-reply/c 200", func(b *quirkBed) {
			b.p.Intercept(testbed.RegisterPath, testbed.EditReply(func(reply *httptest.ResponseRecorder) { reply.Code = 200 }))
		}, nil},
		{"dcr-unasked-secret/a no method", unaskedSecret("client_secret_post", nil), (*quirkBed).worksAndRefreshes},
		{"dcr-unasked-secret/b none", unaskedSecret("client_secret_post", "none"), (*quirkBed).worksAndRefreshes},
		{"dcr-unasked-secret/Basic returned", unaskedSecret("client_secret_basic", "client_secret_basic"), (*quirkBed).worksAndRefreshes},
		{"dcr-unasked-secret/only Basic listed", func(b *quirkBed) {
			unaskedSecret("client_secret_basic", nil)(b)
			b.providerSays(authMethodsField, []string{"none", "client_secret_basic"})
		}, nil},
		{"dcr-unasked-secret/override", func(b *quirkBed) {
			unaskedSecret("client_secret_basic", "none")(b)
			b.set("token_auth_method client_secret_basic")
		}, nil},
		{"dcr-closed/a not offered", func(b *quirkBed) {
			b.providerSays("registration_endpoint", nil, "client_id_metadata_document_supported", nil)
		}, func(b *quirkBed) {
			b.refuses("no dynamic registration", b.callback(), "`client_id`", "`client_secret`")
			b.sent(testbed.RegisterPath, 0)
		}},
		registrationRefused("dcr-closed/b initial token", 401, `{"error":"invalid_token","error_description":"Token required"}`, "Token required"),
		registrationRefused("dcr-closed/c client name", 403, "Forbidden"),
		registrationRefused("dcr-closed/d approval", 400, `{"error":"invalid_request","error_description":"Apply first"}`, "invalid_request Apply first"),
		registrationRefused("dcr-closed/no client ID", 201, `{"client_id":""}`, "no client_id"),
		registrationRefused("hosted-redirect-refused/a", 400, `{"error":"invalid_redirect_uri"}`, "invalid_redirect_uri"),
		registrationRefused("hosted-redirect-refused/b", 400, `{"error":"invalid_request","message":"host is not allowed"}`, "host is not allowed"),
		{"hosted-redirect-refused/c no callback", func(b *quirkBed) {
			b.p.Intercept(testbed.AuthorizePath, testbed.Respond(400, "Invalid redirect URI").Times(1))
		}, func(b *quirkBed) {
			answers(b.t, b.login(), 400, "Invalid redirect URI")
			b.edit(func(ses *session.Session) { ses.Pending.Expires = time.Now() })
			assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Disconnected)
			b.works()
			b.logged("never came back", b.callback())
		}},
		{"dcr-forgotten/a expired", func(b *quirkBed) {
			b.registersAs("client_secret_post")
			b.p.Intercept(testbed.RegisterPath, withFields("client_secret_expires_at", 0))
		}, func(b *quirkBed) {
			b.works()
			connect(b.t, b.g.person("bob"), b.name)
			b.registrations(1)
			edit(b.g.recordAt(session.RegistrationID(b.p.Issuer, b.callback())), session.RegistrationPart, func(r *session.Registration) {
				r.Client.Registration["client_secret_expires_at"] = json.RawMessage("1")
			})
			connect(b.t, b.g.person("carol"), b.name)
			b.registrations(2)
			b.refreshes() // with the client that the grant was given to
		}},
		{"dcr-forgotten/b dropped", nil, func(b *quirkBed) {
			b.works()
			b.p.ForgetClients()
			b.p.ExpireAccessTokens()
			assert.Contains(b.t, b.whoami(), "invalid_client", b.link())
			b.works()
			b.registrations(2)
		}},
		{"dcr-forgotten/b dropped before the exchange", nil, func(b *quirkBed) {
			callback := assert.Must(b.person.UntilCallback(b.link()))
			b.p.ForgetClients()
			answers(b.t, assert.Must(b.person.Get(callback)), 400, "invalid_client")
			b.works()
			b.registrations(2)
		}},
		{"dcr-forgotten/c only the browser is told", nil, func(b *quirkBed) {
			connect(b.t, b.g.person("bob"), b.name)
			b.p.ForgetClients()
			answers(b.t, b.login(), 400, "unknown client")
			answers(b.t, b.startOver(), 200, "connected")
			for range 5 {
				assert.Must(b.person.Do(http.MethodPost, b.link(), ""))
			}
			b.registrations(2)
			_, _, err := b.g.run("mcp-oauth", "reset-client", "--server", b.name)
			assert.NoError(b.t, err)
			answers(b.t, b.startOver(), 200, "connected")
			b.registrations(3)
		}},
		{"dcr-scope-ceiling/step-up", func(b *quirkBed) { b.providerSays("scopes_supported", []string{"offline_access"}) }, func(b *quirkBed) {
			bob := b.g.person("bob")
			connect(b.t, bob, b.name)
			b.works()
			assert.Contains(b.t, string(b.p.Requests(testbed.RegisterPath)[0].Body), `"scope":"read offline_access"`)
			assert.Equal(b.t, "link", b.call("write").ConnectURL(), b.link())
			b.works()
			assert.Equal(b.t, "result", b.call("write").Text(), "written")
			b.registrations(2)
			b.refreshes()
			assert.Equal(b.t, "the old client's grant", whoami(bob, b.name), "bob")
		}},
		{"dcr-scope-ceiling/no scope at registration", func(b *quirkBed) {
			b.p.Intercept(testbed.RegisterPath, testbed.Respond(400, `{"error":"invalid_client_metadata","error_description":"unknown scope"}`).
				When(func(r *http.Request) bool { return bytes.Contains(testbed.Body(r), []byte(`"scope"`)) }))
		}, func(b *quirkBed) { b.works(); b.works(); b.sent(testbed.RegisterPath, 2) }},
		{"cimd-not-fetchable/a registration comes first", nil, func(b *quirkBed) { b.works(); b.registrations(1) }},
		{"cimd-not-fetchable/b, c small and JSON", func(b *quirkBed) { b.providerSays("registration_endpoint", nil) }, func(b *quirkBed) {
			b.worksAndRefreshes()
			doc := assert.Must(testbed.NewBrowser("", "").Do(http.MethodGet, b.lastForm(testbed.AuthorizePath).Get("client_id"), ""))
			answers(b.t, doc, 200, b.callback())
			assert.Equal(b.t, "type", doc.Header.Get("Content-Type"), "application/json")
			assert.Equal(b.t, "under 5 KB", len(doc.Body) < 5000, true)
		}},
	})
}

// asks checks the authorization request, from pairs of name and value. An empty value is an absent parameter.
func asks(pairs ...string) func(*quirkBed) {
	return func(b *quirkBed) {
		b.works()
		form := b.lastForm(testbed.AuthorizePath)
		for i := 0; i < len(pairs); i += 2 {
			assert.Equal(b.t, pairs[i], form.Get(pairs[i]), pairs[i+1])
			assert.Equal(b.t, pairs[i]+" is sent", form.Has(pairs[i]), pairs[i+1] != "")
		}
	}
}

// deniesWhen sends the browser back with an error if the request matches.
func (b *quirkBed) deniesWhen(match func(url.Values) bool, code, description string) {
	b.p.Intercept(testbed.AuthorizePath, testbed.EditRedirect(func(q url.Values) {
		q.Del("code")
		q.Set("error", code)
		q.Set("error_description", description)
	}).When(func(r *http.Request) bool { return match(r.URL.Query()) }))
}

func TestQuirksOfLogins(t *testing.T) {
	endpointHas := func(query string) func(*quirkBed) {
		return func(b *quirkBed) { b.providerSays("authorization_endpoint", b.p.URL+testbed.AuthorizePath+"?"+query) }
	}
	listsScopes := func(scopes any) func(*quirkBed) {
		return func(b *quirkBed) { b.challenges(); b.resourceSays("scopes_supported", scopes) }
	}
	offline := func(b *quirkBed) { b.providerSays("scopes_supported", []string{"read", "admin", "offline_access"}) }
	wantsPrompt := func(b *quirkBed) {
		offline(b)
		b.deniesWhen(func(q url.Values) bool { return strings.Contains(q.Get("scope"), "offline_access") && !q.Has("prompt") }, "invalid_scope", "")
	}
	refusesResource := func(b *quirkBed) {
		b.takesNoResource()
		b.deniesWhen(func(q url.Values) bool { return q.Has("resource") }, "invalid_request", "AADSTS901002: not supported")
	}
	iss := func(promised any, edit func(url.Values)) func(*quirkBed) {
		return func(b *quirkBed) {
			b.providerSays("authorization_response_iss_parameter_supported", promised)
			b.p.Intercept(testbed.AuthorizePath, testbed.EditRedirect(edit))
		}
	}
	noIss, otherIss := func(q url.Values) { q.Del("iss") }, func(q url.Values) { q.Set("iss", "https://login.invalid") }
	stopsBeforeExchange := func(words ...string) func(*quirkBed) {
		return func(b *quirkBed) { answers(b.t, b.login(), 400, words...); b.sent(testbed.TokenPath, 0) }
	}
	runQuirks(t, []quirk{
		// The test bed refuses a parameter that is sent twice.
		{"authorize-has-query/prompt", endpointHas("prompt=select_account"), asks("prompt", "select_account")},
		{"authorize-has-query/resource", endpointHas("resource=https://api.invalid"), nil},
		{"authorize-has-query/audience and scope", func(b *quirkBed) {
			endpointHas("audience=api&scope=openid+read")(b)
			b.preregister("query-secret", "")
		}, asks("audience", "api", "scope", "openid read")},
		{"authorize-has-query/ours win", endpointHas("state=x&client_id=x&redirect_uri=x&code_challenge=x&code_challenge_method=plain&response_mode=form_post"), asks("response_mode", "")},
		{"scope-guessed/empty", listsScopes([]string{}), asks("scope", "")},
		{"scope-guessed/missing", func(b *quirkBed) { listsScopes(nil)(b); offline(b) }, asks("scope", "")},
		{"scope-guessed/resource metadata", listsScopes([]string{"a", "b"}), asks("scope", "a b")},
		{"scope-guessed/challenge first", func(b *quirkBed) { b.resourceSays("scopes_supported", []string{"a"}) }, asks("scope", "read")},
		{"scope-guessed/setting first", func(b *quirkBed) { b.set("scopes x y") }, asks("scope", "x y")},
		{"offline-access/a added, c no prompt", offline, asks("scope", "read offline_access", "prompt", "")},
		{"offline-access/b restart without", wantsPrompt, func(b *quirkBed) { asks("scope", "read")(b); b.sent(testbed.AuthorizePath, 2) }},
		{"offline-access/b with the setting", func(b *quirkBed) { wantsPrompt(b); b.set("authorize_params prompt consent") }, asks("scope", "read offline_access")},
		{"offline-access/only one restart", func(b *quirkBed) {
			offline(b)
			b.deniesWhen(func(url.Values) bool { return true }, "invalid_scope", "")
		}, func(b *quirkBed) {
			stopsBeforeExchange("invalid_scope", "`scopes`")(b)
			b.sent(testbed.AuthorizePath, 2)
		}},
		{"offline-access/no refresh token", func(b *quirkBed) { b.p.Intercept(testbed.TokenPath, withFields("refresh_token", nil)) }, func(b *quirkBed) {
			b.works()
			b.logged("no refresh token")
		}},
		{"vendor-parameters/a only for Google", nil, asks("access_type", "", "prompt", "")},
		{"vendor-parameters/b useless token", func(b *quirkBed) { b.p.Intercept(testbed.TokenPath, withFields("access_token", "opaque")) }, func(b *quirkBed) {
			connect(b.t, b.person, b.name)
			assert.Contains(b.t, b.whoami(), "`authorize_params`")
		}},
		{"vendor-parameters/b with the setting", func(b *quirkBed) { b.set("authorize_params audience api") }, asks("audience", "api")},
		{"resource-refused/at the login", refusesResource, func(b *quirkBed) { stopsBeforeExchange("`resource off`")(b); b.sent(testbed.AuthorizePath, 1) }},
		{"resource-refused/at the exchange", func(b *quirkBed) {
			b.p.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"invalid_request","error_description":"AADSTS9010010: conflict"}`))
		}, func(b *quirkBed) {
			answers(b.t, b.login(), 400, "AADSTS9010010", "`resource off`")
			b.sent(testbed.TokenPath, 1)
		}},
		{"resource-refused/with the setting", func(b *quirkBed) { refusesResource(b); b.set("resource off") }, func(b *quirkBed) {
			b.worksAndRefreshes()
			assert.Lacks(b.t, fmt.Sprint(b.p.Requests(testbed.TokenPath)), "resource")
		}},
		{"state-length/a short", func(b *quirkBed) {
			b.deniesWhen(func(q url.Values) bool { return len(q.Get("state")) > 64 }, "invalid_request", "")
		}, nil},
		{"callback-iss/a promised, absent", iss(true, noIss), stopsBeforeExchange("missing iss")},
		{"callback-iss/b another", iss(nil, otherIss), stopsBeforeExchange("https://login.invalid", "`callback_issuer`")},
		{"callback-iss/b with the setting", func(b *quirkBed) { iss(nil, otherIss)(b); b.set("callback_issuer https://login.invalid") }, nil},
		{"callback-iss/not promised, absent", iss(nil, noIss), nil},
		{"overlapping-flows/401s together", nil, func(b *quirkBed) {
			together(8, func(int) { b.whoami(); assert.Must(b.person.Do(http.MethodGet, b.mcp(), "")) })
			assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Disconnected)
			b.sent("/*", 0)
		}},
		{"overlapping-flows/two tabs, two callbacks", nil, func(b *quirkBed) {
			first := assert.Must(b.person.Do(http.MethodGet, b.link(), "")).Location
			assert.Equal(b.t, "the second tab", assert.Must(b.person.Do(http.MethodGet, b.link(), "")).Location, first)
			answers(b.t, assert.Must(b.g.person(b.name).Get(b.link())), 409, "already pending")
			callback := assert.Must(b.person.UntilCallback(first))
			together(4, func(int) { assert.Must(b.person.Get(callback)) })
			answers(b.t, assert.Must(b.person.Get(callback)), 400, "already completed")
			b.sent(testbed.TokenPath, 1)
			b.registrations(1)
			assert.Equal(b.t, "caller", b.whoami(), b.name)
		}},
	})
}

func together(n int, do func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { do(i) })
	}
	all.Wait()
}

func TestQuirksOfALongClientState(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "authenticate {\nrequest_header X-User {header.X-User}\n}\nauthorization_server", "")
	alice, state := w.person("alice"), strings.Repeat("s", 2048)
	var metadata, client map[string]any
	assert.NoError(t, assert.Must(alice.Get(testbed.MetadataPath)).JSON(&metadata))
	assert.NoError(t, assert.Must(alice.Do(http.MethodPost, metadata["registration_endpoint"].(string),
		`{"redirect_uris":["`+testbed.ClientRedirectURI+`"]}`, "Content-Type", "application/json")).JSON(&client))
	back := assert.Must(alice.Until(metadata["authorization_endpoint"].(string)+"?"+url.Values{
		"client_id": {client["client_id"].(string)}, "redirect_uri": {testbed.ClientRedirectURI}, "response_type": {"code"}, "state": {state},
		"code_challenge": {strings.Repeat("c", 43)}, "code_challenge_method": {"S256"}, "resource": {w.publicURL + "/mcp/demo"},
	}.Encode(), testbed.ClientRedirectURI))
	assert.Equal(t, "state-length/b echoed", assert.Must(url.Parse(back)).Query().Get("state"), state)
	assert.Equal(t, "state-length/b not nested", len(w.provider.Requests(testbed.AuthorizePath)[0].Form.Get("state")) < 64, true)
}

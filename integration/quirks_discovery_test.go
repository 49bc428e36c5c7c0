package integration

import (
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

const wwwAuth = "WWW-Authenticate"

// spelled hides the resource metadata where only the challenge tells of it. $URL is its address.
func spelled(headers ...string) func(*quirkBed) {
	return func(b *quirkBed) {
		movePath(b.u.Server, testbed.ResourceMetadataPath, "/hidden")
		fill := strings.NewReplacer("$URL", b.u.URL+"/hidden", "$ORIGIN", b.u.URL, "$HOST", assert.Must(url.Parse(b.u.URL)).Host)
		for i := range headers {
			headers[i] = fill.Replace(headers[i])
		}
		b.challenges(headers...)
	}
}

// openExceptForCalls challenges tools/call alone.
func openExceptForCalls(b *quirkBed) {
	b.u.Intercept(testbed.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if method, _ := testbed.MethodOf(r); method != "tools/call" && isAnonymous(r) {
			next = b.u.Open
		}
		next.ServeHTTP(w, r)
	})
}

func TestQuirksOfChallenges(t *testing.T) {
	runQuirks(t, []quirk{
		{"challenge-spelling/a unquoted", spelled(wwwAuth, `Bearer resource_metadata=$URL, error=invalid_token`), nil},
		{"challenge-spelling/b spaces", spelled(wwwAuth, `Bearer realm = "x" , resource_metadata = "$URL"`), nil},
		{"challenge-spelling/c lines", spelled(wwwAuth, `Bearer`, wwwAuth, `Basic realm="x"`, wwwAuth, `Bearer resource_metadata="$URL"`), nil},
		{"challenge-spelling/c schemes", spelled(wwwAuth, `Bearer, Basic realm="a, b", bearer Resource_Metadata="$URL"`), nil},
		{"challenge-spelling/first good URL", func(b *quirkBed) {
			b.u.Intercept("/other", respondJSON(map[string]any{"resource": b.u.URL + "/other", "authorization_servers": []string{b.u.URL}}))
			spelled(wwwAuth, `Bearer resource_metadata="$ORIGIN/other"`, wwwAuth, `Bearer resource_metadata="$URL"`)(b)
		}, nil},
		{"challenge-spelling/relative", spelled(wwwAuth, `Bearer resource_metadata="/hidden"`), nil},
		{"challenge-unusable/a none", func(b *quirkBed) { b.challenges() }, nil},
		{"challenge-unusable/b no URL", func(b *quirkBed) { b.challenges(wwwAuth, `Bearer realm="OAuth"`) }, nil},
		{"challenge-unusable/c renamed", spelled("x-amzn-remapped-www-authenticate", `Bearer resource_metadata="$URL"`), nil},
		{"challenge-unusable/d broken URL", func(b *quirkBed) { b.challenges(wwwAuth, `Bearer resource_metadata="https:127.0.0.1/x"`) }, nil},
		{"challenge-unusable/e plain HTTP", func(b *quirkBed) {
			b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{TLS: true})
			b.challenges(wwwAuth, `Bearer resource_metadata="`+b.p.URL+`/plain"`)
		}, func(b *quirkBed) { b.works(); b.sent("/plain", 0) }},
		{"challenge-unusable/e TLS terminator", func(b *quirkBed) {
			b.use(testbed.ProviderOptions{}, testbed.UpstreamOptions{TLS: true})
			spelled(wwwAuth, `Bearer resource_metadata="http://$HOST/hidden"`)(b)
		}, nil},
		{"late-challenge/only calls", openExceptForCalls, func(b *quirkBed) {
			assert.Contains(b.t, string(assert.Must(b.person.Call(b.mcp(), "tools/list", nil)).Result), "whoami")
			assert.Equal(b.t, "link", b.call("whoami").ConnectURL(), b.link())
			b.works()
			assert.Must(b.person.Call(b.mcp(), "tools/list", nil))
			requests := b.u.Requests(testbed.MCPPath)
			assert.Contains(b.t, requests[len(requests)-1].Header.Get("Authorization"), "Bearer ")
		}},
		{"late-challenge/link first", openExceptForCalls, nil},
		{"late-challenge/URL only in it", func(b *quirkBed) {
			spelled(wwwAuth, `Bearer resource_metadata="$URL"`)(b)
			openExceptForCalls(b)
		}, func(b *quirkBed) { b.call("whoami"); b.works() }},
		{"late-challenge/405", func(b *quirkBed) {
			b.u.Intercept(testbed.MCPPath, testbed.Respond(http.StatusMethodNotAllowed, "").When(isAnonymous))
		}, nil},
	})
}

func atRoot(b *quirkBed) {
	b.challenges()
	movePath(b.u.Server, testbed.ResourceMetadataPath, testbed.RootResourceMetadataPath)
}

func junkBeforeRoot(junk testbed.Interceptor) func(*quirkBed) {
	return func(b *quirkBed) { atRoot(b); b.u.Intercept(testbed.ResourceMetadataPath, junk) }
}

// named gives the server a path, and its resource another, both below its origin.
func named(path, resource string) func(*quirkBed) {
	return func(b *quirkBed) {
		b.url = b.u.URL + path
		b.u.SetResource(b.u.URL + resource)
		if path := assert.Must(url.Parse(b.url)).Path; path != testbed.MCPPath {
			b.u.Intercept("/"+strings.TrimPrefix(path, "/"), testbed.ServeAs(testbed.MCPPath))
		}
	}
}

func noResourceMetadata(b *quirkBed) {
	b.challenges()
	b.u.Intercept(testbed.ResourceMetadataPath, notThere)
}

func proxyTo(origin string) http.Handler {
	proxy := httputil.NewSingleHostReverseProxy(assert.Must(url.Parse(origin)))
	proxy.Transport = testbed.Loopback
	return proxy
}

// providerAtOrigin serves the provider's endpoints on the server's origin too.
func providerAtOrigin(b *quirkBed) {
	noResourceMetadata(b)
	b.p.Intercept(testbed.AuthorizePath, testbed.EditRedirect(func(q url.Values) { q.Set("iss", b.u.URL) }))
	for _, path := range []string{testbed.AuthorizePath, testbed.TokenPath, testbed.RegisterPath} {
		b.u.Intercept(path, func(w http.ResponseWriter, r *http.Request, _ http.Handler) { proxyTo(b.p.URL).ServeHTTP(w, r) })
	}
}

func TestQuirksOfResourceMetadata(t *testing.T) {
	const otherHost = "https://other.invalid/mcp" // named, never fetched
	runQuirks(t, []quirk{
		{"wellknown-junk/a HTML", junkBeforeRoot(testbed.Respond(200, "<html>", "Content-Type", "text/html")), nil},
		{"wellknown-junk/b 401", junkBeforeRoot(testbed.Respond(401, "")), nil},
		{"wellknown-junk/b 403", junkBeforeRoot(testbed.Respond(403, "{}")), nil},
		{"wellknown-junk/fields missing", junkBeforeRoot(testbed.Respond(200, `{"status":"ok"}`)), nil},
		{"wellknown-junk/outage", junkBeforeRoot(testbed.Respond(502, "").Times(1)), func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusServiceUnavailable, "status 502")
			assert.Equal(b.t, "fallbacks", len(b.u.Requests(testbed.RootResourceMetadataPath)), 0)
			b.works()
		}},
		{"wellknown-junk/all listed", func(b *quirkBed) { b.p.Intercept(testbed.MetadataPath, testbed.Respond(200, "<html>")) }, func(b *quirkBed) {
			b.refuses(testbed.MetadataPath+" (not a JSON object)", "/openid-configuration (status 404)")
		}},
		{"prm-location/a path", func(b *quirkBed) { b.challenges() }, func(b *quirkBed) {
			b.works()
			assert.Equal(b.t, "look-ups at the root", len(b.u.Requests(testbed.RootResourceMetadataPath)), 0)
		}},
		{"prm-location/b root", atRoot, nil},
		{"prm-location/c both", func(b *quirkBed) {
			b.challenges()
			b.u.Intercept(testbed.RootResourceMetadataPath, respondJSON(map[string]any{"resource": b.u.URL, "authorization_servers": []string{b.p.Issuer}}))
		}, nil},
		// The test bed compares resource byte for byte, in every request.
		{"resource-slash/a added", named("", "/"), (*quirkBed).worksAndRefreshes},
		{"resource-slash/a dropped", named("/", ""), (*quirkBed).worksAndRefreshes},
		{"resource-slash/b added", named("/mcp", "/mcp/"), (*quirkBed).worksAndRefreshes},
		{"resource-slash/b dropped", named("/mcp/", "/mcp"), (*quirkBed).worksAndRefreshes},
		{"resource-differs/a origin", named("/mcp", ""), (*quirkBed).worksAndRefreshes},
		{"resource-differs/b query", named("/mcp?oauth=initialize", "/mcp"), nil},
		{"resource-differs/c path", named("/mcp/message?key=hush", "/mcp/K/message"), func(b *quirkBed) {
			b.refuses("`resource "+b.u.URL+"/mcp/K/message`", b.u.URL+"/mcp/message?…")
			assert.Lacks(b.t, b.login().Body, "hush")
		}},
		{"resource-differs/c with the setting", func(b *quirkBed) {
			named("/mcp/message?key=hush", "/mcp/K/message")(b)
			b.set("resource " + b.u.URL + "/mcp/K/message")
		}, nil},
		{"resource-differs/not on a segment boundary", named("/mcp", "/mc"), func(b *quirkBed) { b.refuses("`resource ") }},
		{"resource-differs/d host", func(b *quirkBed) { b.u.SetResource(otherHost) }, func(b *quirkBed) {
			b.refuses("`resource "+otherHost+"`", b.url)
			b.sent("/*", 0)
		}},
		{"resource-differs/d with the setting", func(b *quirkBed) { b.u.SetResource(otherHost); b.set("resource " + otherHost) }, nil},
		{"resource-differs/a list", func(b *quirkBed) { b.resourceSays("resource", []string{otherHost, b.u.URL, b.url}) }, nil},
		{"prm-absent/a origin", func(b *quirkBed) {
			providerAtOrigin(b)
			doc := b.p.Metadata()
			doc["issuer"] = b.u.URL
			b.u.Intercept(testbed.MetadataPath, respondJSON(doc))
		}, nil},
		{"prm-absent/b elsewhere", noResourceMetadata, func(b *quirkBed) { b.refuses("`issuer`", testbed.RootResourceMetadataPath+" (status 404)") }},
		{"prm-absent/b with the setting", func(b *quirkBed) { noResourceMetadata(b); b.set("issuer " + b.p.Issuer) }, nil},
		{"prm-absent/no provider listed", func(b *quirkBed) {
			named("/mcp", "")(b)
			b.resourceSays("authorization_servers", nil)
			b.set("issuer " + b.p.Issuer)
		}, nil},
		{"prm-absent/guess", providerAtOrigin, (*quirkBed).worksAndRefreshes},
		{"prm-absent/guess for a configured client", func(b *quirkBed) {
			providerAtOrigin(b)
			b.p.AddClient(testbed.Client{ID: "static", RedirectURIs: []string{b.callback()}})
			b.set("client_id static\nissuer " + b.u.URL)
		}, nil},
		{"prm-absent/no guess after a block", func(b *quirkBed) {
			providerAtOrigin(b)
			b.u.Intercept(testbed.MetadataPath, testbed.Respond(403, ""))
		}, func(b *quirkBed) { b.refuses("`issuer`"); b.sent(testbed.RegisterPath, 0) }},
	})
}

const oidcPath = "/.well-known/openid-configuration"

func realmAt(path string) func(*quirkBed) {
	return func(b *quirkBed) {
		b.use(testbed.ProviderOptions{IssuerPath: "/realms/x"}, testbed.UpstreamOptions{})
		movePath(b.p.Server, testbed.MetadataPath+"/realms/x", path)
	}
}

// callsItself makes the provider name another issuer, in its metadata and its callbacks.
func (b *quirkBed) callsItself(inMetadata, inCallback string) {
	b.providerSays("issuer", inMetadata)
	b.p.Intercept(testbed.AuthorizePath, testbed.EditRedirect(func(q url.Values) { q.Set("iss", inCallback) }))
}

func multiTenant(alias, inMetadata, inCallback string) func(*quirkBed) {
	return func(b *quirkBed) {
		b.use(testbed.ProviderOptions{IssuerPath: "/" + alias + "/v2.0"}, testbed.UpstreamOptions{})
		b.callsItself(b.p.URL+"/"+inMetadata+"/v2.0", b.p.URL+"/"+inCallback+"/v2.0")
		b.preregister("entra-secret", "")
		b.takesNoResource()
	}
}

// takesNoResource lets the strict provider do without the parameter.
func (b *quirkBed) takesNoResource() {
	for _, path := range []string{testbed.AuthorizePath, testbed.TokenPath} {
		b.p.Intercept(path, testbed.EditForm(func(form url.Values) { form.Set("resource", b.u.Endpoint) }))
	}
}

// leadsToPrivateHost has point send the gateway to a copy of the provider or server on a private address.
func leadsToPrivateHost(name string, point func(b *quirkBed, provider, server string), words ...string) quirk {
	var toProvider, toServer *atomic.Int64
	return quirk{name, func(b *quirkBed) {
		var provider, server string
		provider, toProvider = privateHost(b.t, proxyTo(b.p.URL))
		server, toServer = privateHost(b.t, proxyTo(b.u.URL))
		point(b, provider, server)
	}, func(b *quirkBed) {
		if words == nil {
			b.works()
		} else {
			b.refuses(words...)
		}
		assert.Equal(b.t, "the private host was reached", toProvider.Load()+toServer.Load() > 0, words == nil)
	}}
}

func TestQuirksOfProviderMetadata(t *testing.T) {
	const tenant, allow = "9188040d-6c67-4c5b-b112-36a304b66dad", "`allow_private_hosts 127.0.0.2`"
	firewall := testbed.Respond(403, "<html>Just a moment", "Content-Type", "text/html")
	blocked := func(path string) func(*quirkBed) { return func(b *quirkBed) { b.p.Intercept(path, firewall) } }
	// elsewhere has the metadata name another origin, where nothing is published.
	elsewhere := func(b *quirkBed) string {
		other := b.newProvider(testbed.ProviderOptions{})
		other.Intercept("/*", notThere)
		b.callsItself(other.URL, other.URL)
		return other.URL
	}
	// impostor moves the server to a provider that claims the configured issuer's name.
	impostor := func(b *quirkBed) *testbed.Provider {
		other := b.newProvider(testbed.ProviderOptions{})
		other.Intercept(testbed.MetadataPath, withFields("issuer", b.p.Issuer))
		b.resourceSays("authorization_servers", []string{other.Issuer})
		return other
	}
	runQuirks(t, []quirk{
		{"as-location/a inserted", func(b *quirkBed) { b.use(testbed.ProviderOptions{IssuerPath: "/mcp"}, testbed.UpstreamOptions{}) }, nil},
		{"as-location/inserted OIDC", realmAt(oidcPath + "/realms/x"), nil},
		{"as-location/b appended OIDC", realmAt("/realms/x" + oidcPath), nil},
		{"as-location/b appended OAuth", realmAt("/realms/x" + testbed.MetadataPath), func(b *quirkBed) {
			b.works()
			var order []string
			for _, r := range b.p.Requests("/*")[:4] {
				order = append(order, r.Path)
			}
			assert.Equal(b.t, "order", fmt.Sprint(order), fmt.Sprint([]string{
				testbed.MetadataPath + "/realms/x", oidcPath + "/realms/x", "/realms/x" + oidcPath, "/realms/x" + testbed.MetadataPath,
			}))
		}},
		{"as-location/c root is another's", realmAt(testbed.MetadataPath), func(b *quirkBed) {
			b.refuses("publishes no metadata")
			b.sent(testbed.MetadataPath, 0)
		}},
		{"as-location/d only OIDC", func(b *quirkBed) { movePath(b.p.Server, testbed.MetadataPath, oidcPath) }, nil},
		{"issuer-slash/listed with", func(b *quirkBed) { b.resourceSays("authorization_servers", []string{b.p.Issuer + "/"}) }, nil},
		{"issuer-slash/named with", func(b *quirkBed) { b.callsItself(b.p.Issuer+"/", b.p.Issuer+"/") }, nil},
		{"issuer-slash/after a path, configured", func(b *quirkBed) {
			b.use(testbed.ProviderOptions{IssuerPath: "/oauth2"}, testbed.UpstreamOptions{})
			b.callsItself(b.p.Issuer+"/", b.p.Issuer+"/")
			b.preregister("slash-secret", "")
		}, nil},
		{"issuer-slash/iss keeps its spelling", func(b *quirkBed) { b.callsItself(b.p.Issuer+"/", b.p.Issuer) }, func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusBadRequest, "callback's iss")
		}},
		{"issuer-differs/a same origin", func(b *quirkBed) {
			b.use(testbed.ProviderOptions{IssuerPath: "/id"}, testbed.UpstreamOptions{})
			b.callsItself(b.p.URL, b.p.URL)
		}, (*quirkBed).worksAndRefreshes},
		{"issuer-differs/a endpoints elsewhere", func(b *quirkBed) {
			b.providerSays("issuer", b.p.URL+"/other", "token_endpoint", b.u.URL+"/token")
		}, func(b *quirkBed) { b.refuses("names another issuer") }},
		{"issuer-differs/b other origin", func(b *quirkBed) { b.callsItself(b.u.URL, b.u.URL) }, func(b *quirkBed) {
			b.refuses(b.p.Issuer, "`issuer "+b.u.URL+"`")
			b.sent(testbed.RegisterPath, 0)
		}},
		{"issuer-differs/b with the setting", func(b *quirkBed) { b.set("issuer " + elsewhere(b)) }, (*quirkBed).worksAndRefreshes},
		{"issuer-differs/b with a client", func(b *quirkBed) {
			b.set("client_id static\nclient_secret other-secret\nissuer " + elsewhere(b))
			b.p.AddClient(testbed.Client{ID: "static", Secret: "other-secret", RedirectURIs: []string{b.callback()}})
		}, nil},
		{"issuer-differs/b at the server's origin", func(b *quirkBed) {
			noResourceMetadata(b)
			b.p.Intercept(testbed.MetadataPath, notThere)
			b.u.Intercept(testbed.MetadataPath, respondJSON(b.p.Metadata()))
			b.set("issuer " + b.p.Issuer)
		}, nil},
		{"issuer-differs/b no blanket skip", func(b *quirkBed) { b.set("issuer " + elsewhere(b) + "/not") }, func(b *quirkBed) { b.refuses("but `issuer` is") }},
		{"issuer-differs/an impostor gets no secret", func(b *quirkBed) { b.preregister("real-secret", "") }, func(b *quirkBed) {
			other := impostor(b)
			remove := b.p.Intercept(testbed.MetadataPath, testbed.Respond(500, ""))
			answers(b.t, b.login(), http.StatusServiceUnavailable)
			remove()
			b.works()
			assert.Equal(b.t, "token requests at the impostor", len(other.Requests(testbed.TokenPath)), 0)
		}},
		{"issuer-differs/an impostor gets no registered client", func(b *quirkBed) { b.set("issuer " + b.p.Issuer) }, func(b *quirkBed) {
			b.works()
			other := impostor(b)
			b.p.Intercept(testbed.MetadataPath, testbed.Respond(500, ""))
			b.p.RevokeGrants()
			b.whoami()
			assert.Lacks(b.t, assert.Must(b.person.Do(http.MethodGet, b.link(), "")).Location, b.lastForm(testbed.AuthorizePath).Get("client_id"))
			assert.Equal(b.t, "its own registrations", other.Counts().Registrations, 1)
		}},
		{"issuer-template/common", multiTenant("common", "{tenantid}", tenant), (*quirkBed).worksAndRefreshes},
		{"issuer-template/organizations", multiTenant("organizations", "{tenantid}", tenant), nil},
		{"issuer-template/consumers", multiTenant("consumers", tenant, tenant), nil},
		{"issuer-template/only a GUID", multiTenant("common", "{tenantid}", "other"), func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusBadRequest, "callback's iss")
		}},
		{"pkce-unadvertised/absent", func(b *quirkBed) { b.providerSays("code_challenge_methods_supported", nil) }, func(b *quirkBed) { b.refuses("PKCE", "`client_id`") }},
		{"pkce-unadvertised/absent, configured", func(b *quirkBed) {
			b.providerSays("code_challenge_methods_supported", nil)
			b.preregister("pkce-secret", "")
		}, nil},
		{"pkce-unadvertised/only plain", func(b *quirkBed) {
			b.providerSays("code_challenge_methods_supported", []string{"plain"})
			b.preregister("pkce-secret", "")
		}, func(b *quirkBed) { b.refuses("S256") }},
		{"firewall-403/our own agent", func(b *quirkBed) {
			b.p.Intercept("/*", firewall.When(func(r *http.Request) bool {
				return r.URL.Path != testbed.AuthorizePath && (!strings.HasPrefix(r.UserAgent(), "mcp_oauth") || r.Header.Get("Accept") != "application/json")
			}))
		}, (*quirkBed).worksAndRefreshes},
		{"firewall-403/discovery", blocked("/.well-known/*"), func(b *quirkBed) { b.refuses(b.p.URL+testbed.MetadataPath, "403", "firewall") }},
		{"firewall-403/registration", blocked(testbed.RegisterPath), func(b *quirkBed) { b.refuses(b.p.URL+testbed.RegisterPath, "403", "firewall") }},
		{"firewall-403/token", blocked(testbed.TokenPath), func(b *quirkBed) {
			answers(b.t, b.login(), http.StatusBadGateway, b.p.URL+testbed.TokenPath, "403", "firewall")
		}},
		leadsToPrivateHost("private-address/a challenge", func(b *quirkBed, _, server string) {
			spelled(wwwAuth, `Bearer resource_metadata="`+server+`/hidden"`)(b)
		}, allow),
		leadsToPrivateHost("private-address/a provider", func(b *quirkBed, provider, _ string) { b.resourceSays("authorization_servers", []string{provider}) }, allow),
		leadsToPrivateHost("private-address/a token endpoint", func(b *quirkBed, provider, _ string) { b.providerSays("token_endpoint", provider+"/token") }, allow),
		leadsToPrivateHost("private-address/a registration", func(b *quirkBed, provider, _ string) { b.providerSays("registration_endpoint", provider+"/register") }, allow),
		leadsToPrivateHost("private-address/a redirect", func(b *quirkBed, provider, _ string) {
			b.p.Intercept(testbed.MetadataPath, testbed.Respond(302, "", "Location", provider+testbed.MetadataPath))
		}, "not followed"),
		leadsToPrivateHost("private-address/b allowed", func(b *quirkBed, provider, _ string) {
			b.providerSays("token_endpoint", provider+"/token")
			b.set("allow_private_hosts 127.0.0.2")
		}),
		leadsToPrivateHost("private-address/b the issuer's host", func(b *quirkBed, provider, _ string) {
			b.resourceSays("authorization_servers", []string{provider})
			b.callsItself(provider, provider)
			b.set("issuer " + provider)
		}),
		{"as-changes/another provider", nil, func(b *quirkBed) {
			b.works()
			old := b.p
			b.p = b.newProvider(testbed.ProviderOptions{})
			b.u.SetProvider(b.p)
			assert.Contains(b.t, b.whoami(), b.link())
			b.sent(testbed.TokenPath, 0)
			b.worksAndRefreshes()
			assert.Equal(b.t, "new registrations", b.p.Counts().Registrations, 1)
			assert.Lacks(b.t, fmt.Sprint(b.p.Secrets()), old.Secrets()...)
		}},
		{"as-changes/discovery stops", nil, func(b *quirkBed) {
			b.works()
			noResourceMetadata(b)
			b.p.Intercept(testbed.MetadataPath, notThere)
			b.refreshes()
			b.edit(func(ses *session.Session) { ses.Rejected = ses.Grant.Received })
			b.refuses("`issuer`")
			assert.Equal(b.t, "guesses", len(b.u.Requests(testbed.TokenPath))+len(b.u.Requests(testbed.RegisterPath)), 0)
		}},
	})
}

package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func tokensSay(pairs ...any) func(*quirkBed) {
	return func(b *quirkBed) { b.p.Intercept(testbed.TokenPath, withFields(pairs...)) }
}

// refreshesAtAge shows that an old token is replaced before the server would reject it.
func refreshesAtAge(age time.Duration) func(*quirkBed) {
	return func(b *quirkBed) {
		b.works()
		b.edit(tokenAge(age))
		assert.Eventually(b.t, "it is refreshed", func() bool { return b.whoami() == b.name && b.p.Counts().Refreshes == 1 })
	}
}

func TestQuirksOfTokenReplies(t *testing.T) {
	const secret = "a+b/c=d:e%f"
	staysUntilRejected := func(b *quirkBed) {
		b.works()
		b.edit(tokenAge(400 * 24 * time.Hour))
		assert.Equal(b.t, "caller a year on", b.whoami(), b.name)
		b.sent(testbed.TokenPath, 1)
		b.refreshes()
	}
	oneAttemptEach := func(b *quirkBed) { b.worksAndRefreshes(); b.sent(testbed.TokenPath, 3) }
	runQuirks(t, []quirk{
		{"token-reply-shape/a form", func(b *quirkBed) {
			b.p.Intercept(testbed.TokenPath, testbed.EditReply(func(reply *httptest.ResponseRecorder) {
				doc, form := map[string]any{}, url.Values{}
				_ = json.NewDecoder(reply.Body).Decode(&doc)
				for name, value := range doc {
					form.Set(name, fmt.Sprint(value))
				}
				reply.Code = http.StatusCreated
				reply.Header().Set("Content-Type", "text/plain")
				reply.Body.Reset()
				reply.Body.WriteString(form.Encode())
			}))
		}, (*quirkBed).worksAndRefreshes},
		{"token-reply-shape/b commas", tokensSay("scope", "read,extra"), func(b *quirkBed) {
			b.works()
			var status struct {
				Connections []struct {
					Server string
					Scopes []string
				}
			}
			assert.NoError(b.t, assert.Must(b.person.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).JSON(&status))
			assert.Contains(b.t, fmt.Sprintf("%q", status), `"`+b.name+`" ["read" "extra"]`)
		}},
		{"token-reply-shape/odd fields", tokensSay("scope", []string{"read"}, "token_type", nil, "expires_in", "soon", "id_token", 7, "error", ""), (*quirkBed).worksAndRefreshes},
		{"token-reply-shape/never quoted", func(b *quirkBed) { b.p.Intercept(testbed.TokenPath, testbed.Respond(200, `{"data":{"token":"hush"}}`)) }, func(b *quirkBed) {
			page := b.login()
			answers(b.t, page, http.StatusBadGateway, "no access token")
			assert.Lacks(b.t, page.Body+b.g.log(), "hush")
		}},
		{"error-in-200/exchange", func(b *quirkBed) {
			b.p.Intercept(testbed.TokenPath, testbed.Respond(200, `{"ok":false,"error":"invalid_code"}`))
		}, func(b *quirkBed) {
			answers(b.t, b.login(), 400, "invalid_code")
			assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Disconnected)
		}},
		{"error-in-200/not over a good grant", nil, func(b *quirkBed) {
			b.works()
			b.p.Intercept(testbed.TokenPath, testbed.Respond(200, `{"error":"invalid_code","access_token":"junk"}`).Times(1))
			answers(b.t, b.login(), 400, "invalid_code")
			assert.Equal(b.t, "caller", b.whoami(), b.name)
		}},
		deadGrantAs("error-in-200/refresh", 200, "bad_refresh_token"),
		// The test bed's server takes only "Bearer".
		{"token-type/a bearer", tokensSay("token_type", "bearer"), nil},
		{"token-type/b user", tokensSay("token_type", "user"), nil},
		{"token-type/DPoP", tokensSay("token_type", "DPoP"), func(b *quirkBed) { answers(b.t, b.login(), 400, "DPoP") }},
		{"token-lifetime/a string", tokensSay("expires_in", "5250"), refreshesAtAge(5000 * time.Second)},
		{"token-lifetime/b, c missing", tokensSay("expires_in", nil), staysUntilRejected},
		{"token-lifetime/zero", tokensSay("expires_in", 0), staysUntilRejected},
		{"token-lifetime/absurd", tokensSay("expires_in", 1e300), staysUntilRejected},
		{"token-lifetime/d last minutes", nil, refreshesAtAge(time.Hour - 290*time.Second)},
		{"token-lifetime/a quarter", tokensSay("expires_in", 400), func(b *quirkBed) {
			b.works()
			b.edit(tokenAge(150 * time.Second))
			b.whoami()
			b.edit(tokenAge(150 * time.Second))
			b.sent(testbed.TokenPath, 1)
			refreshesAtAge(301 * time.Second)(b)
		}},
		// The test bed refuses any other method than the registered one, and two at once.
		{"client-auth-style/a public", nil, oneAttemptEach},
		{"client-auth-style/b one method", func(b *quirkBed) { b.providerSays(authMethodsField, []string{"client_secret_basic"}) }, oneAttemptEach},
		{"client-auth-style/c form first", func(b *quirkBed) { b.preregister(secret, "client_secret_post") }, oneAttemptEach},
		{"client-auth-style/c Basic, decoded", func(b *quirkBed) {
			b.providerSays(authMethodsField, []string{"client_secret_basic"})
			b.preregister(secret, "client_secret_basic")
		}, oneAttemptEach},
		{"client-auth-style/c Basic, not decoded", func(b *quirkBed) {
			b.preregister("base/64==", "client_secret_basic")
			b.set("token_auth_method client_secret_basic")
			b.p.Intercept(testbed.TokenPath, testbed.Respond(401, "").When(func(r *http.Request) bool {
				_, sent, _ := r.BasicAuth()
				return sent != "base/64=="
			}))
		}, oneAttemptEach},
	})
}

func deadGrantAs(name string, status int, code string) quirk {
	return quirk{name, nil, func(b *quirkBed) {
		b.works()
		b.p.Intercept(testbed.TokenPath, testbed.Respond(status, `{"error":"`+code+`"}`))
		b.p.ExpireAccessTokens()
		for range 5 {
			assert.Equal(b.t, "link", b.call("whoami").ConnectURL(), b.link())
		}
		assert.Equal(b.t, "status", statusOf(b.person, b.name), session.Disconnected)
		b.sent(testbed.TokenPath, 2)
	}}
}

func endPauses(ses *session.Session) {
	ses.Failing.Until, ses.Rejecting.Until, ses.Futile.Until = time.Now(), time.Now(), time.Now()
}

func refreshOutage(name string, fault testbed.Interceptor) quirk {
	return quirk{"refresh-outage/" + name, nil, func(b *quirkBed) {
		b.works()
		remove := b.p.Intercept(testbed.TokenPath, fault)
		b.edit(tokenAge(57 * time.Minute))
		assert.Equal(b.t, "caller while the token lasts", b.whoami(), b.name)
		b.logged("refresh failure")
		b.p.ExpireAccessTokens()
		reply := b.call("whoami")
		answers(b.t, reply.Page, http.StatusServiceUnavailable, "Nobody has been signed out")
		assert.Equal(b.t, "Retry-After is set", reply.Header.Get("Retry-After") != "", true)
		remove()
		b.edit(endPauses)
		assert.Equal(b.t, "caller afterwards", b.whoami(), b.name)
	}}
}

func TestQuirksOfRefreshes(t *testing.T) {
	withResource := func(r *http.Request) bool { return testbed.IsRefresh(r) && testbed.Form(r).Has("resource") }
	omits := func(value any) func(*quirkBed) {
		return func(b *quirkBed) {
			b.p.SetRotation(false)
			b.p.Intercept(testbed.TokenPath, withFields("refresh_token", value, "scope", value).When(testbed.IsRefresh))
			b.p.Intercept(testbed.TokenPath, withFields("scope", "granted").Times(1))
		}
	}
	keepsBoth := func(b *quirkBed) {
		b.worksAndRefreshes()
		assert.Contains(b.t, assert.Must(b.person.Do(http.MethodGet, "/oauth/mcp/", "", "Accept", "application/json")).Body, `["granted"]`)
	}
	keptButPaused := func(name string, status int, code string, attempts int) quirk {
		return quirk{"dead-grant-spelling/" + name, nil, func(b *quirkBed) {
			b.works()
			remove := b.p.Intercept(testbed.TokenPath, testbed.Respond(status, `{"error":"`+code+`"}`))
			b.p.ExpireAccessTokens()
			for range 10 {
				assert.Contains(b.t, b.whoami(), code, b.link())
			}
			b.sent(testbed.TokenPath, 1+attempts)
			remove()
			b.edit(endPauses)
			assert.Equal(b.t, "caller, as the tokens were kept", b.whoami(), b.name)
		}}
	}
	runQuirks(t, []quirk{
		{"refresh-token-omitted/absent", omits(nil), keepsBoth},
		{"refresh-token-omitted/empty", omits(""), keepsBoth},
		{"refresh-token-omitted/null", omits(json.RawMessage("null")), keepsBoth},
		{"rotation-race/a, c two nodes", nil, func(b *quirkBed) {
			b.works()
			peer := b.g.peer()
			peer.t = b.t
			peer.start("server " + b.name + " " + b.url)
			nodes := []*testbed.Browser{b.person, b.person.Via(peer.origin)}
			for round := range 3 {
				b.p.ExpireAccessTokens()
				var callers [8]string
				together(len(callers), func(i int) { callers[i] = whoami(nodes[i%2], b.name) })
				for _, caller := range callers {
					assert.Equal(b.t, "caller", caller, b.name)
				}
				b.sent(testbed.TokenPath, round+2)
			}
		}},
		{"rotation-race/b caller leaves", nil, func(b *quirkBed) {
			b.works()
			b.p.ExpireAccessTokens()
			gate := b.p.Hold(testbed.TokenPath, testbed.After)
			ctx, hangUp := context.WithCancel(b.t.Context())
			go func() { <-gate.Arrived; hangUp() }()
			if resp, err := b.person.Client().Do(assert.Must(http.NewRequestWithContext(ctx, http.MethodGet, b.g.origin+b.mcp(), nil))); err == nil {
				resp.Body.Close()
				b.t.Fatal("the call did not wait for the refresh")
			}
			gate.Release()
			assert.Equal(b.t, "caller", b.whoami(), b.name)
			b.refreshes()
			assert.Equal(b.t, "reuses", b.p.Counts().Reuses, 0)
		}},
		keptButPaused("a invalid_request", 400, "invalid_request", 2), // once more without resource
		keptButPaused("another 401", 401, "nope", 1),
		keptButPaused("an OAuth 403", 403, "access_denied", 1),
		deadGrantAs("dead-grant-spelling/b 401", 401, "invalid_grant"),
		deadGrantAs("dead-grant-spelling/403", 403, "invalid_grant"),
		deadGrantAs("dead-grant-spelling/its like", 400, "INVALID_REFRESH_TOKEN"),
		refreshOutage("500 with invalid_grant", testbed.Respond(500, `{"error":"invalid_grant"}`)),
		refreshOutage("429", testbed.Respond(429, "", "Retry-After", "30")),
		refreshOutage("408", testbed.Respond(408, "")),
		refreshOutage("firewall", testbed.Respond(403, "<html>", "Content-Type", "text/html")),
		refreshOutage("a proxy's 401", testbed.Respond(401, "Unauthorized")),
		refreshOutage("network", func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }),
		{"refresh-parameters/a no resource", func(b *quirkBed) {
			b.takesNoResource()
			b.p.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"invalid_request"}`).When(withResource))
		}, func(b *quirkBed) { b.worksAndRefreshes(); b.sent(testbed.TokenPath, 4) }},
		{"refresh-parameters/b resource, c no scope", nil, func(b *quirkBed) {
			b.worksAndRefreshes()
			assert.Equal(b.t, "resource", b.lastForm(testbed.TokenPath).Get("resource"), b.url)
			assert.Equal(b.t, "scope is sent", b.lastForm(testbed.TokenPath).Has("scope"), false)
		}},
	})
}

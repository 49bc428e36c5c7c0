package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// refusal returns the error for a Caddyfile, or for a config in JSON, that must not load.
func (g *gateway) refusal(config string) string {
	g.t.Helper()
	body := g.load(config).Body
	var reply struct{ Error string }
	if i := strings.Index(body, `{"error"`); i < 0 || json.Unmarshal([]byte(body[i:]), &reply) != nil { // warnings may come first
		g.t.Fatalf("this loaded: %s", config)
	}
	return reply.Error
}

// inJSON is a config with further members in the handler and in its server. Each ends in a comma.
func (w *world) inJSON(handler, server string) string {
	return fmt.Sprintf(`{"admin":{"listen":%q},"apps":{"http":{"servers":{"s":{"routes":[{"handle":[
		{"handler":"mcp_oauth","public_url":%q,"encryption_keys":[%q],%s"servers":[{%s"url":%q,"name":"demo"}]}]}]}}}}}`,
		w.admin, w.publicURL, w.keys, handler, server, w.upstream.Endpoint)
}

func TestARuleThatWouldProtectNothingFailsAtLoad(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for _, glob := range []string{
		"“delete_*”", "‘delete_*’", "«delete_*»", "'delete_*'", "delete_*;", "a_*|b_*", "^delete_.*$", "delete_.*", ".*delete.*", "delete_.+",
		"/delete_*/", "(a|b)_*", "{a,b}_*", `delete_\w*`, "delete_%", "!read_*", "-delete_*", "delete_*.", "delete_*#old", "a_*，b_*", "name=delete_*",
		"delete\u200b_*", "\u2060delete_*", "delete\u00ad_*", "delete\u3164_*", "delete_*\ufe0f", "delete_＊", "ｄelete_*", "delete–all", "d\u0435lete_*",
		"mcp__demo__delete_*", "mcp__Demo__delete_*",
	} {
		assert.Contains(t, w.refusal(w.caddyfile(w.settings("", "tools deny ok "+glob))), "tools deny")
	}
	for settings, want := range map[string]string{
		"tools allow read_* deny delete_*":             "one rule to a line",
		"tools allow w* except write":                  "one rule to a line",
		`tools allow "who* except whoami"`:             "one rule to a line",
		"tools deny * allow read_*":                    "one rule to a line",
		`allow vars_regexp {http.auth.user.id} ""`:     "nothing to compare",
		"allow not remote_ip {$UNSET}":                 "nothing to compare",
		"allow not client_ip {$UNSET}":                 "nothing to compare",
		"allow not vars {vars.user} alice,eve":         "whole values",
		"allow not vars {vars.user} ali*":              "whole values",
		"allow not vars http.auth.user.id alice":       "in braces",
		"allow not header X-Email *@a.test, ":          "comma",
		"scopes read; write":                           "semicolons",
		"tools allow * without delete_*":               "allows every tool",
		"allow vars {vars.team} {env.UNSET}":           "{env.UNSET}",
		"allow not header X-Group contractors,interns": "header_regexp",
		"allow not header X-Group ^contractors$":       "header_regexp",
		"allow not vars {vars.user} ^alice$":           "vars_regexp",
		"allow not vars {rp.header.X-Org-ID} guests":   "{rp.header.X-Org-Id}",
		"tools allow read_ *":                          "allows every tool",
		"tools deny delete_* {\ndrop_*\n}":             "takes no block",
		"shared “alice”":                               "shared has curly quotes",
		"shared ali\u200bce":                           "U+200B",
		"shared alice;":                                "not one actor",
		"shared alice,bob":                             "not one actor",
		"shared *@example.com":                         "not one actor",
		"shared ,":                                     "the list is empty",
		"allow not header X-Group “contractors”":       "curly quotes",
		"allow not header X-Group contractors;":        "semicolon",
		"allow not header X-Group: contractors":        "bare name",
		"allow not vars {vars.user} ma\u200bllet":      "U+200B",
		"allow not vars {vars.user} eve, mallet":       "comma",
		"scopes “read”":                                "curly quotes",
		"allow_private_hosts a.test|b.test":            "must be a host name",
	} {
		assert.Contains(t, w.refusal(w.caddyfile(w.settings("", settings))), want)
	}
	assert.Contains(t, w.refusal(w.inJSON("", `"allow":[{"header":{}}],`)), "nothing to compare")
	assert.Contains(t, w.refusal(w.inJSON("", `"allow_tools":["who*","except","whoami"],`)), "one rule to a line")
	assert.Contains(t, w.refusal(w.inJSON("", `"deny_tools":["a_*|b_*"],`)), "tools deny: entry 1", "'|'")
	assert.Contains(t, w.refusal(w.inJSON("", `"allow_tools":["^get_.*$"],`)), "tools allow: entry 1")
}

func TestRulesWorkAsMeant(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", `tools deny delete.* "Drop All" 删除* créer_?, fs/rm:* deny reset
		tools allow *
		allow not vars {header.X-User} cn=a,ou=b "Doe, Jane"
		allow header X-Groups *,admins,
		shared alice auth0|1 o'brien cn=a,ou=b "Doe, Jane" Doe,Jane`)
	alice := w.connected("alice")
	for tool, denied := range map[string]bool{
		"delete.all": true, "delete_all": true, "deleteAll": true, "delete": true, "Drop All": true, "删除文件": true, "créer_x": true, "fs/rm:1": true, "deny": true, "reset": true,
		"deleted": false, "whoami": false,
	} {
		assert.Equal(t, tool+" is denied", strings.Contains(assert.Must(alice.CallTool("/mcp/demo", tool, nil)).Body, "not allowed"), denied)
	}
	w.reload(w.settings("", "scopes read;write"))
}

func TestASettingThatCannotApplyFailsAtLoad(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	const client = "issuer $ISSUER\nclient_id a\n"
	const machine = client + "client_secret s\ngrant client_credentials\n"
	for settings, want := range map[string]string{
		machine + "authorize_params audience x":                  "replace authorize_params with token_params",
		machine + "authorization_endpoint $ISSUER/authorize":     "remove authorization_endpoint",
		machine + "callback_issuer $ISSUER":                      "remove callback_issuer",
		machine + "token_auth_method none":                       "never send client_secret",
		client + "client_secret s\ntoken_auth_method none":       "never send client_secret",
		client + "token_auth_method client_secret_post":          "needs client_secret",
		"client_metadata\ntoken_auth_method client_secret_basic": "remove token_auth_method",
		"token_endpoint $ISSUER/token":                           "need issuer",
		"authorization_endpoint $ISSUER/authorize":               "need issuer",
		"revocation_endpoint $ISSUER/revoke":                     "need issuer",
		client + "token_endpoint http://provider.invalid/token":  "token_endpoint must use https",
		"token_params Grant_Type password":                       "token_params cannot set grant_type",
		"token_params client_secret s":                           "token_params cannot set client_secret",
		"token_params scope read":                                "use the `scopes` or `resource` setting",
		"token_params audience: x":                               "bare name",
		"token_params a 1\ntoken_params a 2":                     "twice",
		"authorize_params Scope read":                            "use the `scopes` or `resource` setting",
		"authorize_params client_secret s":                       "authorize_params cannot set client_secret",
	} {
		assert.Contains(t, w.refusal(w.caddyfile(w.settings("", settings))), want)
	}
	assert.Contains(t, w.refusal(w.inJSON("", `"private_key_id":"k",`)), "private_key_id needs private_key")
}

func TestTokenParams(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "machine", Secret: "s"})
	with := func(params string) string {
		return w.settings("server machine $UPSTREAM {\ngrant client_credentials\nissuer $ISSUER\nclient_id machine\nclient_secret s\n"+params+"\n}", params)
	}
	last := func() string {
		requests := w.provider.Requests(testbed.TokenPath)
		form := requests[len(requests)-1].Form
		return form.Get("grant_type") + " " + form.Get("audience")
	}
	w.start(with("token_params audience one"))
	alice := w.connected("alice")
	assert.Equal(t, "the exchange", last(), "authorization_code one")
	assert.Equal(t, "the machine", whoami(alice, "machine"), "machine")
	assert.Equal(t, "its request", last(), "client_credentials one")

	w.reload(with("token_params audience two"))
	assert.Equal(t, "the machine", whoami(alice, "machine"), "machine")
	assert.Equal(t, "its request after a change", last(), "client_credentials two")
	refreshes := func(want string) {
		t.Helper()
		w.provider.ExpireAccessTokens()
		assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
		assert.Equal(t, "the refresh", last(), want)
	}
	refreshes("refresh_token two")
	w.reload(with(""))
	refreshes("refresh_token ")
}

func TestWrongTokenParamsCostNoLogin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	w.provider.Intercept(testbed.TokenPath, testbed.Respond(400, `{"error":"invalid_grant"}`).
		When(func(r *http.Request) bool { return testbed.Form(r).Has("audience") }))
	w.reload(w.settings("", "token_params audience wrong"))
	w.provider.ExpireAccessTokens()
	assert.Contains(t, whoami(alice, "demo"), connectDemo)
	w.reload(w.settings("", ""))
	assert.Equal(t, "caller once the setting is gone", whoami(alice, "demo"), "alice")
}

func TestNoLoadErrorQuotesASecret(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	const key = "/Qx9+Zr4kT/w2LmB7vYp0sD1eGh3JnK5oUi8AcFtXyE=" // it starts like a path
	w.env = []string{"KEY=" + key}
	w.start(w.settings("", ""))
	signIn := func(settings string) string {
		return strings.TrimSpace(withSignIn) + " {\n" + settings + "\n}"
	}
	var configs []string
	for _, settings := range []string{
		"§", "§ §", "header§", "max_request_body §", "allow_origins §", "allow_origins {env.KEY}", "allow_hosts https://§", "tenant $§", "server https://§ x",
		"server x §", "storage §", "storage file_system a {\n§\n}", "authenticate §", "authenticate {\n§\n}", "authenticate {\nbasic_auth {\n§\n}\n}",
		"authenticate {\nforward_auth 127.0.0.1:1 {\n§\n}\n}", "authenticate {\nbasic_auth § {\nalice x\n}\n}",
		signIn("§"), signIn("token_lifetime §"), signIn("client_document § §"), signIn("client_document § a\nclient_document § b"), signIn("allow_private_hosts https://§"),
	} {
		configs = append(configs, w.caddyfile(w.settings(settings, "")))
	}
	for _, settings := range []string{
		"§", "client_secret\n§", "client_secret a §", "client_secret {file.§}", "client_secret {env.§}", "private_key a {\n§\n}", "grant §", "token_auth_method §",
		"issuer §", "issuer {env.KEY}", "resource %§", "token_endpoint §", "token_params § a\ntoken_params § b", "token_params §= a", "pass_headers §=", "tools §", "tools deny §=",
		"allow §", "allow {\n§\n}", "allow remote_ip §", "allow expression §", "allow_private_hosts https://u:§@a.test", "allow_private_hosts {env.KEY}",
		"transport §", "transport http {\n§\n}", "transport http {\ndial_timeout §\n}", "transport http {\ntls_client_auth § §\n}",
	} {
		configs = append(configs, w.caddyfile(w.settings("", settings)))
	}
	for _, members := range []string{
		`"§":1,`, `"authorization_server":{"token_lifetime":"§"},`, `"storage":{"module":"§"},`, `"storage":{"module":"file_system","§":1},`, `"authenticate":[{"handle":[{"handler":"§"}]}],`,
	} {
		configs = append(configs, w.inJSON(members, ""))
	}
	for _, members := range []string{`"§":1,`, `"grant":"§",`, `"allow":[{"§":{}}],`, `"transport":{"protocol":"http","dial_timeout":"§"},`} {
		configs = append(configs, w.inJSON("", members))
	}
	configs = append(configs, strings.Replace(w.inJSON("", ""), `"name":"demo"`, `"name":"§="`, 1))

	for _, secret := range []string{key, "horse-battery-staple"} {
		for _, config := range configs {
			said := strings.ToLower(w.refusal(strings.ReplaceAll(config, "§", secret)))
			for _, s := range []string{secret, key} {
				assert.Lacks(t, said, strings.ToLower(s[1:9]), strings.ToLower(s[len(s)-9:len(s)-1]), strings.ToLower(url.QueryEscape(s)))
			}
		}
	}

	// What cannot be a secret is still named.
	for _, place := range []string{"{env.AUTH0_CLIENT_SECRET}", "{file.secrets/gh}"} {
		assert.Contains(t, w.refusal(w.caddyfile(w.settings("", "client_secret "+place))), place)
	}
	assert.Contains(t, w.refusal(w.caddyfile(w.settings("sever x y", ""))), `"sever"`, "Caddyfile:")
	assert.Contains(t, w.refusal(w.caddyfile(w.settings("authenticate {\nbasic_aut\n}", ""))), "basic_aut", "Caddyfile:")
	assert.Contains(t, w.refusal(w.inJSON("", `"clientSecret":"s",`)), "clientSecret")
	assert.Contains(t, w.refusal(w.caddyfile(w.settings("", "client_secret {file."+w.home+"/absent}"))), w.home+"/absent", "no such file")
}

package testbed

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/oauth2"
)

// refusal is an OAuth error.
type refusal struct {
	Code        string `json:"error"`
	Description string `json:"error_description"`
}

func refuse(code, description string) *refusal { return &refusal{code, description} }

func (e *refusal) write(w http.ResponseWriter) {
	status := http.StatusBadRequest
	if e.Code == "invalid_client" {
		status = http.StatusUnauthorized
	}
	WriteJSON(w, status, e)
}

func refuseRepeats(form url.Values) *refusal {
	for name, values := range form {
		if len(values) > 1 {
			return refuse("invalid_request", name+" is repeated")
		}
	}
	return nil
}

func (p *Provider) serveAuthorize(w http.ResponseWriter, r *http.Request) {
	form := Form(r)
	redirectURI := form.Get("redirect_uri")
	client, err := p.findClient(form.Get("client_id"))
	if err != nil {
		refuse("invalid_request", err.Error()).write(w)
		return
	}
	if !slices.Contains(client.RedirectURIs, redirectURI) {
		refuse("invalid_request", "redirect_uri is not registered").write(w)
		return
	}
	issued, refused := p.authorize(client, cmp.Or(r.Header.Get(UserHeader), DefaultUser), form)
	w.Header().Set("Location", editQuery(redirectURI, func(query url.Values) {
		query.Set("iss", p.Issuer)
		if form.Has("state") {
			query.Set("state", form.Get("state"))
		}
		if refused != nil {
			query.Set("error", refused.Code)
			query.Set("error_description", refused.Description)
		} else {
			query.Set("code", issued)
		}
	}))
	w.WriteHeader(http.StatusFound)
}

func (p *Provider) authorize(client Client, user string, form url.Values) (string, *refusal) {
	g, refused := newGrant(client, user, form)
	switch {
	case refused != nil:
		return "", refused
	case form.Get("response_type") != "code":
		return "", refuse("unsupported_response_type", "want code")
	case form.Get("code_challenge") == "" || form.Get("code_challenge_method") != "S256":
		return "", refuse("invalid_request", "want PKCE with S256")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	issued := p.newSecret("code")
	p.codes[issued] = &code{grant: g, redirectURI: form.Get("redirect_uri"), challenge: form.Get("code_challenge")}
	p.counts.Authorizations++
	return issued, nil
}

func newGrant(client Client, user string, form url.Values) (*grant, *refusal) {
	scopes := strings.Fields(form.Get("scope"))
	switch {
	case form.Get("resource") == "":
		return nil, refuse("invalid_target", "resource is missing")
	case form.Has("scope") && len(scopes) == 0 || !client.allows(scopes):
		return nil, refuse("invalid_scope", "scope is empty, or wider than the client registered")
	}
	return &grant{Grant: Grant{user, client.ID, form.Get("resource"), scopes}}, refuseRepeats(form)
}

// clientEndpoint authenticates the client and runs act with p.mu held.
func (p *Provider) clientEndpoint(act func(Client, url.Values) (map[string]any, *refusal)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		form := Form(r)
		var reply map[string]any
		var refused *refusal
		p.locked(func() {
			for _, name := range []string{"code", "code_verifier", "refresh_token", "token", "client_assertion"} {
				p.noteSecret(form.Get(name))
			}
			client, unknown := p.authenticate(r, form)
			if refused = cmp.Or(refuseRepeats(form), unknown); refused == nil {
				reply, refused = act(client, form)
			}
		})
		w.Header().Set("Cache-Control", "no-store")
		if refused != nil {
			refused.write(w)
			return
		}
		WriteJSON(w, http.StatusOK, reply)
	}
}

func (p *Provider) token(client Client, form url.Values) (map[string]any, *refusal) {
	switch form.Get("grant_type") {
	case "authorization_code":
		return p.exchange(client, form)
	case "refresh_token":
		return p.renew(client, form)
	case "client_credentials":
		return p.machineToken(client, form)
	}
	return nil, refuse("unsupported_grant_type", "see grant_types_supported")
}

func (p *Provider) exchange(client Client, form url.Values) (map[string]any, *refusal) {
	c := p.codes[form.Get("code")]
	if c == nil {
		return nil, refuse("invalid_grant", "unknown code")
	}
	refused := p.checkUse(c.grant, c.spent, client, form)
	c.spent = true
	if refused != nil {
		return nil, refused
	}
	if form.Get("redirect_uri") != c.redirectURI || oauth2.S256ChallengeFromVerifier(form.Get("code_verifier")) != c.challenge {
		return nil, refuse("invalid_grant", "wrong redirect_uri or code_verifier")
	}
	p.counts.Exchanges++
	return p.tokenReply(c.grant, true), nil
}

func (p *Provider) renew(client Client, form url.Values) (map[string]any, *refusal) {
	token := p.refresh[form.Get("refresh_token")]
	if token == nil {
		return nil, refuse("invalid_grant", "unknown refresh token")
	}
	if refused := p.checkUse(token.grant, token.spent, client, form); refused != nil {
		return nil, refused
	}
	if !subset(strings.Fields(form.Get("scope")), token.Scopes) {
		return nil, refuse("invalid_scope", "a refresh cannot widen the scope")
	}
	token.spent = p.rotate
	p.counts.Refreshes++
	return p.tokenReply(token.grant, p.rotate), nil
}

// checkUse holds the rules that codes and refresh tokens share.
func (p *Provider) checkUse(g *grant, spent bool, client Client, form url.Values) *refusal {
	switch {
	case spent:
		p.counts.Reuses++
		g.revoked = true
		return refuse("invalid_grant", "already used, so the grant is revoked")
	case g.revoked:
		return refuse("invalid_grant", "the grant is revoked")
	case g.ClientID != client.ID:
		return refuse("invalid_grant", "issued to another client")
	case g.Resource != form.Get("resource"):
		return refuse("invalid_target", "resource differs from the one authorized")
	}
	return nil
}

func (p *Provider) machineToken(client Client, form url.Values) (map[string]any, *refusal) {
	if client.public() {
		return nil, refuse("unauthorized_client", "a public client has no credentials")
	}
	g, refused := newGrant(client, client.ID, form)
	if refused != nil {
		return nil, refused
	}
	p.counts.ClientCredentials++
	return p.tokenReply(g, false), nil
}

func (p *Provider) tokenReply(g *grant, withRefreshToken bool) map[string]any {
	reply := map[string]any{"access_token": p.newAccessToken(g), "token_type": "Bearer", "expires_in": int(p.lifetime.Seconds())}
	if len(g.Scopes) > 0 {
		reply["scope"] = strings.Join(g.Scopes, " ")
	}
	if withRefreshToken {
		token := p.newSecret("refresh")
		p.refresh[token] = &refreshToken{grant: g}
		reply["refresh_token"] = token
	}
	return reply
}

// revoke follows RFC 7009: a refresh token takes its grant with it, an access
// token goes alone, and an unknown token is no error.
func (p *Provider) revoke(client Client, form url.Values) (map[string]any, *refusal) {
	token := form.Get("token")
	if token == "" {
		return nil, refuse("invalid_request", "token is missing")
	}
	if found, ok := p.refresh[token]; ok && found.ClientID == client.ID {
		if p.wholly && found.revoked {
			return nil, refuse("invalid_token", "the token has ended")
		}
		found.revoked = true
		for _, c := range p.codes { // every grant with a refresh token began with one
			c.revoked = c.revoked || p.wholly && c.User == found.User && c.ClientID == client.ID
		}
	}
	if found, ok := p.access[token]; ok && found.ClientID == client.ID {
		delete(p.access, token)
	}
	p.counts.Revocations++
	return map[string]any{}, nil
}

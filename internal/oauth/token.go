package oauth

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// Redeem spends an authorization code.
func (hc *HTTPClient) Redeem(ctx context.Context, grant Grant, code, verifier, callback string) (Grant, error) {
	ctx, cancel := context.WithTimeout(ctx, redeemTimeout)
	defer cancel()
	form := url.Values{"grant_type": {"authorization_code"}, "code": {code}, "code_verifier": {verifier}, "redirect_uri": {callback}}
	return hc.obtain(ctx, grant, form, grant.Resource)
}

// Request gets a token without a browser. It adds the grant's client, scopes
// and resource to form, which names the grant type.
func (hc *HTTPClient) Request(ctx context.Context, grant Grant, form url.Values) (Grant, error) {
	setIf(form, "scope", strings.Join(grant.Asked, " "))
	return hc.obtain(ctx, grant, form, grant.Resource)
}

// Refresh spends the grant's refresh token.
func (hc *HTTPClient) Refresh(ctx context.Context, grant Grant) (Grant, error) {
	ctx, cancel := context.WithTimeout(ctx, TokenTimeout) // for both attempts
	defer cancel()
	form := url.Values{"grant_type": {"refresh_token"}, "refresh_token": {grant.Token().RefreshToken}}
	if grant.Provider.isEntra() { // or it may answer for another scope
		setIf(form, "scope", strings.Join(grant.Asked, " "))
	}
	if grant.Resource != "" && !grant.BareRefresh {
		next, err := hc.obtain(ctx, grant, form, grant.Resource)
		if e, ok := errors.AsType[*Error](err); !ok || e.Kind != Refused || !e.omitResource {
			return next, err
		}
		grant.BareRefresh = true
	}
	return hc.obtain(ctx, grant, form, "")
}

// Revoke ends the grant at a provider that offers RFC 7009.
func (hc *HTTPClient) Revoke(ctx context.Context, grant Grant) error {
	endpoint := grant.Provider.revocationEndpoint()
	var failure error = refused("the grant has no token to revoke")
	for _, kind := range []string{"refresh_token", "access_token"} {
		token := grant.Reply.word(kind)
		if token == "" {
			continue
		}
		reply, err := hc.post(ctx, endpoint, grant, url.Values{"token": {token}, "token_type_hint": {kind}})
		// Some providers refuse a token that has ended already, perhaps along with another.
		if ended := reply.Status == http.StatusBadRequest && deadGrant.MatchString(parseDocument(reply.Body).word("error")); err == nil && !reply.OK() && !ended {
			err = refused("%s answers with %s", Redact(endpoint), reply.Describe())
		}
		// Many providers cannot revoke access tokens; those end by themselves.
		if kind == "refresh_token" || grant.Token().RefreshToken == "" {
			failure = err
		}
	}
	return failure
}

// obtain makes one token request and merges the reply into grant.
func (hc *HTTPClient) obtain(ctx context.Context, grant Grant, form url.Values, resource string) (Grant, error) {
	ctx, cancel := context.WithTimeout(ctx, TokenTimeout)
	defer cancel()
	form = maps.Clone(form)
	for name, value := range hc.TokenParams {
		form.Set(name, value)
	}
	setIf(form, "resource", resource)
	endpoint := grant.Provider.Metadata.word("token_endpoint")
	reply, err := hc.post(ctx, endpoint, grant, form)
	if err != nil {
		return Grant{}, err
	}
	token, err := readToken(reply, Redact(endpoint), form)
	if err != nil {
		return Grant{}, err
	}
	// What a refresh leaves out still holds, except for the old token's lifetime.
	for name, old := range grant.Reply {
		blank := (name == "refresh_token" || name == "scope") && len(token.List(name)) == 0
		if name != "expires_in" && (token[name] == nil || blank) {
			token[name] = old
		}
	}
	grant.Reply, grant.Received = token, time.Now()
	return grant, nil
}

// post sends a form as the grant's client, exactly once. It does not use
// x/oauth2, whose refresh cannot send the resource parameter that MCP requires.
// That library also fails on replies that real providers send, and cannot revoke.
func (hc *HTTPClient) post(ctx context.Context, endpoint string, grant Grant, form url.Values) (Reply, error) {
	client := grant.Client
	switch client.AuthMethod {
	case AuthPost:
		setIf(form, "client_secret", client.Secret)
	case AuthJWT:
		assertion, err := client.assertion(grant.Provider.CallbackIssuer())
		if err != nil {
			return Reply{}, err
		}
		form.Set("client_assertion_type", AssertionType)
		form.Set("client_assertion", assertion)
	}
	if client.AuthMethod != AuthBasic {
		form.Set("client_id", client.ID)
	}
	req, err := newRequest(ctx, http.MethodPost, endpoint, "application/x-www-form-urlencoded", form.Encode())
	if err != nil {
		return Reply{}, err
	}
	if client.AuthMethod == AuthBasic {
		req.SetBasicAuth(basicEscaper.Replace(client.ID), basicEscaper.Replace(client.Secret))
	}
	return hc.do(req)
}

// RFC 6749 form-encodes Basic credentials, but some providers do not decode
// them. Escaping only what a decoder would misread suits both where it can.
var basicEscaper = strings.NewReplacer("%", "%25", "+", "%2B", ":", "%3A")

func setIf(form url.Values, name, value string) {
	if value != "" {
		form.Set(name, value)
	}
}

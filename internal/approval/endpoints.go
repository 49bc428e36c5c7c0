package approval

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// ServeRegister is dynamic client registration (RFC 7591).
func (s *Service) ServeRegister(w http.ResponseWriter, r *http.Request) {
	s.serve(w, r, http.StatusCreated, register)
}

// ServeToken redeems a code or a refresh token.
func (s *Service) ServeToken(w http.ResponseWriter, r *http.Request) {
	s.serve(w, r, http.StatusOK, s.redeem)
}

// ServeRevoke ends the approval behind a token (RFC 7009). An unknown token is no error.
func (s *Service) ServeRevoke(w http.ResponseWriter, r *http.Request) {
	s.serve(w, r, http.StatusOK, s.revoke)
}

// serve writes an endpoint's result, or its error in OAuth's form.
func (s *Service) serve(w http.ResponseWriter, r *http.Request, status int, endpoint func(*http.Request) (any, error)) {
	reply, err := endpoint(r)
	if err == nil {
		pages.WriteJSON(w, status, reply)
		return
	}
	// Anyone can cause a refusal here, so refusals are not audited.
	p := problem.Explain(err)
	e, ok := errors.AsType[*authserver.Error](err)
	if !ok { // not the client's fault, so it must keep its tokens
		p = s.Log.Report(err, telemetry.Subject{})
		e = authserver.Errorf(authserver.Unavailable, "%s", p.Message)
	}
	p.SetRetryAfter(w)
	if _, _, basic := r.BasicAuth(); basic && e.Code == authserver.InvalidClient {
		w.Header().Set("WWW-Authenticate", `Basic realm="clients"`)
	}
	pages.WriteJSON(w, e.Status(), e)
}

func register(r *http.Request) (any, error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, authserver.Errorf("invalid_client_metadata", "the request is over the limit of 64 KiB")
	}
	return authserver.Register(body)
}

func readClientForm(r *http.Request) (url.Values, authserver.Credentials, error) {
	body, err := io.ReadAll(r.Body)
	form, unreadable := authserver.ReadParams(body)
	if err != nil || unreadable != nil || len(form) == 0 {
		return nil, authserver.Credentials{}, authserver.Errorf(authserver.InvalidRequest, "send a form (application/x-www-form-urlencoded) of at most 64 KiB, with no parameter repeated")
	}
	if err := authserver.Unambiguous(form); err != nil {
		return nil, authserver.Credentials{}, err
	}
	client, err := authserver.ReadCredentials(r, form)
	return form, client, err
}

func (s *Service) redeem(r *http.Request) (any, error) {
	ctx := r.Context()
	form, client, err := readClientForm(r)
	if err != nil {
		return nil, err
	}
	field, ok := map[string]string{"authorization_code": "code", "refresh_token": "refresh_token"}[form.Get("grant_type")]
	if !ok {
		return nil, authserver.Errorf("unsupported_grant_type", "grant_type must be authorization_code or refresh_token")
	}
	p, err := s.lookUp(ctx, form.Get(field), client)
	if err != nil {
		return nil, err
	}
	c, err := s.approvedConnection(p, form.Get("resource"))
	if err != nil {
		return nil, err
	}
	if seen := &p.approval.Snapshot; !seen.Vouched && !s.SignIn.Believes(ctx, s.Rules[c.Server.Name], seen) {
		return nil, authserver.Errorf(authserver.InvalidGrant, "the approval may rest on a header that no longer counts; authorize again")
	}
	var next string
	if field == "code" {
		next, err = s.redeemCode(ctx, p, form.Get("code_verifier"), form.Get("redirect_uri"))
	} else {
		next, err = s.refresh(ctx, p, c)
	}
	if errors.Is(err, authserver.ErrReuse) {
		err = cmp.Or(s.endApproval(context.WithoutCancel(ctx), p, "reuse of a spent code or token"), err)
	}
	if err != nil {
		return nil, err
	}
	return map[string]any{
		"access_token": s.issue(p, c.Target, len(client.ClientID)+len(next)), "token_type": "Bearer", "expires_in": int(s.TokenLifetime.Seconds()),
		"refresh_token": next, "scope": gatewayScope,
	}, nil
}

func (s *Service) revoke(r *http.Request) (any, error) {
	ctx := r.Context()
	form, client, err := readClientForm(r)
	if err != nil {
		return nil, err
	}
	text := form.Get("token")
	if text == "" {
		return nil, authserver.Errorf(authserver.InvalidRequest, "token is missing")
	}
	if token := s.open(text); token != nil { // go on with its approval's refresh token, which names the client
		p, _, err := s.readPerson(ctx, token.holder, record.Recheck)
		if err != nil {
			return nil, err
		}
		if a := p.Approval(token.Approval); a != nil {
			text = a.Ticket(token.holder.String())
		}
	}
	p, err := s.lookUp(ctx, text, client)
	if err == nil {
		err = s.endApproval(ctx, p, "the client")
	}
	if errors.Is(err, authserver.ErrUnknownTicket) {
		err = nil
	}
	return struct{}{}, err
}

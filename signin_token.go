package mcpoauth

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
)

// oauthEndpoint writes the result of an endpoint that clients call, or its error in OAuth's form.
func (h *Handler) oauthEndpoint(status int, serve func(*http.Request) (any, error)) func(http.ResponseWriter, *http.Request) {
	return func(w http.ResponseWriter, r *http.Request) {
		reply, err := serve(r)
		if err == nil {
			writeJSON(w, status, reply)
			return
		}
		// Anyone can cause a refusal here, so none is audited; a reuse is, as a revocation.
		p := explain(err)
		e, ok := errors.AsType[*authserver.Error](err)
		if !ok { // not the client's fault, so it must keep its tokens
			p = h.report(err, identity{}, target{})
			e = authserver.Errorf(authserver.Unavailable, "%s", p.message)
		}
		p.setRetryAfter(w)
		if _, _, basic := r.BasicAuth(); basic && e.Code == authserver.InvalidClient {
			w.Header().Set("WWW-Authenticate", `Basic realm="clients"`)
		}
		writeJSON(w, e.Status(), e)
	}
}

func (h *Handler) register(r *http.Request) (any, error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, authserver.Errorf("invalid_client_metadata", "the request is over the limit of 64 KiB")
	}
	return authserver.Register(body)
}

func readClientForm(r *http.Request) (url.Values, authserver.Credentials, error) {
	if r.ParseForm() != nil || len(r.PostForm) == 0 {
		return nil, authserver.Credentials{}, authserver.Errorf(authserver.InvalidRequest, "send a form (application/x-www-form-urlencoded) of at most 64 KiB")
	}
	if err := authserver.Unambiguous(r.PostForm); err != nil {
		return nil, authserver.Credentials{}, err
	}
	client, err := authserver.ReadCredentials(r, r.PostForm)
	return r.PostForm, client, err
}

// presented is a genuine ticket with its approval.
type presented struct {
	authserver.Ticket
	owner    ownerID
	who      identity
	approval *approval
	mark     mark // from before the approval was read
}

// lookUpTicket finds the approval behind a code or refresh token, for its own client only.
func (h *Handler) lookUpTicket(ctx context.Context, text string, client authserver.Credentials) (p presented, err error) {
	var ok bool
	p.Ticket, _ = authserver.ParseTicket(text)
	if p.owner, ok = parseHash(p.Holder); !ok {
		return p, authserver.ErrUnknownTicket
	}
	if p.mark, err = h.store.markFor(ctx, p.owner); err != nil {
		return p, err
	}
	r, err := h.store.read(ctx, h.personID(p.owner))
	if err != nil {
		return p, err
	}
	if p.who, p.approval = r.Person.identity, r.Person.approval(p.BookID); p.approval == nil || !p.approval.Issued(p.Ticket) {
		return p, authserver.ErrUnknownTicket
	}
	return p, h.AuthorizationServer.clients.Authenticate(background(), client, &p.approval.TicketBook, h.base, h.url("token"), h.url("revoke"))
}

// token redeems a code or a refresh token.
func (h *Handler) token(r *http.Request) (any, error) {
	ctx := r.Context()
	form, client, err := readClientForm(r)
	if err != nil {
		return nil, err
	}
	grantType := form.Get("grant_type")
	field, ok := map[string]string{"authorization_code": "code", "refresh_token": "refresh_token"}[grantType]
	if !ok {
		return nil, authserver.Errorf("unsupported_grant_type", "grant_type must be authorization_code or refresh_token")
	}
	p, err := h.lookUpTicket(ctx, form.Get(field), client)
	if err != nil {
		return nil, err
	}
	t, ok := h.target(p.approval.Connection)
	if !ok || h.connection(p.who, t).id.String() != p.approval.Session {
		return nil, authserver.Errorf(authserver.InvalidGrant, "the server is no longer configured as it was at the approval")
	}
	if resource := form.Get("resource"); !h.vagueResource(resource) {
		if asked, err := h.resourceTarget(resource); err != nil || asked != t {
			return nil, authserver.Errorf(authserver.InvalidTarget, "the grant is for %s", h.mcpURL(t))
		}
	}
	if field == "refresh_token" {
		if err := h.checkStillUseful(ctx, p, t); err != nil {
			return nil, err
		}
	}

	a, err := h.spend(ctx, p, func(a *approval) error {
		if field == "code" {
			return a.Redeem(p.Ticket, form.Get("code_verifier"), form.Get("redirect_uri"))
		}
		return a.Refresh(p.Ticket)
	})
	if errors.Is(err, authserver.ErrReuse) {
		if err := h.endApproval(context.WithoutCancel(ctx), p.owner, p.BookID, "reuse of a spent code or token"); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, err
	}
	lifetime := time.Duration(h.AuthorizationServer.TokenLifetime)
	return map[string]any{
		"access_token": h.issuePass(p, t, lifetime), "token_type": "Bearer", "expires_in": int(lifetime.Seconds()),
		"refresh_token": a.Ticket(p.Holder), "scope": gatewayScope,
	}, nil
}

// spend saves a rotation in two steps. A first save that fails may still land,
// and the client, told to retry, must not then be taken for a thief.
func (h *Handler) spend(ctx context.Context, p presented, rotate func(*approval) error) (a *approval, err error) {
	o, _, err := h.store.own(ctx, h.personID(p.owner), func(r *record) error {
		if a = r.Person.approval(p.BookID); a == nil {
			return authserver.ErrUnknownTicket
		}
		before := a.Rotated
		if err := rotate(a); err != nil || a.Rotated.Equal(before) {
			return cmp.Or(err, errNoChange)
		}
		a.Unsent = true
		return nil
	})
	if errors.Is(err, errNoChange) {
		return a, nil
	}
	if err == nil {
		err = o.save()
	}
	if err != nil {
		return nil, err
	}
	a.Unsent = false
	_ = o.release() // the reply goes out either way
	return a, nil
}

// checkStillUseful fails a refresh when only a new authorization can mend the connection.
func (h *Handler) checkStillUseful(ctx context.Context, p presented, t target) error {
	c, a := h.connection(p.who, t), p.approval
	stale := !h.signInSuffices(p.who, &a.Seen, t.server)
	if !stale && (a.NeedsGrant || a.StaleLogin != nil) {
		r, err := h.store.read(ctx, c.id)
		if err != nil {
			return err
		}
		ses := &r.Session
		stale = c.canMend(ses) && (t.server.status(ses) != connected || a.StaleLogin != nil && *a.StaleLogin == ses.LoginID)
	}
	if stale {
		return authserver.Errorf(authserver.InvalidGrant, "%s needs a new sign-in; authorize again", t.name())
	}
	return nil
}

// revoke ends the approval behind a token (RFC 7009). An unknown token is no error.
func (h *Handler) revoke(r *http.Request) (any, error) {
	ctx := r.Context()
	form, client, err := readClientForm(r)
	if err != nil {
		return nil, err
	}
	text := form.Get("token")
	if text == "" {
		return nil, authserver.Errorf(authserver.InvalidRequest, "token is missing")
	}
	if pass := h.openPass(text); pass != nil {
		r, err := h.store.read(ctx, h.personID(pass.owner))
		if err != nil {
			return nil, err
		}
		if a := r.Person.approval(pass.Approval); a != nil {
			text = a.Ticket(pass.owner.String())
		}
	}
	p, err := h.lookUpTicket(ctx, text, client)
	if err == nil {
		err = h.endApproval(ctx, p.owner, p.BookID, "the client")
	}
	if errors.Is(err, authserver.ErrUnknownTicket) {
		err = nil
	}
	return struct{}{}, err
}

func (h *Handler) endApproval(ctx context.Context, owner ownerID, id, by string) error {
	return h.endApprovals(ctx, owner, by, func(a *approval) bool { return a.ID == id })
}

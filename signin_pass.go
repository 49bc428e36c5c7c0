package mcpoauth

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// pass is the content of a gateway token: one person, one connection, a short time.
type pass struct {
	identity
	Session  []byte    `json:"session"` // the name of its record
	Shared   bool      `json:"shared,omitempty"`
	Approval string    `json:"approval"`
	Expires  int64     `json:"expires"` // Unix milliseconds
	Seen     *evidence `json:"seen,omitempty"`

	// Shard is the bell's value at issue. While it stands, nothing in the
	// shard has been revoked, and no node needs to look the approval up.
	Shard string `json:"shard"`

	owner    ownerID
	sealedBy seal.KeyID
	mark     atomic.Pointer[mark]
}

const passPrefix = "mcpa_"

func (p *pass) lapsed() bool { return time.Now().UnixMilli() >= p.Expires }

func (p *pass) isFor(t target) bool {
	name := t.sessionName()
	return bytes.Equal(p.Session, name[:]) && p.Shared != t.server.personal()
}

func (p *pass) evidence() *evidence {
	if p == nil {
		return nil
	}
	return p.Seen
}

func (h *Handler) issuePass(p presented, t target, lifetime time.Duration) string {
	session := t.sessionName()
	content := &pass{identity: p.who, Session: session[:], Shared: !t.server.personal(), Approval: p.BookID, Expires: time.Now().Add(lifetime).UnixMilli(), Shard: p.mark.shard}
	if t.server.access.matchers != nil {
		content.Seen = &p.approval.Seen
	}
	return passPrefix + h.store.keys.SealText(passPrefix+h.base, content)
}

// cachedPass is openPass, with each token decrypted once.
func (h *Handler) cachedPass(token string) *pass {
	p, ok := h.store.passes.Peek(token)
	if ok && h.store.keys.Has(p.sealedBy) {
		return p
	}
	if p = h.openPass(token); p != nil && !p.lapsed() {
		remember(h.store.passes, token, p)
	}
	return p
}

// openPass returns nil for a token that this gateway did not issue.
func (h *Handler) openPass(token string) *pass {
	p := new(pass)
	var err error
	if p.sealedBy, err = h.store.keys.OpenText(passPrefix+h.base, strings.TrimPrefix(token, passPrefix), p); err != nil {
		return nil
	}
	p.owner = p.identity.owner()
	p.mark.Store(&mark{p.Shard, time.UnixMilli(p.Expires)})
	return p
}

// stillApproved reads storage only after a disconnect or revocation in the person's shard.
func (h *Handler) stillApproved(ctx context.Context, p *pass, now time.Time) (bool, error) {
	if holds, err := h.store.holds(ctx, p.owner, *p.mark.Load(), now); holds || err != nil {
		return holds, err
	}
	mark, err := h.store.markFor(ctx, p.owner)
	if err != nil {
		return false, err
	}
	r, err := h.store.read(ctx, h.personID(p.owner))
	if err != nil || r.Person.approval(p.Approval) == nil {
		return false, err
	}
	p.mark.Store(&mark)
	return true, nil
}

// signInSuffices reports whether an earlier sign-in established all that the
// config now asks. Tokens and refreshes must agree on this, or a client would
// go round between them.
func (h *Handler) signInSuffices(who identity, seen *evidence, s *Server) bool {
	return (who.Tenant != "") == (h.Tenant != "") && seen.covers(s)
}

// identifyCaller finds out who is behind an MCP request. If done, the handlers
// in authenticate have answered it, or err is theirs.
func (x *exchange) identifyCaller() (done bool, err error) {
	if x.AuthorizationServer == nil {
		if passed, err := x.authenticate(x.w, x.r); !passed {
			return true, err
		}
		x.who, err = x.identify(x.r)
		return false, err
	}
	scheme, token, _ := strings.Cut(first(x.r.Header["Authorization"]), " ")
	if token = strings.TrimSpace(token); strings.HasPrefix(token, passPrefix) && strings.EqualFold(scheme, "Bearer") {
		return false, x.takePass(token)
	}

	// A refusal from authenticate is meant for browsers; a client needs the challenge.
	muted := &mutedWriter{}
	passed, err := x.authenticate(muted, x.r)
	if passed {
		maps.Copy(x.w.Header(), muted.header)
		if x.who, err = x.identify(x.r); err == nil {
			return false, nil
		}
	} else if e, ok := errors.AsType[caddyhttp.HandlerError](err); err != nil && (!ok || e.StatusCode/100 != 4) {
		return true, err
	} else if status := max(muted.status, e.StatusCode); status >= 500 || status == http.StatusTooManyRequests {
		return false, unavailable(time.Second, "The gateway's sign-in is unavailable (status %d). Try again shortly.", status)
	}
	x.challenge("")
	for _, other := range muted.header.Values("WWW-Authenticate") {
		x.w.Header().Add("WWW-Authenticate", other)
	}
	return false, refusal(http.StatusUnauthorized, "Sign in to the gateway. An MCP client that supports OAuth does so by itself.")
}

func (x *exchange) takePass(token string) error {
	now := time.Now()
	p := x.cachedPass(token)
	valid := p != nil && now.UnixMilli() < p.Expires && p.isFor(x.target) && x.signInSuffices(p.identity, p.Seen, x.server)
	if valid {
		var err error
		if valid, err = x.stillApproved(x.r.Context(), p, now); err != nil {
			return err
		}
	}
	if !valid {
		x.challenge("invalid_token")
		return refusal(http.StatusUnauthorized, "The gateway token has expired, was revoked, or is for another server.")
	}
	x.who, x.pass = p.identity, p
	return nil
}

// mutedWriter keeps a handler's status and headers, and drops its body.
type mutedWriter struct {
	header http.Header
	status int
}

func (w *mutedWriter) Header() http.Header {
	if w.header == nil {
		w.header = http.Header{}
	}
	return w.header
}

func (w *mutedWriter) WriteHeader(status int)      { w.status = status }
func (w *mutedWriter) Write(p []byte) (int, error) { return len(p), nil }
func (w *mutedWriter) Flush()                      {}

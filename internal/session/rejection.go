package session

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// A server that rejects a token has spoken of one request. The first answer is a
// refresh. If no better token can be had, the token is tried on other requests,
// and only if it fails there too does the session want a login.

// Rejection is a server's refusal of a request's token.
type Rejection struct {
	Challenge    oauth.Challenge // kept for the next login; it never reaches the caller
	Method, Tool string          // of the MCP request, if it has them
	Header       http.Header     // that was sent with it
	Call         bool            // the request is one whose error a person gets to see
	SignedIn     bool            // the caller has a gateway token
}

// kind stands for the requests that the server is likely to treat alike.
func (r Rejection) kind() string { return seal.Digest(r.Method + " " + r.Tool) }

// Futile is a pause after a refresh that has not helped. While it lasts, a
// rejection leads to a refresh only if the token itself seems to be at fault.
type Futile struct {
	Backoff
	Kinds   []string `json:"kinds,omitempty"`    // of the request behind each such refresh
	TokenID string   `json:"token_id,omitempty"` // that the last one got
}

// count notes a further refresh in vain, and reports whether that is news.
func (f *Futile) count(tokenID, kind string) bool {
	if !f.Active() || f.TokenID == tokenID || len(f.Kinds) >= maxFutile {
		return false
	}
	f.Kinds, f.TokenID = append(f.Kinds, kind), tokenID
	return true
}

const (
	rejectionPause = 5 * time.Second
	acquitPatience = time.Second // the longest that a reply waits for the end of a suspicion
	maxFutile      = 3           // refreshes in one pause
)

// keptToken is the error for a rejected token that is not replaced.
type keptToken struct{ futile []string }

func (*keptToken) Error() string { return "the rejected token is the best that there is" }

// checkRejected returns a keptToken if the session's token cannot be replaced, or should not be yet.
func (c Connection) checkRejected(ses *Session, renewable bool, why reason) error {
	spared := ses.Futile.under(c.Server).Active() && (why == requestRejected || len(ses.Futile.Kinds) >= maxFutile)
	if !renewable || spared || ses.Rejecting.under(c.Server).Active() {
		return &keptToken{ses.Futile.Kinds}
	}
	return nil
}

// Replace returns the credential to try after the server has rejected one: a
// token that another node has stored meanwhile, or else a refreshed one.
func (c Connection) Replace(ctx context.Context, rejected *Credential, r Rejection) (*Credential, error) {
	since := time.Now()
	next, err := c.renew(ctx, rejected, requestRejected, since)
	if kept, ok := errors.AsType[*keptToken](err); ok {
		standing := c.standing(ctx, rejected, r)
		if standing == upstream.Rejected || standing == upstream.Unclear && !slices.Contains(kept.futile, r.kind()) {
			next, err = c.renew(ctx, rejected, tokenRejected, since)
		}
		if errors.As(err, &kept) {
			if standing == upstream.Unclear && r.Call && !rejected.renewable && ctx.Err() == nil { // no provider can be asked, and nothing speaks for the token
				standing = upstream.Rejected
			}
			return nil, c.conclude(ctx, rejected, r, standing)
		}
	}
	// A failed refresh that has left the grant standing need not stop a client whose token is good.
	p, _ := errors.AsType[*problem.Problem](err)
	outage := p != nil && p.Status == http.StatusServiceUnavailable
	if (outage && !r.Call || errors.Is(err, errNotRenewed)) && c.standing(ctx, rejected, r) == upstream.Taken {
		return nil, c.conclude(ctx, rejected, r, upstream.Taken)
	}
	if err != nil && problem.Explain(err).Remedy == problem.NewLogin {
		c.noteRejection(ctx, rejected, r, func(ses *Session) bool {
			return ses.Challenge == nil || time.Since(ses.Rejected) >= rejectionPause
		})
	}
	return next, err
}

// GiveUp returns the error for a request that the server has rejected with a new token too.
func (c Connection) GiveUp(ctx context.Context, rejected *Credential, r Rejection) error {
	var first bool
	c.noteRejection(ctx, rejected, r, func(ses *Session) bool {
		pause := ses.Futile.under(c.Server)
		if first = !pause.Recent(); pause.Active() {
			return false
		}
		ses.Futile = Futile{pause.next(rejectionPause).at(c.Server), []string{r.kind()}, rejected.tokenID}
		return true
	})
	if first && r.Call && !r.SignedIn { // the link serves such a caller either way, so one mishap is not worth the trials
		return c.refusal(rejected, upstream.Unclear)
	}
	standing := c.standing(ctx, rejected, r)
	if standing != upstream.Taken { // else the refresh may have done some good
		c.noteRejection(ctx, rejected, r, func(ses *Session) bool { return ses.Futile.count(rejected.tokenID, r.kind()) })
	}
	return c.conclude(ctx, rejected, r, standing)
}

// unclearUntil spares trials that have just shown nothing, while the same kind of request is rejected again.
type unclearUntil time.Time

func (t unclearUntil) Expired() bool { return time.Now().After(time.Time(t)) }

// standing tries the token on other requests, once for all who ask at the same time.
func (c Connection) standing(ctx context.Context, cred *Credential, r Rejection) upstream.Standing {
	memory, key := c.manager.Memory, fmt.Sprint(c.ID, cred.tokenID, r.kind())
	if !memory.unclear.Get(key).Expired() {
		return upstream.Unclear
	}
	standing, err := memory.trials.Run(ctx, key, func() (upstream.Standing, error) {
		return c.Server.TryToken(context.WithoutCancel(ctx), cred.Authorize, r.Method, r.Header), nil
	})
	if standing == upstream.Unclear && err == nil { // a caller who has left learns nothing
		memory.unclear.Put(key, unclearUntil(time.Now().Add(rejectionPause)))
	}
	return standing
}

// conclude stores what the trials have shown, and returns the error for the request.
func (c Connection) conclude(ctx context.Context, cred *Credential, r Rejection, standing upstream.Standing) error {
	switch standing {
	case upstream.Taken:
		c.acquit(cred)
	case upstream.Rejected:
		c.suspect(ctx, cred, r)
	}
	return c.refusal(cred, standing)
}

// suspect has the session want a login, and stops rejections from causing refreshes for a while.
func (c Connection) suspect(ctx context.Context, cred *Credential, r Rejection) {
	var news bool
	c.noteRejection(ctx, cred, r, func(ses *Session) bool {
		pause := ses.Rejecting.under(c.Server)
		if news = ses.TokenID == cred.tokenID && !pause.Active(); news {
			ses.Rejecting = pause.next(rejectionPause).at(c.Server)
		}
		return news
	})
	if news { // every node has to know, since a success on any of them ends the suspicion
		_ = record.Invalidate(ctx, c.manager.Store, c.ID.Holder) // without it they know within ten minutes
	}
}

// noteRejection applies an edit, which reports whether it has changed anything,
// and with it keeps the challenge. It leaves a later login alone.
func (c Connection) noteRejection(ctx context.Context, cred *Credential, r Rejection, edit func(*Session) bool) {
	_, _ = c.change(ctx, func(ses *Session) error { // the caller is refused either way
		if ses.TokenID == "" || ses.LoginID != cred.loginID || !edit(ses) {
			return record.ErrNoChange
		}
		ses.Rejected, ses.Challenge = time.Now(), &r.Challenge
		return nil
	})
}

// Served notes that a request with cred has succeeded, which ends a suspicion. Many
// servers take a handshake or a ping with any token, so after those the trials decide.
func (c Connection) Served(ctx context.Context, cred *Credential, body []byte) {
	if !cred.suspected.Load() {
		return
	}
	method := mcpwire.Peek(body).Method
	proves := !slices.Contains([]string{"ping", "initialize", "server/discover"}, method) && !strings.HasPrefix(method, "notifications/")
	if proves || c.standing(ctx, cred, Rejection{Method: method}) == upstream.Taken {
		c.acquit(cred)
	}
}

// acquit ends a suspicion that the server rejects the session's tokens, now that
// it has taken cred. Without a suspicion it costs nothing.
func (c Connection) acquit(cred *Credential) {
	if cred.suspected.Load() && !c.manager.Tasks.Exiting() && cred.suspected.CompareAndSwap(true, false) {
		c.clearSuspicion(cred)
	}
}

func (c Connection) clearSuspicion(cred *Credential) {
	ctx, cancel := context.WithTimeout(context.Background(), acquitPatience)
	defer cancel()
	c.manager.Tasks.Begin()
	_, _ = task.Run(ctx, func() (Session, error) {
		defer c.manager.Tasks.End()
		ses, err := c.change(context.Background(), func(ses *Session) error {
			if ses.LoginID != cred.loginID || !ses.Rejecting.Recent() {
				return record.ErrNoChange
			}
			ses.Rejecting = Backoff{}
			return nil
		})
		if errors.Is(err, record.ErrStorage) {
			time.AfterFunc(rejectionPause, func() { cred.suspected.Store(true) }) // so that a later success tries again
		}
		return ses, err
	})
}

// refusal is what the caller is told of a token's standing.
func (c Connection) refusal(cred *Credential, standing upstream.Standing) error {
	const advice = "If connecting again does not help, the operator should check `scopes`, `resource` and `authorize_params` (some providers need an audience)."
	var p *problem.Problem
	switch {
	case standing == upstream.Taken:
		p = problem.Forbidden("%s refuses this request, although it takes the same token for others. The connection is in order.", c.Name())
	case cred.renewable:
		p = problem.NeedsLogin("%s rejects even a new token. "+advice, c.Name())
	default:
		p = problem.NeedsLogin("%s rejects the token, which cannot be renewed, so it seems that your sign-in there has ended.", c.Name())
	}
	p.OneRequest = standing != upstream.Rejected
	return p
}

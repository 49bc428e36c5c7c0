package mcpoauth

import (
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// refuse answers in the server's place, in a form that the caller's protocol
// revision understands and cannot take for the call's result.
func (x *mcpCall) refuse(err error) {
	request, requests := x.parsed(), &x.conn.Server.Requests
	if broken, ok := errors.AsType[*mcpwire.Error](err); ok {
		x.h.log.Audit("refusal", x.subject(), zap.String("reason", broken.Message), zap.String("tool", oauth.Printable(broken.Tool)))
		status := http.StatusBadRequest
		if broken.Code == mcpwire.CodeInvalidParams {
			status = x.refusalStatus()
		}
		requests.Count(http.StatusForbidden)
		x.answer(status, request.Refuse(broken))
		return
	}
	p := x.h.log.Report(err, x.subject())
	if advice := x.h.misplaced(x.r); advice != "" && (p.Remedy != problem.NoRemedy || p.Status == http.StatusUnauthorized) {
		p = new(*p) // it may be shared
		p.Message += " " + advice
	}
	if p.Remedy != problem.NoRemedy {
		requests.CountNotConnected()
		x.offerLogin(request, p)
		return
	}
	requests.Count(p.Status)
	status, e := p.Status, &mcpwire.Error{Code: mcpwire.CodeRefused, Message: p.Message}
	switch {
	case status >= 500:
		e.Code = mcpwire.CodeUnavailable
	case status == http.StatusForbidden && (x.token != nil || p.OneRequest):
		status = x.calmStatus(p.OneRequest)
	}
	p.SetRetryAfter(x.w)
	x.answer(status, request.Refuse(e))
}

// offerLogin gives the connect link, or has a client that signed in to the
// gateway authorize again, which passes through the provider.
func (x *mcpCall) offerLogin(request mcpwire.Body, p *problem.Problem) {
	server, link := x.conn.Server, x.h.catalog.ConnectURL(x.conn.Target)
	e := &mcpwire.Error{Code: mcpwire.CodeConnect, Message: p.Message + " Connect at " + link + " and try again.", Data: map[string]string{"url": link}}
	status := x.refusalStatus()
	if p.OneRequest {
		status = x.calmStatus(true)
	}
	switch {
	case !server.GrantType.NeedsLogin():
		if e = (&mcpwire.Error{Code: mcpwire.CodeUnavailable, Message: p.Message}); !p.OneRequest || request.HasCall() {
			status = http.StatusBadGateway
		}
	case server.MayManage(x.conn.Caller) != nil:
		e.Message = x.conn.Name() + " is a shared account that has to be connected. Ask someone who manages it to open " + link + " and then try again."
		if p.OneRequest {
			e.Message = x.conn.Name() + " refuses this request. If it refuses others too, ask someone who manages this shared account to open " + link + "."
		}
	case p.OneRequest:
	case x.token != nil:
		status = x.challengeAgain(p.Remedy)
	case !x.answered && x.out.url == server.Endpoint:
		if result := request.AskToOpen(x.out.body.Data, link, e.Message); result != nil {
			x.answer(http.StatusOK, result)
			return
		}
	}
	x.answer(status, request.Refuse(e))
}

// challengeAgain has the client authorize anew, unless that has just been
// tried in vain, and returns the status for the reply.
func (x *mcpCall) challengeAgain(remedy problem.Remedy) int {
	switch {
	case !x.h.approvals.BeginRepair(x.r.Context(), x.token, x.conn):
		return x.refusalStatus()
	case remedy == problem.WiderLogin:
		x.h.approvals.Challenge(x.w, x.r, approval.InsufficientScope)
		return http.StatusForbidden
	}
	x.h.approvals.Challenge(x.w, x.r, approval.InvalidToken)
	return http.StatusUnauthorized
}

// maxForbidden is how much of a server's 403 is read for its reason.
const maxForbidden = 64 << 10

// relayForbidden passes on the reason for a server's 403, under another status.
func (x *mcpCall) relayForbidden(resp *http.Response) {
	defer resp.Body.Close()
	var body io.Reader = resp.Body
	if strings.EqualFold(resp.Header.Get("Content-Encoding"), "gzip") {
		if unpacked, err := gzip.NewReader(body); err == nil {
			body = unpacked
		}
	}
	reason, _ := io.ReadAll(io.LimitReader(body, maxForbidden)) // a part of it is better than none
	e := mcpwire.ErrorIn(reason)
	if e == nil {
		e = &mcpwire.Error{Code: mcpwire.CodeRefused, Message: x.conn.Name() + " refuses this request with status 403."}
		if text := oauth.Printable(string(reason)); text != "" && utf8.Valid(reason) {
			e.Message += " It says: " + text
		}
	}
	if wait := resp.Header["Retry-After"]; wait != nil {
		x.w.Header()["Retry-After"] = wait
	}
	x.conn.Server.Requests.Count(resp.StatusCode)
	x.answer(x.calmStatus(true), x.parsed().Refuse(e))
}

// refusalStatus is the status under which the caller shows a refusal's text.
func (x *mcpCall) refusalStatus() int {
	switch {
	case x.token != nil:
		return x.calmStatus(false)
	case x.parsed().HasCall() && !x.postsToMessageURL():
		return http.StatusOK
	}
	return http.StatusForbidden
}

// calmStatus is the status for a refusal that no sign-in would mend. It is never
// 403, on which some clients sign in again, and others give up the connection.
// If only this request is refused, a notification is dropped, since clients close
// the connection when one fails.
func (x *mcpCall) calmStatus(oneRequest bool) int {
	switch request := x.parsed(); {
	case x.r.Method != http.MethodPost: // clients do without a stream, and without ending their MCP session
		return http.StatusMethodNotAllowed
	case request.HasRequest() && !x.postsToMessageURL():
		return http.StatusOK
	case oneRequest && len(request.Messages) > 0 && !slices.ContainsFunc(request.Messages, mcpwire.Message.IsRequest):
		return http.StatusAccepted
	}
	return http.StatusBadRequest
}

// postsToMessageURL is true for a client of HTTP+SSE, which ignores the body of a 200.
func (x *mcpCall) postsToMessageURL() bool { return x.r.URL.Query().Has(messageURLParam) }

func (x *mcpCall) answer(status int, reply any) {
	h := x.w.Header()
	h.Set("Cache-Control", "no-store")
	h.Set("X-Content-Type-Options", "nosniff")
	if status == http.StatusMethodNotAllowed && h["Allow"] == nil {
		h.Set("Allow", http.MethodPost)
	}
	if status == http.StatusAccepted {
		x.w.WriteHeader(status)
		return
	}
	pages.WriteJSON(x.w, status, reply)
}

package mcpoauth

import (
	"errors"
	"net/http"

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
	x.w.Header().Set("Cache-Control", "no-store")
	x.w.Header().Set("X-Content-Type-Options", "nosniff")
	if broken, ok := errors.AsType[*mcpwire.Error](err); ok {
		x.h.log.Audit("refusal", x.subject(), zap.String("reason", broken.Message), zap.String("tool", oauth.Printable(broken.Tool)))
		status := http.StatusBadRequest
		if broken.Code == mcpwire.CodeInvalidParams {
			status = x.refusalStatus()
		}
		requests.Count(http.StatusForbidden)
		pages.WriteJSON(x.w, status, request.Refuse(broken))
		return
	}
	p := x.h.log.Report(err, x.subject())
	if p.Remedy != problem.NoRemedy {
		requests.CountNotConnected()
		x.offerLogin(request, p)
		return
	}
	requests.Count(p.Status)
	e := &mcpwire.Error{Code: mcpwire.CodeRefused, Message: p.Message}
	if p.Status >= 500 {
		e.Code = mcpwire.CodeUnavailable
	}
	p.SetRetryAfter(x.w)
	pages.WriteJSON(x.w, p.Status, request.Refuse(e))
}

// offerLogin gives the connect link, or has a client that signed in to the
// gateway authorize again, which passes through the provider.
func (x *mcpCall) offerLogin(request mcpwire.Body, p *problem.Problem) {
	server, link := x.conn.Server, x.h.catalog.ConnectURL(x.conn.Target)
	e := &mcpwire.Error{Code: mcpwire.CodeConnect, Message: p.Message + " Connect at " + link + " and try again.", Data: map[string]string{"url": link}}
	status := x.refusalStatus()
	switch {
	case !server.GrantType.NeedsLogin():
		e, status = &mcpwire.Error{Code: mcpwire.CodeUnavailable, Message: p.Message}, http.StatusBadGateway
	case server.MayManage(x.conn.Caller) != nil:
		e.Message = x.conn.Name() + " is a shared account that has to be connected. Ask someone who manages it to open " + link + " and then try again."
	case x.token != nil:
		status = x.challengeAgain(p.Remedy)
	case !x.answered && x.out.url == server.Endpoint:
		if result := request.AskToOpen(x.out.body.Data, link, e.Message); result != nil {
			pages.WriteJSON(x.w, http.StatusOK, result)
			return
		}
	}
	pages.WriteJSON(x.w, status, request.Refuse(e))
}

// challengeAgain has the client authorize anew, unless that has just been
// tried in vain, and returns the status for the reply.
func (x *mcpCall) challengeAgain(remedy problem.Remedy) int {
	switch {
	case !x.h.approvals.BeginRepair(x.r.Context(), x.token, x.conn):
		return x.parsed().RefusalStatus()
	case remedy == problem.WiderLogin:
		x.h.approvals.Challenge(x.w, x.r, approval.InsufficientScope)
		return http.StatusForbidden
	}
	x.h.approvals.Challenge(x.w, x.r, approval.InvalidToken)
	return http.StatusUnauthorized
}

func (x *mcpCall) refusalStatus() int {
	if x.r.URL.Query().Has(messageURLParam) {
		return http.StatusForbidden // an HTTP+SSE client ignores the body of a 200
	}
	return x.parsed().RefusalStatus()
}

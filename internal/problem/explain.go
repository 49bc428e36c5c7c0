package problem

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// statusCallerLeft is what access logs show, by custom, for a caller who hung up.
const statusCallerLeft = 499

// Explain turns any error into words that are safe to show. The result may be
// shared between callers, so it must not be changed.
func Explain(err error) *Problem {
	if p, ok := errors.AsType[*Problem](err); ok {
		return p
	}
	var p *Problem
	provider, fromProvider := errors.AsType[*oauth.Error](err)
	client, fromClient := errors.AsType[*authserver.Error](err)
	switch {
	case errors.Is(err, context.Canceled):
		return New(statusCallerLeft, "The request was cancelled.")
	case errors.Is(err, record.ErrEnded):
		return New(http.StatusGone, "The connection was disconnected meanwhile. Connect again if you still want it.")
	case errors.Is(err, record.ErrBusy), errors.Is(err, record.ErrFenced):
		p = Unavailable(time.Second, "Another request is still working on this connection. Try again.")
	case errors.Is(err, record.ErrStorage):
		p = Unavailable(time.Second, "The gateway's storage is unavailable. Nobody has been signed out; try again shortly.")
	case errors.Is(err, record.ErrNewer):
		p = Unavailable(time.Second, "A later version of the gateway stored your data, and this node must not change it. Nothing is lost; try again, or ask the operator to upgrade every node.")
	case errors.Is(err, seal.ErrUnreadable):
		p = New(http.StatusInternalServerError, "The gateway has kept your data, but %v. %s", err, waysOn(err))
	case fromProvider && provider.Kind == oauth.Outage:
		p = Unavailable(5*time.Second, "The provider is unavailable: %v. Try again shortly.", err)
	case fromProvider && provider.Kind == oauth.NoLogin:
		return New(http.StatusBadRequest, "%v. Use the MCP URL as it is.", err)
	case fromProvider:
		p = New(http.StatusBadGateway, "Signing in cannot work until the gateway's operator resolves this: %v.", err)
	case fromClient && client.Code == authserver.Unavailable:
		p = Unavailable(10*time.Second, "The client cannot be checked: %v.", err)
	case fromClient:
		p = New(http.StatusBadRequest, "The client's request is refused (%s): %v.", client.Code, err)
		p.Audited = true
		return p
	default:
		p = New(http.StatusInternalServerError, "The gateway failed. Its log has the cause.")
	}
	p.Cause = err
	return p
}

// waysOn says what can be done about a record that cannot be opened.
func waysOn(err error) string {
	const prune = "ask the operator to run `caddy mcp-oauth prune --unreadable`, which deletes all such records"
	unopened := new(record.Unopened)
	errors.As(err, &unopened)
	keep, afresh := "To get it back, ask the operator for a backup.", prune
	if unopened.KeyMissing {
		keep = "To get it back, ask the operator to restore the key."
	}
	if unopened.ClearAt != "" {
		afresh = "disconnect it at " + unopened.ClearAt + " and connect again, or if it is not listed there, " + prune
	}
	return keep + " To start afresh, " + afresh + "."
}

package admin

import (
	"context"
	"net/http"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// disconnect ends one connection, as its holder could, and what is left under
// its name from earlier configs.
func (a *call) disconnect() error {
	who, err := a.who()
	if err != nil {
		return err
	}
	server, account := strings.ToLower(a.params.Get("server")), strings.ToLower(a.params.Get("account"))
	if account == "" {
		server, account, _ = strings.Cut(server, "@")
	}
	if server == "" {
		return problem.New(http.StatusBadRequest, "server is required")
	}
	patience, err := a.searchPatience()
	if err != nil {
		return err
	}
	ctx, t := a.r.Context(), newTally()
	unmet := problem.New(http.StatusNotFound, "found no server %q with such an account", server)
	for _, g := range a.gateways {
		target, ok := g.Catalog.Find(strings.TrimSuffix(server+"@"+account, "@"))
		if ok && target.Server.Shared() == (who.Actor == "") {
			unmet = nil
			g.disconnect(ctx, g.Sessions.Connection(who, target), t)
		} else if ok && unmet != nil {
			unmet = problem.New(http.StatusBadRequest, "give an actor for a personal server, and none for a shared or machine account")
		}
	}
	endEarlier := func(v vault, e entry) {
		if _, configured := v.connection(e); !configured && e.session.Server == server && e.session.Account == account {
			e.end(ctx, t)
		}
	}
	switch {
	case unmet == nil:
		a.searchForMore(who.HolderID(), patience, t, endEarlier)
	case patience == 0:
		unmet.Message += "; earlier configs' records were not looked for, as search is 0"
	default: // only a listing can find it
		a.eachOf(who.HolderID(), t, endEarlier)
	}
	if unmet != nil && len(t.counts) == 0 {
		return unmet
	}
	return a.finish(t.orNotFound())
}

func (g *Gateway) disconnect(ctx context.Context, c session.Connection, t *tally) {
	e, err := g.open(ctx, c.ID)
	if !t.ok(err) || !e.everStored() {
		return
	}
	outcome, err := c.Disconnect(ctx, byOperator)
	switch {
	case !t.ok(err):
	case e.unreadable != nil && !e.opened(): // its tokens could not be revoked
		t.add(unreadableDeleted)
	case e.Stored || outcome != session.NothingToRevoke:
		t.addDisconnect(outcome)
	}
}

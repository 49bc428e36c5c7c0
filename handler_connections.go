package mcpoauth

import (
	"net/http"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

const noticeNotRevoked = "revocation_failed"

// showConnections serves the connections page, or its JSON form.
func (v *visit) showConnections() error {
	page := pages.Connections{Actor: v.who.Actor, Tenant: v.who.Tenant, ClientsSignIn: v.h.approvals != nil}
	if v.r.URL.Query().Get("notice") == noticeNotRevoked {
		page.Notice = "Disconnected here, but the provider did not confirm the revocation. You can also remove this gateway in your account's settings there."
	}
	asJSON := accepts(v.r, "application/json")
	// On the page, a record that cannot be read must not hide the button that clears it.
	fatal := func(err error) bool { return err != nil && (asJSON || !record.Unreadable(err)) }
	p, err := person.Part.Read(v.r.Context(), v.h.store, person.ID(v.who.HolderID(), v.h.catalog.PublicURL))
	if fatal(err) {
		return err
	} else if err != nil {
		page.Notice = "Your further accounts and approved clients cannot be shown. " + problem.Explain(err).Message
	}
	targets := v.allowedTargets(p.Accounts)
	page.Connections = make([]pages.Connection, len(targets))
	reads, ctx := errgroup.WithContext(v.r.Context())
	reads.SetLimit(16)
	for i, t := range targets {
		reads.Go(func() error {
			c := v.h.sessions.Connection(v.who, t)
			ses, err := c.Read(ctx)
			if fatal(err) {
				return err
			}
			page.Connections[i] = v.describe(c, &ses, err)
			return nil
		})
	}
	if err := reads.Wait(); err != nil {
		return err
	}
	page.Clients = p.Clients(v.h.catalog.RouteURL("forget/"))
	v.w.Header().Add("Vary", "Accept")
	if asJSON {
		pages.WriteJSON(v.w, http.StatusOK, page)
	} else {
		page.Render(v.w)
	}
	return nil
}

// allowedTargets returns each server that the visitor may use, followed by their named accounts there.
func (v *visit) allowedTargets(accounts []string) (targets []upstream.Target) {
	named := v.h.catalog.FindAll(slices.Sorted(slices.Values(accounts)))
	for _, s := range v.h.catalog.Servers {
		if v.h.rules[s.Name].Admit(v.r, nil) == nil {
			targets = append(targets, upstream.Target{Server: s})
			targets = append(targets, slices.DeleteFunc(slices.Clone(named), func(t upstream.Target) bool { return t.Server != s })...)
		}
	}
	return targets
}

func (v *visit) describe(c session.Connection, ses *session.Session, unreadable error) pages.Connection {
	s, catalog := c.Server, v.h.catalog
	d := pages.Connection{
		Name: c.Name(), Server: s.Name, Account: c.Account, Status: ses.Status(s), Scopes: []string{},
		MCPURL: catalog.MCPURL(c.Target), ConnectURL: catalog.ConnectURL(c.Target), DisconnectURL: catalog.RouteURL("disconnect/" + c.Name()),
		CanManage: s.MayManage(c.Caller) == nil, CanAddAccount: !s.Shared() && c.Account == "",
		Stored: ses.LoginID != "" || ses.Pending != nil || c.Account != "" || unreadable != nil,
	}
	var missing []string
	if g, usable := ses.Grant.Usable(s); usable && d.Status == session.Connected {
		d.Scopes, missing = append(d.Scopes, g.Scopes()...), oauth.Missing(ses.Wanted, g.Asked)
	}
	switch {
	case unreadable != nil:
		d.Note = problem.Explain(unreadable).Message
	case !s.GrantType.ActsForPerson():
		d.Note = "Uses the gateway's own machine account; there is nothing to connect."
	case !d.CanManage:
		d.Note = "A shared account, managed by others."
	case len(missing) > 0:
		d.Note = "A call needed more access (" + oauth.Printable(strings.Join(missing, " ")) + "). Reconnect to grant it."
	case ses.LoginID != "" && ses.WantsLogin(s):
		d.Note = "Your sign-in there is no longer accepted. Connect again."
	case s.Shared():
		d.Note = "A shared account: everyone who may use this server acts as whoever connects it."
	}
	return d
}

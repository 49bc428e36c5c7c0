package mcpoauth

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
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
	targets := v.allowedServers()
	found, err := v.survey(targets, person.ID(v.who.HolderID(), v.h.catalog.PublicURL))
	if err != nil {
		return err
	}
	p, err := partOf(person.Part, found[0])
	if fatal(err) {
		return err
	} else if err != nil {
		page.Notice = "Your further accounts and approved clients cannot be shown. " + problem.Explain(err).Message
	}
	named := slices.DeleteFunc(v.h.catalog.FindAll(p.Accounts), func(t upstream.Target) bool {
		return !slices.Contains(targets, upstream.Target{Server: t.Server})
	})
	foundNamed, err := v.survey(named)
	if err != nil {
		return err
	}
	targets, found = append(targets, named...), append(found[1:], foundNamed...)
	page.Connections = []pages.Connection{}
	for i, t := range targets {
		ses, err := partOf(session.Part, found[i])
		if fatal(err) {
			return err
		}
		page.Connections = append(page.Connections, v.describe(v.h.sessions.Connection(v.who, t), &ses, err))
	}
	v.putInOrder(page.Connections)
	page.Clients = p.Clients(v.h.catalog.RouteURL("forget/"))
	for _, w := range approval.WaitersIn(&p) {
		if w.Stage == person.Waiting && v.h.approvals != nil {
			page.Waiting = append(page.Waiting, v.describeRequest(w.Consent))
		}
	}
	v.w.Header().Add("Vary", "Accept")
	if asJSON {
		pages.WriteJSON(v.w, http.StatusOK, page)
	} else {
		page.Render(v.w)
	}
	return nil
}

// forgetClient revokes a client from the connections page.
func (v *visit) forgetClient(handle string) error {
	if v.r.Method == http.MethodGet {
		return v.confirmForget(handle)
	}
	if err := v.h.approvals.Forget(v.r.Context(), v.who, handle); err != nil {
		return err
	}
	return v.done("")
}

func (v *visit) confirmForget(handle string) error {
	p, err := person.Part.Read(v.r.Context(), v.h.store, person.ID(v.who.HolderID(), v.h.catalog.PublicURL))
	if err != nil {
		return err
	}
	i := slices.IndexFunc(p.Approvals, func(a person.Approval) bool { return a.Handle() == handle })
	if i < 0 {
		return problem.New(http.StatusNotFound, "That client is not approved, so there is nothing to revoke.")
	}
	return v.confirm("forget/"+handle, "Revoke", p.Approvals[i].Client.Name, "It can then no longer use "+p.Approvals[i].Target+".")
}

// allowedServers returns the default account at each server that the visitor may use.
func (v *visit) allowedServers() (targets []upstream.Target) {
	for _, s := range v.h.catalog.Servers {
		if v.h.rules[s.Name].Admit(v.r, nil) == nil {
			targets = append(targets, upstream.Target{Server: s})
		}
	}
	return targets
}

// survey reads the records with the given IDs, and then the visitor's sessions at the targets.
func (v *visit) survey(targets []upstream.Target, ids ...record.ID) ([]record.Surveyed, error) {
	for _, t := range targets {
		ids = append(ids, v.h.sessions.Connection(v.who, t).ID)
	}
	return v.h.store.Survey(v.r.Context(), ids)
}

func partOf[T any](part record.Part[T], found record.Surveyed) (none T, err error) {
	if found.Unreadable != nil {
		return none, found.Unreadable
	}
	return part.In(found.Record)
}

// putInOrder has named accounts follow their server, and leaves the servers as they are.
func (v *visit) putInOrder(connections []pages.Connection) {
	place := map[string]int{}
	for i, s := range v.h.catalog.Servers {
		place[s.Name] = i
	}
	slices.SortFunc(connections, func(a, b pages.Connection) int {
		return cmp.Or(cmp.Compare(place[a.Server], place[b.Server]), cmp.Compare(a.Account, b.Account))
	})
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

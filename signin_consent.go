package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
)

// consent is a client's request for one connection. It travels sealed in the
// consent form, so that showing the form stores nothing.
type consent struct {
	authserver.Request
	Connection string    `json:"connection"`
	Expires    time.Time `json:"expires"`
}

// approval is a person's consent as stored.
type approval struct {
	authserver.TicketBook
	Connection string   `json:"connection"`
	Session    string   `json:"session"` // its record, which a change of the server's URL or kind moves
	Seen       evidence `json:"seen"`

	// Clients try a refresh before they authorize again, so refreshes have to
	// fail once the connection needs a login. These tell when.
	NeedsGrant bool    `json:"needs_grant,omitempty"` // it was connected at the time
	StaleLogin *string `json:"stale_login,omitempty"` // the login under which it was challenged

	Repairs int `json:"repairs,omitempty"` // how many challenges in a row led to this approval
}

// maxApprovals bounds a person's record. The one longest unused makes room.
const maxApprovals = 500

// handle is the same for all approvals of one client for one connection.
func (a *approval) handle() string { return fmt.Sprintf("%x", hashOf(a.Client.Digest, a.Connection)) }

// authorize shows the consent form on GET, and takes its answer on POST.
func (v *visit) authorize() error {
	if v.r.Method == http.MethodPost {
		return v.decide()
	}
	query, err := url.ParseQuery(v.query)
	if err != nil {
		return authserver.Errorf(authserver.InvalidRequest, "the query is malformed")
	}
	request, err := v.AuthorizationServer.clients.ReadRequest(background(), query)
	var t target
	if err == nil {
		t, err = v.resourceTarget(query.Get("resource"))
	}
	if e, ok := errors.AsType[*authserver.Error](err); ok && request.TakesErrors() {
		_ = v.report(err, v.who, t) // for the audit log
		return v.redirect(request.Refusal(v.base, e))
	}
	if err != nil {
		return err
	}
	c, ses, err := v.openSession(t)
	if err != nil {
		return err
	}
	page := pages.Consent{
		Actor: v.who.Actor, Client: request.Client.Name, Publisher: request.Client.Publisher, Destination: request.Client.Destination,
		RedirectURI: request.RedirectURI, Connection: t.name(), Shared: !t.server.personal(), WillConnect: c.canMend(ses), Action: v.url("authorize"),
		Request: v.store.keys.SealText(v.consentLabel(), consent{request, t.name(), time.Now().Add(loginLifetime)}),
	}
	if page.WillConnect {
		d, _ := t.server.discover(v.r.Context(), ses.Challenge, ses.Rejected) // the login will report a failure
		page.Scopes = t.server.scopesFor(d, ses)
	} else if g, ok := t.server.usable(ses.Grant); ok {
		page.Scopes = g.Scopes()
	}
	page.Render(v.w)
	return nil
}

func (v *visit) consentLabel() string { return "consent " + v.who.owner().String() + v.base }

func (v *visit) openSession(t target) (*connection, *session, error) {
	c, err := v.open(t)
	if err != nil {
		return nil, nil, err
	}
	r, err := v.store.read(v.r.Context(), c.id)
	return c, &r.Session, err
}

// canMend reports whether the session wants a login that this person may make.
func (c *connection) canMend(ses *session) bool {
	return c.server.wantsLogin(ses) && c.server.mayManage(c.who) == nil
}

func (v *visit) decide() error {
	var asked consent
	_, err := v.store.keys.OpenText(v.consentLabel(), v.r.PostFormValue("request"), &asked)
	t, known := v.target(asked.Connection)
	if err != nil || !known || time.Now().After(asked.Expires) {
		return forbidden("This consent form has expired or was made for someone else. Start again from your MCP client.")
	}
	if v.r.PostFormValue("decision") != "approve" {
		v.audit("refusal", v.who, t, zap.String("reason", "The person denied the client."), zap.String("client", asked.Client.Name))
		return v.redirect(asked.Refusal(v.base, authserver.Errorf("access_denied", "the person did not approve the client")))
	}
	c, ses, err := v.openSession(t)
	if err != nil {
		return err
	}
	if c.canMend(ses) {
		if err := v.startLogin(c, loginOptions{startOver: true, then: &asked}); !oauth.Is(err, oauth.NoSignIn) {
			return err
		}
	}
	return v.approve(c, &asked, ses.Grant != nil)
}

// approve stores the approval and sends the client its code.
func (v *visit) approve(c *connection, asked *consent, connected bool) error {
	seen, err := v.evidence(c.server)
	if err != nil {
		return err
	}
	a := approval{
		TicketBook: authserver.NewTicketBook(asked.Request), Connection: c.name(), Session: c.id.String(), Seen: seen,
		NeedsGrant: connected && c.server.mayManage(v.who) == nil,
	}
	owner := v.who.owner()
	_, err = v.store.change(v.r.Context(), v.personID(owner), func(r *record) error {
		p := &r.Person
		p.identity = v.who
		p.drop(func(a *approval) bool { return a.Expired() })
		if len(p.Approvals) >= maxApprovals {
			unused := slices.MinFunc(p.Approvals, func(a, b approval) int { return a.Rotated.Compare(b.Rotated) })
			p.drop(func(a *approval) bool { return a.ID == unused.ID })
		}
		a.Repairs = p.repairsBefore(&a)
		p.Approvals = append(p.Approvals, a)
		return nil
	})
	if err != nil {
		return err
	}
	v.audit("approval", v.who, c.target, zap.String("client", a.Client.Name), zap.String("destination", a.Client.Destination))
	return v.redirect(asked.Answer(v.base, url.Values{"code": {a.Ticket(owner.String())}}))
}

// forgetClient revokes a client from the connections page.
func (v *visit) forgetClient(handle string) error {
	if err := v.endApprovals(v.r.Context(), v.who.owner(), "the person", func(a *approval) bool { return a.handle() == handle }); err != nil {
		return err
	}
	return v.done("")
}

// endApprovals returns once no node takes their tokens any more.
func (h *Handler) endApprovals(ctx context.Context, owner ownerID, by string, which func(*approval) bool) error {
	var ended []approval
	r, err := h.store.change(ctx, h.personID(owner), func(r *record) error {
		if ended = r.Person.drop(which); ended == nil {
			return errNoChange
		}
		return nil
	})
	if err != nil || !r.stored {
		return err
	}
	for _, a := range ended {
		t, _ := h.target(a.Connection)
		h.audit("revocation", r.Person.identity, t, zap.String("client", a.Client.Name), zap.String("by", by))
	}
	return h.store.ringAndWait(ctx, owner) // even if nothing ended: an earlier try may have failed here
}

// drop removes approvals and returns them.
func (p *person) drop(which func(*approval) bool) (dropped []approval) {
	p.Approvals = slices.DeleteFunc(p.Approvals, func(a approval) bool {
		if !which(&a) {
			return false
		}
		dropped = append(dropped, a)
		return true
	})
	return dropped
}

func (p *person) approval(id string) *approval {
	if i := slices.IndexFunc(p.Approvals, func(a approval) bool { return a.ID == id }); i >= 0 {
		return &p.Approvals[i]
	}
	return nil
}

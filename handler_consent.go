package mcpoauth

import (
	"errors"
	"net/http"

	jsonv1 "github.com/go-json-experiment/json/v1"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// authorize shows the consent form on GET, and takes its answer on POST.
func (v *visit) authorize() error {
	if v.r.Method == http.MethodPost {
		return v.decide()
	}
	asked, t, err := v.h.approvals.Ask(v.query)
	if e, ok := errors.AsType[*authserver.Error](err); ok && asked.TakesErrors() {
		_ = v.h.log.Report(err, v.subject()) // the client is told instead of the person
		return v.refuseClient(asked, e)
	}
	if err != nil {
		return err
	}
	c, ses, err := v.openSession(t)
	if err != nil {
		return err
	}
	page := pages.Consent{
		Actor: v.who.Actor, Client: asked.Client.Name, Publisher: asked.Client.Publisher, Destination: asked.Client.Destination,
		RedirectURI: asked.RedirectURI, Connection: t.Name(), Shared: t.Server.Shared(), WillConnect: c.CanMend(&ses),
		Action: v.h.catalog.RouteURL("authorize"), Request: v.h.approvals.SealConsent(v.who, asked),
	}
	if page.WillConnect {
		page.Scopes = c.ScopesToAsk(v.r.Context(), &ses)
	} else if g, usable := ses.Grant.Usable(t.Server); usable {
		page.Scopes = g.Scopes()
	}
	page.Render(v.w)
	return nil
}

func (v *visit) openSession(t upstream.Target) (c session.Connection, ses session.Session, err error) {
	if c, err = v.open(t); err == nil {
		ses, err = c.Read(v.r.Context())
	}
	return c, ses, err
}

func (v *visit) decide() error {
	asked, t, err := v.h.approvals.OpenConsent(v.who, v.r.PostFormValue("request"))
	if err != nil {
		return err
	}
	if v.r.PostFormValue("decision") != "approve" {
		v.h.log.Audit("refusal", t.Subject(v.who), zap.String("reason", "The person denied the client."), zap.String("client", asked.Client.Name))
		return v.refuseClient(asked, authserver.Errorf("access_denied", "the person did not approve the client"))
	}
	c, ses, err := v.openSession(t)
	if err != nil {
		return err
	}
	if c.CanMend(&ses) { // the client waits for the login, unless the server turns out to need none
		then, err := jsonv1.Marshal(asked)
		if err == nil {
			err = v.goToProvider(c, session.LoginOptions{StartOver: true, Then: then})
		}
		if !oauth.Is(err, oauth.NoLogin) {
			return err
		}
	}
	return v.approve(c, asked, ses.Grant != nil)
}

// waitingClient returns the consent that decide has left with a login, if it has.
func waitingClient(l *session.Login) (asked approval.Consent, waiting bool) {
	waiting = l.Then != nil && jsonv1.Unmarshal(l.Then, &asked) == nil
	return asked, waiting
}

// approve stores the approval and sends the client its code.
func (v *visit) approve(c session.Connection, asked approval.Consent, connected bool) error {
	if v.h.approvals == nil { // a reload removed it while the person was at the provider
		return v.refuseClient(asked, authserver.Errorf(authserver.Unavailable, "this gateway no longer lets clients sign in"))
	}
	snapshot, err := v.h.rules[c.Server.Name].Snapshot(v.r, v.sent)
	if err != nil {
		return err
	}
	location, err := v.h.approvals.Approve(v.r.Context(), c, asked, snapshot, connected)
	if err != nil {
		return err
	}
	return v.redirect(location)
}

func (v *visit) refuseClient(asked approval.Consent, e *authserver.Error) error {
	return v.redirect(asked.Refusal(v.h.catalog.PublicURL, e))
}

// forgetClient revokes a client from the connections page.
func (v *visit) forgetClient(handle string) error {
	if err := v.h.approvals.Forget(v.r.Context(), v.who, handle); err != nil {
		return err
	}
	return v.done("")
}

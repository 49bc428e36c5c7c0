package mcpoauth

import (
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
)

// A client's request leads its person through consent, perhaps the provider, and
// back to the client. That way can be left and taken up again anywhere, in any
// tab. So no step trusts the one before: each goes by the request's stage in
// the person's record. docs/architecture.md has the picture.

// authorize shows the consent page on GET, and takes its answer on POST.
func (v *visit) authorize() error {
	if v.r.Method == http.MethodPost {
		return v.decide()
	}
	asked, err := v.readRequest()
	if e, ok := errors.AsType[*authserver.Error](err); ok && asked.TakesErrors() {
		_ = v.h.log.Report(err, v.subject()) // the client is told instead of the person
		return v.refuseClient(asked, e)
	}
	if err != nil {
		return err
	}
	v.asked = &asked
	at, err := v.h.approvals.Progress(v.r.Context(), v.who, asked)
	if err != nil {
		return err
	}
	if at.Stage > person.Waiting {
		return v.showAnswered(http.StatusOK, at)
	}
	return v.showConsent(at)
}

// readRequest takes the client's own parameters, or a request that one of our forms has sealed.
func (v *visit) readRequest() (asked approval.Consent, err error) {
	if query, _ := url.ParseQuery(v.query); query.Has("request") && !query.Has("client_id") {
		asked, err = v.h.approvals.OpenConsent(v.who, query.Get("request"))
		asked.Expires = time.Now().Add(session.LoginLifetime)
	} else {
		asked, v.about, err = v.h.approvals.Ask(v.query)
	}
	return asked, err
}

func (v *visit) showConsent(at approval.Progress) error {
	c, ses, err := v.openAsked()
	if err != nil {
		return err
	}
	page := pages.Consent{
		Request: v.describeRequest(*v.asked), Actor: v.who.Actor, Publisher: v.asked.Client.Publisher, RedirectURI: v.asked.RedirectURI,
		Shared: c.Server.Shared(), WillConnect: c.CanMend(&ses), Approved: at.Stage == person.Waiting,
	}
	page.Action = v.h.catalog.RouteURL("authorize?" + v.query) // which works even if someone else signs in meanwhile
	if page.WillConnect {
		page.Scopes = c.ScopesToAsk(v.r.Context(), &ses)
		v.browser.Mark() // now, so that tabs which approve at the same moment agree on it
	} else if g, usable := ses.Grant.Usable(c.Server); usable {
		page.Scopes = g.Scopes()
	}
	page.Render(v.w)
	return nil
}

// showAnswered says what has become of a request. A double click makes the
// browser drop the reply to the first click, so then the page goes on by itself.
func (v *visit) showAnswered(status int, at approval.Progress) error {
	page := pages.Answered{
		Request: v.describeRequest(*v.asked), Home: v.h.catalog.RouteURL(""),
		Denied: at.Stage == person.Denied, Stands: at.Stage == person.Issued || at.Stage == person.InUse, InUse: at.Stage == person.InUse,
	}
	pressedAgain := page.Denied != v.asked.Pressed
	page.GoOn = at.SameForm && pressedAgain && (page.Denied || at.Stage == person.Issued)
	page.Render(v.w, status)
	return nil
}

func (v *visit) describeRequest(asked approval.Consent) pages.Request {
	sealed := v.h.approvals.SealConsent(v.who, asked)
	return pages.Request{
		Client: asked.Client.Name, Destination: asked.Client.Destination, Connection: asked.Target,
		Action: v.h.catalog.RouteURL("authorize?request=" + sealed), Sealed: sealed, ResumeURL: v.h.catalog.RouteURL("connect/"+asked.Target) + "?request=" + sealed,
	}
}

func (v *visit) openAsked() (c session.Connection, ses session.Session, err error) {
	t, known := v.h.catalog.Find(v.asked.Target)
	if !known {
		return c, ses, v.h.noSuchName()
	}
	if c, err = v.open(t); err == nil {
		ses, err = c.Read(v.r.Context())
	}
	return c, ses, err
}

func (v *visit) decide() error {
	asked, err := v.h.approvals.OpenConsent(v.who, v.r.PostFormValue("request"))
	if err != nil {
		return err
	}
	asked.Pressed = v.r.PostFormValue("decision") == "approve"
	switch expired := time.Now().After(asked.Expires); {
	case asked.Pressed && expired && v.query != "":
		return v.redirect(v.h.catalog.RouteURL("authorize?" + v.query))
	case asked.Pressed && expired:
		return approval.ErrStaleForm
	}
	if v.asked = &asked; asked.Pressed {
		return v.goOn()
	}
	return v.deny("The person denied the client.", "the person did not approve the client")
}

// deny ends the request. The reason is for the log, and the description for the client.
func (v *visit) deny(reason, description string) error {
	v.denying = true
	before, err := v.h.approvals.Deny(v.r.Context(), v.who, *v.asked, reason)
	switch unopened, _ := errors.AsType[*record.Unopened](err); {
	case unopened != nil && !unopened.KeyMissing: // no node can get an approval out of a damaged record, so the client need not wait
	case err != nil:
		return err
	case before.Stage == person.InUse: // the client has stopped listening
		return v.showAnswered(http.StatusOK, approval.Progress{Stage: person.Denied})
	case before.Stage == person.Denied:
		return before
	}
	return v.refuseClient(*v.asked, authserver.Errorf("access_denied", "%s", description))
}

// resume takes a request up where it was left. It answers nothing, so it is safe on GET.
func (v *visit) resume(sealed string) error {
	asked, err := v.h.approvals.OpenConsent(v.who, sealed)
	if err != nil {
		return err
	}
	v.asked = &asked
	at, err := v.h.approvals.Progress(v.r.Context(), v.who, asked)
	switch {
	case err != nil:
		return err
	case at.Stage == person.Open: // an error came before the answer could be stored
		return v.redirect(v.describeRequest(asked).Action)
	case at.Stage == person.Waiting:
		return v.goOn()
	case at.Stage == person.Issued:
		return v.redirect(v.h.approvals.CodeURL(asked, at))
	case at.Stage == person.InUse:
		return v.showAnswered(http.StatusOK, approval.Progress{Stage: at.Stage})
	}
	return v.refuseClient(asked, errRequestOver)
}

var errRequestOver = authserver.Errorf("access_denied", "the request was denied, was revoked or has run out")

// goOn leads an approved request to the provider if the server needs a login, and else back to its client.
func (v *visit) goOn() error {
	c, ses, err := v.openAsked()
	if err != nil {
		return err
	}
	if c.CanMend(&ses) {
		if err = v.h.approvals.Wait(v.r.Context(), v.who, *v.asked, v.browser.ID()); err == nil {
			v.browser.MarkClientWaits()
			err = v.goToProvider(c, session.LoginOptions{Beside: true, IfWanted: true})
		}
		if errors.Is(err, session.ErrNotWanted) {
			return v.sendCode(c, true)
		}
		if !oauth.Is(err, oauth.NoLogin) { // else the server has turned out to need none
			return err
		}
	}
	return v.sendCode(c, ses.Grant != nil)
}

// sendCode stores the approval and sends the client its code.
func (v *visit) sendCode(c session.Connection, connected bool) error {
	snapshot, err := v.h.rules[c.Server.Name].Snapshot(v.r, v.sent)
	if err != nil {
		return err
	}
	location, err := v.h.approvals.Issue(v.r.Context(), c, *v.asked, snapshot, connected)
	if err != nil {
		return err
	}
	return v.redirect(location)
}

func (v *visit) refuseClient(asked approval.Consent, e *authserver.Error) error {
	return v.redirect(asked.Refusal(v.h.catalog.PublicURL, e))
}

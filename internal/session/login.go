package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"go.uber.org/zap"
	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// LoginLifetime is how long a person has at the provider.
const LoginLifetime = 10 * time.Minute

// Login is a visit to the provider whose callback has not come yet.
type Login struct {
	State    string    `json:"state"` // the target's name, a dot, random text, and any label
	Verifier string    `json:"verifier"`
	Actor    string    `json:"actor"`
	Browser  string    `json:"browser"` // a digest of its cookie
	Expires  time.Time `json:"expires"`
	Grant    *Grant    `json:"grant"`

	AddedOffline bool           `json:"added_offline,omitempty"` // only the gateway wanted offline_access
	Then         jsontext.Value `json:"then,omitzero"`           // as in LoginOptions

	Unknown jsontext.Value `json:",embed"`
}

// TargetOfState returns the name of the target for which a login's state was made.
func TargetOfState(state string) string { return state[:max(strings.LastIndexByte(state, '.'), 0)] }

// CanComplete reports whether the login has neither expired nor lost its
// provider or client to a change of the config. It is false for nil.
func (l *Login) CanComplete(s *upstream.Server) bool {
	if l == nil || !time.Now().Before(l.Expires) {
		return false
	}
	_, usable := l.Grant.Usable(s)
	return usable
}

// LoginOptions describe a login to begin.
type LoginOptions struct {
	Browser   string // a digest of its cookie
	StartOver bool   // replace the pending logins instead of resuming one
	Beside    bool   // keep them, and begin another
	IfWanted  bool   // return ErrNotWanted if another login has just connected the session
	NoOffline bool   // do not add the scope offline_access

	// Then is opaque data, stored with the login and returned with it when it ends.
	Then jsontext.Value

	// Label ends the state, so that a callback shows it even after the login is gone. It has no dot.
	Label string
}

// ErrNotWanted is for LoginOptions.IfWanted.
var ErrNotWanted = errors.New("the session no longer wants a login")

// BeginLogin starts or resumes a login, and returns where to send the browser.
func (c Connection) BeginLogin(ctx context.Context, options LoginOptions) (authorizeURL string, err error) {
	ses, err := c.Read(ctx)
	if err == nil {
		err = c.mayStartLogin(&ses, options)
	}
	if err == nil {
		ses, err = c.storeNewLogin(ctx, &ses, options)
	}
	if err != nil && !errors.Is(err, record.ErrNoChange) {
		return "", err
	}
	if ses.Awaited { // now and not at the callback, which then has less to wait for
		if err := c.manager.Store.Ring(c.ID.Holder); err != nil {
			return "", err
		}
	}
	l := cmp.Or(c.ownLogin(&ses, options.Browser), ses.Pending)
	g, _ := l.Grant.Usable(c.Server)
	return g.AuthorizeURL(c.Server.CallbackURL, l.State, l.Verifier, c.Server.OAuth.AuthorizeParams), nil
}

// mayStartLogin returns nil if a new login may start. If one is pending, it returns
// record.ErrNoChange to the browser that can resume it, and a problem to any other.
func (c Connection) mayStartLogin(ses *Session, options LoginOptions) error {
	switch {
	case options.IfWanted && !ses.WantsLogin(c.Server):
		return ErrNotWanted
	case !ses.Pending.CanComplete(c.Server) || options.StartOver || options.Beside:
		return nil
	case c.ownLogin(ses, options.Browser) != nil:
		return record.ErrNoChange
	}
	p := problem.NeedsLogin("OAuth login already pending for %s, in another browser. Finish it there, or start over here.", c.Name())
	p.Status = http.StatusConflict
	return p
}

// storeNewLogin returns the session with the login that is now pending. That is
// another one if this browser has started two at once.
func (c Connection) storeNewLogin(ctx context.Context, before *Session, options LoginOptions) (Session, error) {
	l, err := c.prepareLogin(ctx, before, options)
	if err != nil {
		return Session{}, err
	}
	ses, err := c.change(ctx, func(ses *Session) error {
		if err := c.mayStartLogin(ses, options); err != nil {
			return err
		}
		if !options.Beside {
			ses.setPending(nil)
		}
		ses.addPending(*l)
		return nil
	})
	if err == nil && ses.Pending.State == l.State {
		telemetry.Logins.WithLabelValues(c.Server.Name, "started").Inc()
	}
	return ses, err
}

// prepareLogin does the slow part, which needs no lease on the session.
func (c Connection) prepareLogin(ctx context.Context, ses *Session, options LoginOptions) (*Login, error) {
	g, err := c.newGrant(ctx, ses)
	if err == nil && g.Provider.Guessed() && ses.Grant != nil && !ses.Grant.Provider.Guessed() {
		err = g.Provider.Unconfirmed() // the metadata that gave the grant has gone missing
	}
	if err == nil {
		err = c.listAccount(ctx)
	}
	if err != nil {
		return nil, err
	}
	c.makeRoom(ctx, ses)
	l := &Login{
		State: c.Name() + "." + rand.Text() + options.Label, Verifier: oauth2.GenerateVerifier(),
		Actor: c.Caller.Actor, Browser: options.Browser, Grant: g, Then: options.Then,
	}
	if !options.NoOffline {
		g.Asked, l.AddedOffline = g.Provider.WithOfflineAccess(g.Asked)
	}
	var doubted string
	if ses.Pending != nil && !ses.Pending.justBegunFor(options.Label) {
		doubted = ses.Pending.Grant.Client.ID
		c.manager.Log.Warn("an earlier login never came back; if the provider showed an error, it may have to approve the callback URL",
			c.subject().With(zap.String("callback_url", c.Server.CallbackURL))...)
	}
	err = c.assignClient(ctx, g, doubted)
	l.Expires = time.Now().Add(LoginLifetime)
	return l, err
}

// loginPatience is how long a call waits for the login that its caller agreed
// to. Clients time out at a minute.
const loginPatience = 45 * time.Second

// AwaitLogin waits a while for the session to stop wanting a login.
func (c Connection) AwaitLogin(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, loginPatience)
	defer cancel()
	for {
		if ses, err := c.Read(ctx); err != nil || !ses.WantsLogin(c.Server) {
			c.manager.Memory.forget(c.ID) // its stamp may stay fresh for a moment more
			return
		}
		if !task.Sleep(ctx, record.PollInterval) {
			return
		}
	}
}

package session

import (
	"context"
	"errors"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// RegistrationPart is where a record holds a registration.
const RegistrationPart = record.Part[Registration]("registration")

// RegistrationID names the record of the client for one issuer and callback URL.
func RegistrationID(issuer, callbackURL string) record.ID {
	return record.ID{Holder: record.Nobody, Name: record.Hash("registration", issuer, callbackURL)}
}

// Registration is a client that the cluster has registered dynamically. Each
// grant keeps its own copy of the client, so it can be replaced freely.
type Registration struct {
	Server  string       `json:"server"`
	Client  oauth.Client `json:"client,omitzero"`
	Scopes  []string     `json:"scopes,omitempty"`
	Host    string       `json:"host,omitempty"`   // of the token endpoint, if not the issuer's; the client goes nowhere else
	Method  string       `json:"method,omitempty"` // the token_auth_method setting that it was registered under
	Doubted time.Time    `json:"doubted,omitzero"` // when a client was last replaced because a login never came back
	Failing Backoff      `json:"failing,omitzero"`

	Unknown jsontext.Value `json:",embed"`
}

const doubtInterval = 10 * time.Minute

// assignClient gives g its client. doubted, unless empty, is the ID of a client
// whose last login never came back: the provider may have forgotten it.
func (c Connection) assignClient(ctx context.Context, g *Grant, doubted string) error {
	source, err := c.Server.ClientSource(g.Provider)
	switch source {
	case upstream.ConfiguredClient:
		g.ClientDigest = c.Server.OAuth.ClientDigest
	case upstream.DocumentClient:
		g.Client = oauth.Client{ID: c.Server.DocumentClientID(), AuthMethod: oauth.AuthNone}
	case upstream.RegisteredClient:
		g.Client, err = detach(ctx, c.manager.Tasks, func() (oauth.Client, error) {
			return c.registeredClient(ctx, g.Provider, g.Asked, doubted)
		})
	}
	return err
}

// registeredClient returns the stored client, after registering a new one if that is needed.
func (c Connection) registeredClient(ctx context.Context, p oauth.Provider, scopes []string, doubted string) (oauth.Client, error) {
	alive := func(reg *Registration) bool {
		return reg.Client.ID != "" && !reg.Client.Expired(time.Now()) && reg.Host == p.TokenHost()
	}
	// A provider may hold a client to the scopes that it registered with.
	suffices := func(reg *Registration) bool {
		return alive(reg) && len(oauth.Missing(scopes, reg.Scopes)) == 0 && reg.Method == c.Server.OAuth.TokenAuthMethod
	}
	suspect := func(reg *Registration) bool {
		return alive(reg) && reg.Client.ID == doubted && time.Since(reg.Doubted) > doubtInterval
	}
	needed := func(reg *Registration) error {
		if reg.Failing.Active() || suffices(reg) && !suspect(reg) {
			return record.ErrNoChange
		}
		return nil
	}
	var owned record.Owned[Registration]
	var reg Registration
	id, err := record.FirstOpenable(RegistrationID(p.Issuer, c.Server.CallbackURL), func(id record.ID) (err error) {
		reg, err = RegistrationPart.Read(ctx, c.manager.Store, id) // most logins need no more
		return err
	})
	if err == nil {
		err = needed(&reg)
	}
	if err == nil {
		owned, reg, err = RegistrationPart.Own(ctx, c.manager.Store, id, needed)
	}
	if err == nil {
		if suspect(&reg) {
			reg.Doubted = time.Now()
		}
		c.register(&reg, p, oauth.Union(scopes, reg.Scopes))
		err = owned.Release(reg)
	}
	widerRefused := alive(&reg) && reg.Failing.Refused // so the narrower client is worth a try
	switch {
	case err != nil && !errors.Is(err, record.ErrNoChange):
		return oauth.Client{}, err
	case reg.Failing.Count == 0, suffices(&reg), widerRefused:
		return reg.Client, nil
	}
	return oauth.Client{}, reg.Failing.err()
}

// register asks the provider for a client, and notes the outcome in reg.
func (c Connection) register(reg *Registration, p oauth.Provider, scopes []string) {
	reg.Server = c.Server.Name
	client, err := c.Server.HTTP.Register(context.Background(), p, c.Server.CallbackURL, scopes, c.Server.OAuth.TokenAuthMethod)
	if err != nil {
		reg.Failing = reg.Failing.after(err)
		c.manager.Log.Warn("registration failed", zap.String("server", c.Server.Name), zap.String("error", err.Error()))
		return
	}
	reg.Client, reg.Scopes, reg.Host, reg.Failing = client, scopes, p.TokenHost(), Backoff{}
	reg.Method = c.Server.OAuth.TokenAuthMethod
}

// forgetRegistration drops the stored client if it is still the one that the provider refused.
func (c Connection) forgetRegistration(ctx context.Context, refused *Grant) {
	forget := func(reg *Registration) error {
		if refused.Client.ID == "" || reg.Client.ID != refused.Client.ID {
			return record.ErrNoChange
		}
		reg.Client = oauth.Client{}
		return nil
	}
	_, err := record.FirstOpenable(RegistrationID(refused.Provider.Issuer, c.Server.CallbackURL), func(id record.ID) error {
		_, err := RegistrationPart.Change(ctx, c.manager.Store, id, forget)
		return err
	})
	if err != nil {
		_ = c.manager.Log.Report(err, c.subject()) // the next refusal tries again
	}
}

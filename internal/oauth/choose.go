package oauth

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/url"
	"slices"
	"strings"
)

// This file settles which provider a server uses, from what the server lists and what the operator has said.

// Endpoints are the provider's endpoints that the operator has given. Each takes the place of the one in its metadata.
type Endpoints struct{ Authorization, Token, Revocation string }

func (e Endpoints) over(p Provider) Provider {
	p.Metadata = maps.Clone(p.Metadata)
	for field, endpoint := range map[string]string{"authorization_endpoint": e.Authorization, "token_endpoint": e.Token, "revocation_endpoint": e.Revocation} {
		if endpoint != "" {
			p.Metadata.set(field, endpoint)
		}
	}
	return p
}

const maxIssuers = 4

// chooseProvider picks among the issuers that the resource metadata lists.
func (w *walk) chooseProvider(ctx context.Context, listed []string) (Provider, error) {
	pinned := slices.IndexFunc(listed, func(issuer string) bool { return namesIssuer(issuer, w.Issuer) })
	first := listed[:min(len(listed), maxIssuers)]
	switch {
	case pinned >= 0 && strings.Contains(pathOf(w.Issuer), url.PathEscape(tenantTemplate)):
		return w.orConfigured(w.firstProvider(ctx, listed[pinned]))
	case pinned >= 0 || len(listed) == 0: // one tenant's own document, where the server lists them all
		return w.orConfigured(w.firstProvider(ctx, w.Issuer))
	case w.Issuer == "":
		return w.orConfigured(w.firstProvider(ctx, first...))
	}
	return w.unlistedIssuer(ctx, first)
}

// unlistedIssuer is for a server that does not list the configured issuer. A listed
// provider may still speak for it. If none of them works at all, the operator knows better.
func (w *walk) unlistedIssuer(ctx context.Context, listed []string) (Provider, error) {
	var another, unusable *Error
	share, cancel := context.WithTimeout(ctx, discoveryShare)
	defer cancel()
	for _, issuer := range listed {
		p, err := w.providerAt(share, issuer)
		switch {
		case err == nil:
			return p, nil
		case err.anotherProvider:
			another = cmp.Or(another, err)
		default:
			unusable = cmp.Or(unusable, err)
		}
	}
	if another != nil {
		return Provider{}, another
	}
	p, err := w.providerAt(ctx, w.Issuer)
	if err != nil {
		err = unusable.and(err)
	}
	return w.orConfigured(p, err)
}

// discoveryShare is what the listed providers may take together, so that silent ones leave time for the issuer.
const discoveryShare = fetchTimeout

func (w *walk) firstProvider(ctx context.Context, issuers ...string) (Provider, *Error) {
	var firstCause *Error
	for _, issuer := range issuers {
		p, err := w.providerAt(ctx, issuer)
		if err == nil || err.Kind == Outage {
			return p, err
		}
		firstCause = cmp.Or(firstCause, err)
	}
	return Provider{}, firstCause
}

// providerAt returns the provider whose metadata the issuer publishes, if the gateway may use it.
func (w *walk) providerAt(ctx context.Context, issuer string) (p Provider, failure *Error) {
	doc, err := w.findMetadata(ctx, issuer)
	if err == nil && doc == nil {
		err = refused("the provider %s publishes no metadata", Redact(issuer))
	}
	if err == nil {
		p, err = w.accept(ctx, issuer, doc)
	}
	if err != nil && !errors.As(err, &failure) {
		failure = outage("%v", err)
	}
	return p, failure
}

// accept vets the metadata that was fetched for issuer.
func (w *walk) accept(ctx context.Context, issuer string, doc Document) (Provider, error) {
	p, err := w.confirmIssuer(ctx, issuer, doc)
	if err != nil {
		return p, err
	}
	p = w.Endpoints.over(p)
	return p, w.checkProvider(ctx, p)
}

// configured is the metadata field that marks a provider of which only the settings tell.
const configured = "mcp_oauth_configured"

// Configured reports whether the provider gave no usable metadata, so that the endpoint settings are all that is known.
func (p Provider) Configured() bool { return p.Metadata.flag(configured) }

// orConfigured turns to the endpoint settings after a search that has failed, or else advises them.
func (w *walk) orConfigured(p Provider, failure *Error) (Provider, error) {
	if failure == nil {
		return p, nil
	}
	if w.Endpoints.Token == "" {
		return p, w.advise(failure).listing(w.tried())
	}
	if failure.Kind == Outage && w.NeedsMetadata {
		failure.Message += "; if this lasts, set `client_id` and, for a login, `authorization_endpoint`"
		return p, failure.listing(w.tried())
	}
	doc := Document{}
	doc.set("issuer", w.Issuer)
	doc.set("code_challenge_methods_supported", "S256")
	doc.set(configured, "true")
	w.note("provider metadata", w.Issuer, "none that can be used; taking the configured endpoints")
	return w.Endpoints.over(Provider{Issuer: Canonical(w.Issuer), Metadata: doc}), nil
}

// advise names the settings that get past a provider's missing or faulty metadata.
func (w *walk) advise(e *Error) *Error {
	if e.Fix.Name != "" {
		return e
	}
	fix, advice := "token_endpoint", "set `token_endpoint` and, for a login, `authorization_endpoint`"
	if w.Issuer == "" {
		fix, advice = "issuer", "name the right provider with `issuer`; if that has no usable metadata either, also "+advice
	}
	if e.Kind == Outage {
		e.Message += "; if this lasts, " + advice
		return e
	}
	e.Message += "; to get past this, " + advice
	return e.fixedBy(fix, "")
}

package oauth

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// Provider is an authorization server.
type Provider struct {
	// Issuer is the identifier that the metadata was fetched for, or the
	// configured one. Credentials are filed under it, so a document cannot
	// claim another provider's by naming it.
	Issuer   string   `json:"issuer"`
	Metadata Document `json:"metadata"`

	// RevokeAt is the revocation_endpoint setting, which also holds for logins that are older than it.
	RevokeAt string `json:"-"`

	Unknown jsontext.Value `json:",embed"` // what a later version has stored
}

// CallbackIssuer is the iss that the provider's callbacks should carry.
func (p Provider) CallbackIssuer() string { return p.Metadata.word("issuer") }

// PromisesIss reports whether every callback must carry iss.
func (p Provider) PromisesIss() bool {
	return p.Metadata.flag("authorization_response_iss_parameter_supported")
}

// Registers reports whether the provider offers dynamic registration.
func (p Provider) Registers() bool { return p.Metadata.word("registration_endpoint") != "" }

// ReadsClientMetadata reports whether it takes client ID metadata documents.
func (p Provider) ReadsClientMetadata() bool {
	return p.Metadata.flag("client_id_metadata_document_supported")
}

// Revokes reports whether the provider offers revocation.
func (p Provider) Revokes() bool { return p.revocationEndpoint() != "" }

func (p Provider) revocationEndpoint() string {
	return cmp.Or(p.RevokeAt, p.Metadata.word("revocation_endpoint"))
}

// WithOfflineAccess adds the scope that asks for a refresh token, where the
// provider knows it. Alone, it would take the place of the provider's default scopes.
func (p Provider) WithOfflineAccess(scopes []string) (all []string, added bool) {
	if scopes == nil || !p.Metadata.lists("scopes_supported", OfflineAccess) || slices.Contains(scopes, OfflineAccess) {
		return scopes, false
	}
	return append(scopes, OfflineAccess), true
}

// isEntra also recognises Entra's national clouds, by fields that only it publishes.
func (p Provider) isEntra() bool {
	return Origin(p.Issuer) == "https://login.microsoftonline.com" ||
		strings.Contains(p.CallbackIssuer(), tenantTemplate) || p.Metadata.word("cloud_instance_name") != ""
}

func (p Provider) isGoogle() bool { return SameURL(p.Issuer, "https://accounts.google.com") }

// originProvider serves revision 2025-03-26, where the server's origin is its provider.
func (w *walk) originProvider(ctx context.Context, unchallenged error) (Provider, error) {
	origin := Origin(w.URL)
	doc, err := w.findMetadata(ctx, origin)
	switch {
	case err != nil:
		return Provider{}, err
	case doc != nil:
		return w.accept(ctx, origin, doc)
	case unchallenged != nil:
		return Provider{}, unchallenged
	case w.murky:
		return Provider{}, unknownProvider().listing(w.tried())
	}
	doc = Document{}
	doc.set("issuer", origin)
	doc.set("authorization_endpoint", origin+"/authorize")
	doc.set("token_endpoint", origin+"/token")
	doc.set("registration_endpoint", origin+"/register")
	doc.set("code_challenge_methods_supported", "S256")
	doc.set(guessed, w.tried())
	w.note("provider metadata", origin, "none; assuming /authorize, /token and /register")
	return w.Endpoints.over(Provider{Issuer: origin, Metadata: doc}), nil
}

// guessed is the metadata field that marks default endpoints, and tells why.
const guessed = "mcp_oauth_guessed"

// Guessed reports whether the endpoints are defaults that no document confirms.
func (p Provider) Guessed() bool { return p.Metadata.Text(guessed) != "" }

// Unconfirmed is the error for a guess that cannot be used, or has turned out wrong.
func (p Provider) Unconfirmed() *Error { return unknownProvider().listing(p.Metadata.Text(guessed)) }

// TryGuess looks whether the guessed authorization endpoint exists. A login
// need not: its registration finds that out.
func (hc *HTTPClient) TryGuess(ctx context.Context, p Provider) error {
	endpoint := p.Metadata.word("authorization_endpoint")
	reply, err := hc.Get(ctx, endpoint)
	if reply.Status == http.StatusNotFound || reply.Status == http.StatusUnauthorized {
		e := unknownProvider()
		e.Message += fmt.Sprintf(". The default %s answers with %s", Redact(endpoint), reply.Describe())
		return e
	}
	return err
}

func unknownProvider() *Error {
	return refused("nothing says which provider the server uses; name it with `issuer`").fixedBy("issuer", "")
}

func (w *walk) findMetadata(ctx context.Context, issuer string) (Document, error) {
	if _, err := ParseURL(issuer); err != nil {
		return nil, refused("the provider %s %v", Redact(issuer), err)
	}
	const oauth, oidc = "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"
	origin, path := Origin(issuer), pathOf(issuer)
	for _, url := range Union([]string{origin + oauth + path, origin + oidc + path, origin + path + oidc, origin + path + oauth}) {
		if doc, err := w.lookUp(ctx, "provider metadata", url, "issuer", "token_endpoint"); doc != nil || err != nil {
			return doc, err
		}
	}
	return nil, nil
}

// confirmIssuer decides whether doc, fetched for asked, speaks for a provider that we may use.
func (w *walk) confirmIssuer(ctx context.Context, asked string, doc Document) (Provider, error) {
	named, origin := doc.word("issuer"), Origin(asked)
	atHome := namesIssuer(asked, named) || Origin(named) == origin && Origin(doc.word("token_endpoint")) == origin &&
		Origin(cmp.Or(doc.word("authorization_endpoint"), origin)) == origin
	switch {
	case w.Issuer == "" && atHome:
		return Provider{Issuer: Canonical(asked), Metadata: doc}, nil
	case w.Issuer == "":
		return Provider{}, refused("the metadata of %s names another issuer, %[2]s; if you trust that, add `issuer %[2]s`",
			Redact(asked), Redact(named)).fixedBy("issuer", named)
	case atHome && namesIssuer(asked, w.Issuer):
		return Provider{Issuer: Canonical(w.Issuer), Metadata: doc}, nil
	case !namesIssuer(w.Issuer, named):
		e := refused("the server uses the provider %s, but `issuer` is %s; correct `issuer`, and the client that goes with it",
			Redact(named), Redact(w.Issuer))
		e.anotherProvider = atHome && w.checkProvider(ctx, Provider{Metadata: doc}) == nil
		return Provider{}, e
	}
	// Anyone can write the pinned name into a document. Where it sends
	// credentials away from the issuer, the issuer's own document counts instead.
	pinned := Provider{Issuer: Canonical(w.Issuer), Metadata: doc}
	hosted := func(field string) bool { return Origin(cmp.Or(doc.word(field), w.Issuer)) == Origin(w.Issuer) }
	if origin == Origin(w.Issuer) || hosted("token_endpoint") && hosted("revocation_endpoint") && hosted("registration_endpoint") {
		return pinned, nil
	}
	own, err := w.findMetadata(ctx, w.Issuer)
	if own != nil && namesIssuer(w.Issuer, own.word("issuer")) {
		pinned.Metadata = own
	} else if err != nil && w.Secret { // it may have one, so no secret is risked
		return Provider{}, err
	} else if w.Endpoints.Token != "" { // the operator's word counts for more than a stranger's
		return Provider{}, refused("the metadata of %s is not the issuer's own", Redact(asked))
	}
	return pinned, nil
}

// TokenHost is the origin of the token endpoint, or "" if that is the issuer's.
func (p Provider) TokenHost() string {
	if origin := Origin(p.Metadata.word("token_endpoint")); origin != Origin(p.Issuer) {
		return origin
	}
	return ""
}

// checkProvider finds now what would otherwise fail after the person has approved.
func (w *walk) checkProvider(ctx context.Context, p Provider) error {
	for _, name := range []string{"authorization_endpoint", "token_endpoint", "registration_endpoint"} {
		endpoint := p.Metadata.word(name)
		if endpoint == "" {
			continue
		}
		u, err := ParseURL(endpoint)
		if err != nil {
			return refused("the provider's %s %s %v", name, Redact(endpoint), err)
		}
		// Only the browser goes to the authorization endpoint, and an intranet is its own business.
		if name != "authorization_endpoint" || IsLoopback(u.Hostname()) {
			if err := w.HTTP.checkHost(ctx, u.Hostname()); err != nil {
				return err
			}
		}
	}
	return nil
}

// CheckLogin reports why a browser login at the provider would be unsafe or impossible.
func (p Provider) CheckLogin(knownClient bool) error {
	const field = "code_challenge_methods_supported"
	switch {
	case p.Metadata.word("authorization_endpoint") == "":
		return refused("the provider %s has no authorization endpoint; set `authorization_endpoint`, or for machine tokens use `grant client_credentials`", Redact(p.Issuer))
	case p.Metadata.lists(field, "S256"):
		return nil
	case len(p.Metadata.List(field)) > 0:
		return refused("the provider %s does not support PKCE with S256, so a login would not be safe", Redact(p.Issuer))
	case !knownClient:
		return refused("the provider %s does not say that it supports PKCE; if it does, register a client there and set `client_id` and `issuer`",
			Redact(p.Issuer)).fixedBy("client_id", "")
	}
	return nil
}

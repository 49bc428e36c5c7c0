package oauth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// ResourceOff, as Discoverer.Resource, leaves the resource parameter out.
const ResourceOff = "off"

// Discoverer finds the provider of the MCP server at URL, helped by what the operator has configured.
type Discoverer struct {
	HTTP *HTTPClient
	URL  string

	Issuer   string // pins the provider
	Resource string // overrides the resource metadata, or ResourceOff
	Secret   bool   // a client secret or key is configured

	Endpoints Endpoints // need Issuer

	// NeedsMetadata says that the settings lack a client or an endpoint, so that they alone cannot get a token.
	NeedsMetadata bool
}

// Discovery is the way to a server's tokens.
type Discovery struct {
	Provider Provider
	Resource string   // to send byte for byte; empty to leave it out
	Scopes   []string // what the server asks for

	// Unanswered is why the server itself seems not to work, although its metadata does.
	Unanswered error
}

// Step is one request of a discovery and its outcome.
type Step struct {
	What   string `json:"what"`
	URL    string `json:"url"`
	Result string `json:"result"`
}

// walk is one discovery under way.
type walk struct {
	Discoverer
	steps []Step
	murky bool // a look-up failed in a way that may hide a document
}

// Discover finds the server's provider. It starts from a challenge that the
// server has made, or with nil provokes one. It registers nothing.
func (d Discoverer) Discover(ctx context.Context, challenge *Challenge) (Discovery, []Step, error) {
	w := &walk{Discoverer: d}
	found, err := w.run(ctx, challenge)
	return found, w.steps, err
}

func (w *walk) run(ctx context.Context, challenge *Challenge) (Discovery, error) {
	var unchallenged error
	if challenge == nil {
		challenge = new(Challenge)
		unchallenged = w.probe(ctx, challenge)
	}
	metadata, resource, err := w.findResource(ctx, challenge.Metadata)
	// With the endpoints given, resource metadata that cannot be fetched is not missed.
	if e, _ := errors.AsType[*Error](err); err != nil && (w.Endpoints.Token == "" || e == nil || e.Fix.Name == "resource") {
		return Discovery{}, err
	}
	d := Discovery{Scopes: challenge.Scopes}
	if d.Scopes == nil {
		d.Scopes = SplitScopes(metadata.List("scopes_supported")...)
	}
	if !Is(unchallenged, NoLogin) {
		d.Unanswered = unchallenged
	}
	switch origin := Origin(w.URL); {
	case metadata != nil:
		d.Provider, err = w.chooseProvider(ctx, metadata.List("authorization_servers"))
	case Is(unchallenged, Outage):
		err = unchallenged
	case w.Issuer == "" || SameURL(w.Issuer, origin) && w.Endpoints.Token == "":
		d.Provider, err = w.originProvider(ctx, unchallenged)
	default: // the server's origin may publish the issuer's metadata for it
		d.Provider, err = w.orConfigured(w.firstProvider(ctx, Union([]string{w.Issuer, origin})...))
	}
	if err != nil {
		return d, err
	}
	// With Entra the scope carries the audience, and resource is refused.
	if w.Resource != ResourceOff && (w.Resource != "" || !d.Provider.isEntra()) {
		endpoint, _, _ := strings.Cut(w.URL, "?") // the query may hold a key
		d.Resource = cmp.Or(w.Resource, resource, endpoint)
	}
	return d, nil
}

func (w *walk) note(what, url, format string, args ...any) {
	w.steps = append(w.steps, Step{what, Redact(url), fmt.Sprintf(format, args...)})
}

// tried lists the look-ups so far, for an error.
func (w *walk) tried() string {
	var list []string
	for _, s := range w.steps {
		list = append(list, fmt.Sprintf("%s (%s)", s.URL, s.Result))
	}
	return "Tried " + strings.Join(list, "; ")
}

// probe calls the server without a token. If that earns no challenge, the
// error says what to conclude should no metadata turn up either.
func (w *walk) probe(ctx context.Context, challenge *Challenge) error {
	const ping = `{"jsonrpc":"2.0","id":1,"method":"ping"}` // opens no session
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	reply, err := w.HTTP.fetch(ctx, http.MethodPost, w.URL, ping, "application/json, text/event-stream")
	if reply.Status == http.StatusNotFound || reply.Status == http.StatusMethodNotAllowed {
		// An HTTP+SSE server takes only GET at this URL.
		if get, err := w.HTTP.fetch(ctx, http.MethodGet, w.URL, "", "text/event-stream"); err == nil &&
			(get.Status == http.StatusUnauthorized || get.is("text/event-stream")) {
			reply = get
		}
	}
	if err != nil {
		w.note("challenge", w.URL, "%v", err)
		return err
	}
	*challenge = ParseChallenge(reply.Header)
	w.note("challenge", w.URL, "%s", reply.Describe())
	where := Redact(w.URL)
	switch {
	case reply.Status == http.StatusUnauthorized || challenge.Metadata != nil:
		return nil
	case reply.unavailable():
		return outage("%s answers with %s", where, reply.Describe())
	case reply.OK() && !reply.is("text/html"), reply.Status == http.StatusBadRequest, parseDocument(reply.Body).Text("jsonrpc") != "":
		return &Error{Kind: NoLogin, Message: where + " asks for no sign-in and publishes no OAuth metadata, so there is nothing to connect"}
	}
	return refused("%s does not look like an MCP endpoint: it answers with %s; check the server's URL", where, reply.Describe())
}

// lookUp fetches one metadata URL. A nil document is a miss. An error ends
// the search: going on after an outage could settle on the wrong document.
func (w *walk) lookUp(ctx context.Context, what, url string, required ...string) (Document, error) {
	reply, err := w.HTTP.Get(ctx, url)
	if err == nil && reply.unavailable() {
		err = outage("%s answers with %s", Redact(url), reply.Describe())
	}
	if err != nil {
		w.note(what, url, "%v", err)
		return nil, err
	}
	doc := parseDocument(reply.Body)
	absent := slices.IndexFunc(required, func(field string) bool { return len(doc.List(field)) == 0 })
	switch {
	case !reply.OK():
		w.note(what, url, "%s", reply.Describe())
		w.murky = w.murky || reply.Status == http.StatusForbidden || reply.Status/100 == 3
	case doc == nil:
		w.note(what, url, "not a JSON object")
	case absent >= 0:
		w.note(what, url, "no %s in it", required[absent])
		w.murky = true
	default:
		w.note(what, url, "found")
		return doc, nil
	}
	return nil, nil
}

// findResource returns the protected-resource metadata, or nil if there is
// none, and the name that it gives the server.
func (w *walk) findResource(ctx context.Context, advertised []string) (Document, string, error) {
	required := []string{"resource"}
	if w.Issuer == "" {
		required = append(required, "authorization_servers")
	}
	var firstCause error
	for _, url := range w.resourceURLs(advertised) {
		doc, err := w.lookUp(ctx, resourceStep, url, required...)
		if e, ok := errors.AsType[*Error](err); ok && e.noSuchHost && Origin(url) != Origin(w.URL) {
			w.murky = true // the server gave a name that only its own network knows
			continue
		}
		if doc != nil {
			var resource string
			if resource, err = w.pickResource(doc.List("resource")); err == nil {
				return doc, resource, nil
			}
			w.steps[len(w.steps)-1].Result = "describes another resource"
		}
		if firstCause = cmp.Or(firstCause, err); Is(err, Outage) {
			break
		}
	}
	return nil, "", firstCause
}

const resourceStep = "resource metadata"

// resourceURLs lists where the resource metadata may be, best first.
func (w *walk) resourceURLs(advertised []string) []string {
	origin := Origin(w.URL)
	host, secure := strings.CutPrefix(origin, "https://")
	var urls []string
	for _, raw := range advertised {
		if strings.HasPrefix(raw, "/") {
			raw = origin + raw
		} else if path, ok := strings.CutPrefix(raw, "http://"+host+"/"); ok && secure {
			raw = origin + "/" + path // the server is behind a TLS terminator
		}
		if u, err := ParseURL(raw); err != nil || u.Scheme == "http" && secure {
			w.note(resourceStep, raw, "skipped: not an https URL")
		} else {
			urls = append(urls, raw)
		}
	}
	root, path := origin+"/.well-known/oauth-protected-resource", pathOf(w.URL)
	urls = append(urls, root+path)
	if endpoint, _, _ := strings.Cut(w.URL, "?"); path != "" && strings.HasSuffix(endpoint, "/") {
		urls = append(urls, root+path+"/")
	}
	return Union(urls, []string{root})
}

// pickResource refuses metadata that would fetch a token for another server.
// Some servers list several names where one belongs.
func (w *walk) pickResource(names []string) (string, error) {
	var best string
	for _, name := range names {
		covers := Origin(name) == Origin(w.URL) && strings.HasPrefix(pathOf(w.URL)+"/", pathOf(name)+"/")
		if (covers || w.Resource == ResourceOff || w.Resource != "" && SameURL(name, w.Resource)) && len(name) > len(best) {
			best = name
		}
	}
	if best == "" {
		return "", refused("the resource metadata describes %[1]s, not the server %[2]s; if they are the same service, add `resource %[1]s`",
			Redact(names[0]), Redact(w.URL)).fixedBy("resource", names[0])
	}
	return best, nil
}

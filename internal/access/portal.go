package access

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// When a sign-in has lapsed, a portal such as oauth2-proxy takes the URL that
// authenticate shows it, and later brings the browser back there by GET. So
// that URL must hold all that the step needs, and no secret.

const sealedParam = "sealed="

// HideQuery seals the request's query in place, and returns it in the clear.
// It opens the query of a request that has come back from the portal.
func HideQuery(r *http.Request, keys *seal.Ring) string {
	const label = "hidden query"
	query := r.URL.RawQuery
	if sealed, ok := strings.CutPrefix(query, sealedParam); ok {
		sealed, _, _ = strings.Cut(sealed, "&") // some portals add parameters of their own
		if _, err := keys.OpenText(label, sealed, &query); err == nil {
			return query
		}
	}
	setQuery(r, sealedParam+keys.SealText(label, query))
	return query
}

// ShowQuery is HideQuery for a request that has nothing to hide. If r.PostForm has
// the field, that becomes the query. Slashes are escaped, since oauth2-proxy takes two
// in a row, as in a client's redirect_uri, for a redirect to another site.
func ShowQuery(r *http.Request, field string) string {
	query := strings.ReplaceAll(r.URL.RawQuery, "/", "%2F")
	if r.PostForm.Has(field) {
		query = url.Values{field: {r.PostForm.Get(field)}}.Encode()
	}
	setQuery(r, query)
	return query
}

func setQuery(r *http.Request, query string) {
	r.URL.RawQuery = query
	r.RequestURI = r.URL.RequestURI()
	for key, value := range map[string]string{"": r.RequestURI, ".query": query, ".prefixed_query": strings.TrimPrefix(r.RequestURI, r.URL.EscapedPath())} {
		Replacer(r).Set("http.request.orig_uri"+key, value)
	}
}

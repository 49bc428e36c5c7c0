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
	showQuery(r, sealedParam+keys.SealText(label, query))
	return query
}

// ShowField copies a field of a posted form into the request's query, and returns that.
func ShowField(r *http.Request, name string) string {
	if value := r.PostFormValue(name); r.PostForm.Has(name) {
		showQuery(r, url.Values{name: {value}}.Encode())
	}
	return r.URL.RawQuery
}

func showQuery(r *http.Request, query string) {
	r.URL.RawQuery = query
	r.RequestURI = r.URL.RequestURI()
	for key, value := range map[string]string{"": r.RequestURI, ".query": query, ".prefixed_query": "?" + query} {
		Replacer(r).Set("http.request.orig_uri"+key, value)
	}
}

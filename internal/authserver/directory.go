package authserver

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

const (
	maxDocument  = 64 << 10
	maxDocuments = 512
	minFreshness = 10 * time.Second // also the pause after a fetch that a copy has stood in for
	usualFresh   = 5 * time.Minute
	maxStaleness = 24 * time.Hour
)

// Directory finds clients by ID: a registration, or the URL of a metadata document.
type Directory struct {
	http    *oauth.HTTPClient
	pinned  map[string]Client
	copies  *lru.Cache[source, document]
	fetches singleflight.Group
}

// source is a URL, and the kind of document that is expected there.
type source struct{ kind, url string }

const (
	clientDocument = "client"
	keySet         = "keys"
)

// document is the last good copy from a source.
type document struct {
	body             []byte
	fetched, freshTo time.Time
	tried            time.Time // the latest fetch, good or not
}

// NewDirectory takes documents, by URL, that are never fetched.
func NewDirectory(http *oauth.HTTPClient, pinned map[string]string) (*Directory, error) {
	copies, err := lru.New[source, document](maxDocuments)
	d := &Directory{http: http, pinned: map[string]Client{}, copies: copies}
	for id, body := range pinned {
		if err := checkDocumentURL(id); err != nil {
			return nil, err
		}
		if d.pinned[id], err = readDocument(id, []byte(body)); err != nil {
			return nil, err
		}
	}
	return d, err
}

// Find returns the client with the ID.
func (d *Directory) Find(ctx context.Context, id string) (Client, error) {
	if c, ok := d.pinned[id]; ok {
		return c, nil
	}
	if !IsDocument(id) {
		return unpack(id)
	}
	if err := checkDocumentURL(id); err != nil {
		return Client{}, err
	}
	body, err := d.fetch(ctx, source{clientDocument, id}, false)
	if err != nil {
		return Client{}, err
	}
	return readDocument(id, body)
}

func checkDocumentURL(id string) error {
	if u, err := oauth.ParseURL(id); err != nil || len(id) > maxClientID || strings.Trim(u.Path, "/") == "" ||
		strings.Contains(u.Path+"/", "/../") || strings.Contains(u.Path+"/", "/./") {
		return Errorf(InvalidClient, "a client_id URL must be https and have a path, without dot segments, a password or a fragment")
	}
	return nil
}

// IsDocument reports whether a client ID is the URL of a metadata document.
func IsDocument(id string) bool {
	u, err := url.Parse(id)
	return err == nil && u.Host != ""
}

func readDocument(id string, body []byte) (Client, error) {
	var m metadata
	if json.Unmarshal(body, &m) != nil || m.ClientID != id || m.Name == "" {
		return Client{}, Errorf(InvalidClient, "the document at %s must be JSON with that exact URL as its client_id, and a client_name", oauth.Redact(id))
	}
	c, err := m.client()
	if err != nil {
		return c, Errorf(InvalidClient, "in the document at %s, %v", oauth.Redact(id), err)
	}
	if m.AuthMethod != "" && m.AuthMethod != oauth.AuthNone && m.AuthMethod != oauth.AuthJWT {
		return c, Errorf(InvalidClient, "the document at %s must use none or private_key_jwt: it cannot hold a secret", oauth.Redact(id))
	}
	c.jwksURI, c.jwks = m.JWKSURI, m.JWKS
	c.needJWT = m.AuthMethod == oauth.AuthJWT && !slices.Contains(m.AuthMethods, oauth.AuthNone)
	return c, nil
}

// fetch returns a document from the cache while it is fresh, and until it is a
// day old if its site is down. Any other failure ends the copy, and no failure is
// remembered. A caller who doubts the copy gets a new one, unless the URL has only
// just been tried.
func (d *Directory) fetch(ctx context.Context, from source, doubted bool) ([]byte, error) {
	body, err, _ := d.fetches.Do(from.kind+" "+from.url, func() (any, error) {
		doc, _ := d.copies.Get(from)
		if time.Since(doc.tried) < minFreshness || !doubted && time.Now().Before(doc.freshTo) {
			return doc.body, nil
		}
		reply, err := d.http.Get(context.WithoutCancel(ctx), from.url)
		now := time.Now()
		if err = from.check(reply, err); err == nil {
			doc = document{body: reply.Body, fetched: now, freshTo: now.Add(freshness(reply.Header.Get("Cache-Control")))}
		} else if e, _ := errors.AsType[*Error](err); e.Code != Unavailable || now.Sub(doc.fetched) >= maxStaleness {
			d.copies.Remove(from)
			return []byte(nil), err
		}
		doc.tried = now
		d.copies.Add(from, doc)
		return doc.body, nil
	})
	return body.([]byte), err
}

// check judges the outcome of a fetch. Its error is Unavailable if that says
// nothing about the document, and InvalidClient if the document is gone or unfit.
func (from source) check(reply oauth.Reply, err error) error {
	where := oauth.Redact(from.url)
	switch status := reply.Status; {
	case oauth.Is(err, oauth.Refused):
		return Errorf(InvalidClient, "%v", err)
	case err != nil:
		return Errorf(Unavailable, "%v", err)
	case status >= 500, status == http.StatusTooManyRequests, status == http.StatusRequestTimeout, reply.Header.Get("Cf-Mitigated") != "":
		return Errorf(Unavailable, "%s answers with %s; try again, or have the operator pin it with `client_document`", where, reply.Describe())
	case status != http.StatusOK:
		return Errorf(InvalidClient, "%s answers with %s; if that site blocks the gateway, the operator can pin the client with `client_document`", where, reply.Describe())
	case len(reply.Body) > maxDocument:
		return Errorf(InvalidClient, "%s is larger than the limit of 64 KiB", where)
	case !json.Valid(reply.Body):
		return Errorf(InvalidClient, "%s does not answer with JSON", where)
	case from.kind == clientDocument:
		_, err = readDocument(from.url, reply.Body)
	case len(keysIn(reply.Body)) == 0:
		return Errorf(InvalidClient, "%s is not a key set with any keys", where)
	}
	return err
}

var maxAge = regexp.MustCompile(`(?i)\bmax-age=(\d{1,8})|no-store|no-cache`)

func freshness(cacheControl string) time.Duration {
	m := maxAge.FindStringSubmatch(cacheControl)
	if m == nil {
		return usualFresh
	}
	seconds, _ := strconv.Atoi(m[1])
	return min(time.Duration(seconds)*time.Second, time.Hour)
}

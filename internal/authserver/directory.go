package authserver

import (
	"context"
	"encoding/json"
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
	minFreshness = 10 * time.Second // also the pause after a failed fetch
	usualFresh   = 5 * time.Minute
	maxStaleness = 24 * time.Hour
)

// Directory finds clients by ID: a registration, or the URL of a metadata document.
type Directory struct {
	http    *oauth.HTTPClient
	pinned  map[string]Client
	copies  *lru.Cache[string, document]
	fetches singleflight.Group
}

// document is the last good copy of a URL, or why there is none.
type document struct {
	body             []byte
	err              error
	fetched, freshTo time.Time
	tried            time.Time // the latest fetch, good or not
}

// NewDirectory takes documents, by URL, that are never fetched.
func NewDirectory(http *oauth.HTTPClient, pinned map[string]string) (*Directory, error) {
	copies, err := lru.New[string, document](maxDocuments)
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
	body, err := d.fetch(ctx, id, false)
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

// fetch returns a URL's body from the cache while it is fresh, and for a day
// longer if the URL stops answering. A caller who doubts the copy gets a new
// one, unless the URL has only just been tried.
func (d *Directory) fetch(ctx context.Context, target string, doubted bool) ([]byte, error) {
	got, _, _ := d.fetches.Do(target, func() (any, error) {
		doc, _ := d.copies.Get(target)
		if time.Since(doc.tried) < minFreshness || !doubted && time.Now().Before(doc.freshTo) {
			return doc, nil
		}
		reply, err := d.http.Get(context.WithoutCancel(ctx), target)
		now := time.Now()
		switch {
		case err == nil && reply.OK() && len(reply.Body) > maxDocument:
			doc = document{err: Errorf(InvalidClient, "%s is larger than the limit of 64 KiB", oauth.Redact(target))}
		case err == nil && reply.OK() && json.Valid(reply.Body):
			doc = document{body: reply.Body, fetched: now, freshTo: now.Add(freshness(reply.Header.Get("Cache-Control")))}
		case oauth.Is(err, oauth.Refused):
			doc = document{err: Errorf(InvalidClient, "%v", err)}
		case now.Sub(doc.fetched) < maxStaleness:
		case err == nil && reply.OK():
			doc = document{err: Errorf(InvalidClient, "%s does not answer with JSON", oauth.Redact(target))}
		case err == nil:
			doc = document{err: Errorf(Unavailable, "%s answers with %s; try again, or have the operator pin it with `client_document`", oauth.Redact(target), reply.Describe())}
		default:
			doc = document{err: Errorf(Unavailable, "%v", err)}
		}
		doc.tried = now
		d.copies.Add(target, doc)
		return doc, nil
	})
	doc := got.(document)
	return doc.body, doc.err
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

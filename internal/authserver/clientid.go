package authserver

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

const (
	idPrefix    = "mcpc_"
	maxClientID = 4096

	// shortClientID leaves room for the tokens in a client's store on Windows.
	shortClientID = 400

	// uriDigestLength is 72 bits. Anyone may register any URI, so all that a forged
	// match could gain is a code that this one client's ID redeems.
	uriDigestLength = 12
)

// pack returns the client's ID, which holds its registration. The tag is a checksum.
func (c Client) pack() string {
	packed, _ := json.Marshal(c)
	return seal.Sign("", idPrefix, idPrefix+base64.RawURLEncoding.EncodeToString(packed))
}

// shortened returns the client with an ID of at most shortClientID, as far as that
// can be had. A digest is enough to know a redirect URI again, so the URIs give
// way first, from the longest on, unless the name is very long.
func (c Client) shortened() Client {
	c.RedirectURIs = slices.SortedStableFunc(slices.Values(c.RedirectURIs), func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	for len(c.pack()) > shortClientID {
		switch name := []rune(c.Name); {
		case len(c.RedirectURIs) > 0 && len(c.Name) <= maxName:
			if !c.hasDigestOf(c.RedirectURIs[0]) {
				c.URIDigests += c.digestOf(c.RedirectURIs[0])
			}
			c.RedirectURIs = c.RedirectURIs[1:]
		case len(name) > minName:
			c.Name = string(name[:len(name)-1])
		default:
			return c
		}
	}
	return c
}

func (c Client) digestOf(uri string) string {
	return seal.Digest(c.Nonce + " " + withoutLoopbackPort(uri))[:uriDigestLength]
}

func (c Client) hasDigestOf(uri string) bool {
	digest := c.digestOf(uri)
	for known := range slices.Chunk([]byte(c.URIDigests), uriDigestLength) {
		if string(known) == digest {
			return true
		}
	}
	return false
}

// unpack reads a client ID from Register, and checks it as if it were new.
func unpack(id string) (Client, error) {
	text, ok := seal.Verify("", idPrefix, id)
	packed, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(text, idPrefix))
	var sent Client
	if ok && err == nil && len(id) <= maxClientID && json.Unmarshal(packed, &sent) == nil {
		if c, err := (metadata{Name: sent.Name, RedirectURIs: sent.RedirectURIs}).client(); err == nil || sent.URIDigests != "" {
			c.SecretDigest, c.Nonce, c.URIDigests = sent.SecretDigest, sent.Nonce, sent.URIDigests
			return c, nil
		}
	}
	return Client{}, Errorf(InvalidClient, "the client_id is not known here; the client has to register again")
}

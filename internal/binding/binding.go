// Package binding ties to a caller the two things that a server hands out and
// that the caller brings back: an MCP session ID, and on the HTTP+SSE transport
// a URL to post messages to. Nobody else can then use them.
package binding

import (
	"context"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// part holds the signing key. It is stored, and not derived from the encryption
// key, so that what it has signed outlives a change of that key.
const part = record.Part[string]("signing_key")

// KeyID names the record of the signing key of the gateway with that public URL.
func KeyID(gateway string) record.ID {
	return record.ID{Holder: record.Nobody, Name: record.Hash("signing key", gateway)}
}

// Memory is a process's copy of a gateway's signing key. Its zero value is ready.
type Memory struct {
	key    atomic.Pointer[Key]
	making task.Shared[string]
}

// Key is the signing key.
type Key struct {
	secret string
	ring   *seal.Ring
	stamp  record.Stamp
}

// Key returns the cluster's signing key, and makes it on first use.
func (m *Memory) Key(ctx context.Context, store record.Store, gateway string) (*Key, error) {
	if key := m.Latest(); key != nil {
		if fresh, err := store.Fresh(ctx, record.Nobody, key.stamp, time.Now()); err != nil {
			return nil, err
		} else if fresh {
			return key, nil
		}
	}
	key := new(Key)
	id, err := record.FirstOpenable(KeyID(gateway), func(id record.ID) (err error) {
		key.secret, key.stamp, err = part.ReadStamped(ctx, store, id, record.FirstUse)
		return err
	})
	if err == nil && key.secret == "" {
		key.secret, err = m.making.Run(ctx, id.String()+key.stamp.Value, func() (string, error) {
			secret, err := part.Change(context.Background(), store, id, makeSecret)
			if err == nil && id != KeyID(gateway) { // other nodes may still have the key that it stands in for
				err = store.Ring(record.Nobody)
			}
			return secret, err
		})
	}
	if err == nil {
		key.ring, err = seal.Parse([]string{key.secret})
	}
	if err != nil {
		return nil, err
	}
	m.key.Store(key)
	return key, nil
}

// Latest returns the key as it was last read, or nil. It needs no storage.
func (m *Memory) Latest() *Key { return m.key.Load() }

func makeSecret(secret *string) error {
	if *secret != "" {
		return record.ErrNoChange
	}
	*secret = seal.NewKey()
	return nil
}

// The purposes, each of which has a label of its own.
const (
	forSessionID  = "Mcp-Session-Id"
	forMessageURL = "endpoint"
)

func label(purpose string, c session.Connection) string {
	return purpose + string(c.ID.Holder[:]) + string(c.ID.Name[:]) + c.Caller.Actor
}

// SignSessionID returns the ID to give to the caller.
func (k *Key) SignSessionID(c session.Connection, id string) string {
	return seal.Sign(k.secret, label(forSessionID, c), id)
}

// VerifySessionID returns the server's own ID, if signed was given to this caller.
func (k *Key) VerifySessionID(c session.Connection, signed string) (id string, ok bool) {
	return seal.Verify(k.secret, label(forSessionID, c), signed)
}

// SealMessageURL returns the text to give to the caller in place of the URL.
func (k *Key) SealMessageURL(c session.Connection, u *url.URL) string {
	return k.ring.SealText(label(forMessageURL, c), u.String())
}

// OpenMessageURL returns the server's own URL, if sealed was given to this caller.
func (k *Key) OpenMessageURL(c session.Connection, sealed string) (*url.URL, bool) {
	var text string
	if _, err := k.ring.OpenText(label(forMessageURL, c), sealed, &text); err != nil {
		return nil, false
	}
	u, err := c.Server.MessageURL(text) // checked again, in case the signing key has leaked
	return u, err == nil
}

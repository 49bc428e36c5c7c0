// Package seal encrypts what the gateway stores or hands out.
//
// A box is a version byte, an 8-byte key ID, a 24-byte nonce and an
// XChaCha20-Poly1305 ciphertext. It opens only under the label that it was
// sealed with, so it cannot be moved to another record or purpose.
package seal

import (
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	jsonv1 "github.com/go-json-experiment/json/v1"
	"golang.org/x/crypto/chacha20poly1305"
)

const (
	version    = 1
	keySize    = 32
	nonceAt    = 1 + len(KeyID{})
	headerSize = nonceAt + chacha20poly1305.NonceSizeX
)

// ErrUnreadable marks a box that the ring cannot open.
var ErrUnreadable = errors.New("cannot be opened")

// KeyID names a key without revealing it.
type KeyID [8]byte

// Ring is a list of keys. The first seals; all open.
type Ring struct{ keys atomic.Pointer[keyList] }

type keyList struct {
	ids     []KeyID
	ciphers []cipher.AEAD
	tagKeys []string
}

// NewKey returns a random key in the form that Parse takes.
func NewKey() string {
	key := make([]byte, keySize)
	rand.Read(key)
	return base64.StdEncoding.EncodeToString(key)
}

// Parse reads keys in either base64 alphabet, padded or not.
func Parse(keys []string) (*Ring, error) {
	if len(keys) == 0 {
		return nil, errors.New("no key given")
	}
	r := new(keyList)
	for i, text := range keys {
		text = strings.NewReplacer("-", "+", "_", "/").Replace(strings.TrimRight(text, "="))
		key, err := base64.RawStdEncoding.DecodeString(text)
		if err != nil {
			return nil, fmt.Errorf("key %d is not base64", i+1)
		}
		if len(key) != keySize {
			return nil, fmt.Errorf("key %d is base64 of %d bytes, not %d", i+1, len(key), keySize)
		}
		derived, err := hkdf.Key(sha256.New, key, nil, "mcp_oauth seal v1", keySize+len(KeyID{})+keySize)
		if err != nil {
			return nil, err
		}
		aead, err := chacha20poly1305.NewX(derived[:keySize])
		if err != nil {
			return nil, err
		}
		r.ids = append(r.ids, KeyID(derived[keySize:]))
		r.tagKeys = append(r.tagKeys, string(derived[keySize+len(KeyID{}):]))
		r.ciphers = append(r.ciphers, aead)
	}
	ring := new(Ring)
	ring.keys.Store(r)
	return ring, nil
}

// Replace gives the ring another's keys. It is safe while the ring is in use.
func (r *Ring) Replace(with *Ring) { r.keys.Store(with.keys.Load()) }

// First returns the ID of the key that seals.
func (r *Ring) First() KeyID { return r.keys.Load().ids[0] }

// Has reports whether the ring holds the key.
func (r *Ring) Has(id KeyID) bool { return slices.Contains(r.keys.Load().ids, id) }

// Seal encrypts the JSON form of v under the first key. That form is the one
// of encoding/json, except that the tag `json:",embed"` is understood.
func (r *Ring) Seal(label string, v any) []byte {
	plain, err := jsonv1.Marshal(v)
	if err != nil {
		panic(err) // callers seal only plain data
	}
	box := make([]byte, headerSize, headerSize+len(plain)+chacha20poly1305.Overhead)
	box[0] = version
	keys := r.keys.Load()
	copy(box[1:], keys.ids[0][:])
	rand.Read(box[nonceAt:])
	return keys.ciphers[0].Seal(box, box[nonceAt:], plain, []byte(label))
}

// Open decrypts box into v and tells which key sealed it.
func (r *Ring) Open(label string, box []byte, v any) (KeyID, error) {
	if len(box) < headerSize || box[0] != version {
		return KeyID{}, fmt.Errorf("%w: it is damaged or was written by a later version", ErrUnreadable)
	}
	id, keys := KeyID(box[1:nonceAt]), r.keys.Load()
	i := slices.Index(keys.ids, id)
	if i < 0 {
		return id, fmt.Errorf("%w: it was sealed with a key that is not in encryption_key", ErrUnreadable)
	}
	plain, err := keys.ciphers[i].Open(nil, box[nonceAt:headerSize], box[headerSize:], []byte(label))
	if err != nil || jsonv1.Unmarshal(plain, v) != nil {
		return id, fmt.Errorf("%w: it is damaged or belongs elsewhere", ErrUnreadable)
	}
	return id, nil
}

// SealText is Seal for URLs, headers and forms.
func (r *Ring) SealText(label string, v any) string {
	return base64.RawURLEncoding.EncodeToString(r.Seal(label, v))
}

// OpenText opens the result of SealText.
func (r *Ring) OpenText(label, text string, v any) (KeyID, error) {
	box, err := base64.RawURLEncoding.Strict().DecodeString(text)
	if err != nil {
		return KeyID{}, fmt.Errorf("%w: it is damaged", ErrUnreadable)
	}
	return r.Open(label, box, v)
}

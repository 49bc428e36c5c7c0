package record

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
)

// Identity is who is calling. Its parts are compared byte for byte.
type Identity struct {
	Tenant string `json:"tenant,omitempty"`
	Actor  string `json:"actor,omitempty"`
}

// HolderID returns the holder of the person's records. Without an actor, it is
// the holder of what the whole tenant shares.
func (who Identity) HolderID() HolderID { return Hash("person", who.Tenant, who.Actor) }

// HolderID says whose a record is.
type HolderID [16]byte

// Nobody holds the records that are the gateway's own.
var Nobody = HolderID(Hash("gateway"))

func (h HolderID) String() string { return hex.EncodeToString(h[:]) }

// Shards is the number of groups into which holders are divided.
const Shards = 256

// Shard returns the holder's group.
func (h HolderID) Shard() byte { return h[0] }

// ID names a record. It is made of hashes, since backends use keys as paths.
type ID struct {
	Holder HolderID
	Name   [16]byte
}

func (id ID) String() string { return fmt.Sprintf("%s-%x", id.Holder, id.Name) }

// Hash is unambiguous: each part is preceded by its length.
func Hash(parts ...string) [16]byte {
	buf := make([]byte, 0, 256)
	for _, part := range parts {
		buf = append(binary.AppendUvarint(buf, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(buf)
	return [16]byte(sum[:])
}

// ParseHash reads a hash in hex.
func ParseHash(text string) (hash [16]byte, ok bool) {
	raw, err := hex.DecodeString(text)
	copy(hash[:], raw)
	return hash, err == nil && len(raw) == len(hash)
}

package record

import (
	"errors"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Unopened is a store's seal.ErrUnreadable, with what it knows of the ways on.
type Unopened struct {
	Err        error
	KeyMissing bool   // the record is probably whole, and its key would bring it back
	ClearAt    string // the page on which its holder can disconnect it, if they can
}

func (e *Unopened) Error() string { return e.Err.Error() }
func (e *Unopened) Unwrap() error { return e.Err }

// Some records, such as a registration, can simply be made again. If one cannot be
// opened, a stand-in under another ID takes its place. The record itself stays, so
// nothing is destroyed, and it is in use again once its key or a backup is back.

const maxStandIns = 8

// StandIns returns the ID, followed by those of its stand-ins in the order of use.
func (id ID) StandIns() []ID {
	ids := []ID{id}
	for range maxStandIns {
		id.Name = Hash("stand-in", string(id.Name[:]))
		ids = append(ids, id)
	}
	return ids
}

// FirstOpenable calls read for the record, and then for each stand-in, until one
// can be opened or is absent. It returns that one's ID, and the error of its read.
func FirstOpenable(id ID, read func(ID) error) (_ ID, err error) {
	for _, id = range id.StandIns() {
		if err = read(id); !errors.Is(err, seal.ErrUnreadable) {
			break
		}
	}
	return id, err
}

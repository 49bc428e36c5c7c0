package record

import (
	"context"
	"fmt"
	"reflect"

	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// Part is the name under which records hold a value of type T.
//
// So that no edit loses what a later version has stored, T and every struct
// inside it need a field for the JSON members that they do not know:
//
//	Unknown jsontext.Value `json:",embed"`
type Part[T any] string

// In returns the part's value in r, which is zero if r has none.
func (p Part[T]) In(r Record) (none T, err error) {
	switch value, whole := p.Salvage(r); {
	case whole:
		return value, nil
	case r.Newer():
		return none, ErrNewer
	}
	return none, fmt.Errorf("the stored record %w: it is damaged", seal.ErrUnreadable)
}

// Salvage returns as much of the part's value as can be read, and whether that is all of it.
func (p Part[T]) Salvage(r Record) (value T, whole bool) {
	text := r.Parts[string(p)]
	whole = text == nil || jsonv1.Unmarshal(text, &value) == nil
	return value, whole
}

// Put sets the part's value in r. The zero value removes the part.
func (p Part[T]) Put(r *Record, value T) {
	if reflect.ValueOf(&value).Elem().IsZero() {
		delete(r.Parts, string(p))
		return
	}
	text, err := jsonv1.Marshal(value)
	if err != nil {
		panic(err) // parts are plain data
	}
	if r.Parts == nil {
		r.Parts = map[string]jsontext.Value{}
	}
	r.Parts[string(p)] = text
}

// Edit makes an edit of the record out of an edit of the part.
func (p Part[T]) Edit(edit func(*T) error) Edit {
	return func(r *Record) error {
		value, err := p.In(*r)
		if err == nil {
			err = edit(&value)
		}
		if err == nil {
			p.Put(r, value)
		}
		return err
	}
}

// Read is Store.Read for the part.
func (p Part[T]) Read(ctx context.Context, s Store, id ID) (value T, err error) {
	r, err := s.Read(ctx, id)
	if err != nil {
		return value, err
	}
	return p.In(r)
}

// ReadStamped is Store.ReadStamped for the part.
func (p Part[T]) ReadStamped(ctx context.Context, s Store, id ID, why Purpose) (value T, stamp Stamp, err error) {
	r, stamp, err := s.ReadStamped(ctx, id, why)
	if err == nil {
		value, err = p.In(r)
	}
	return value, stamp, err
}

// Change is the function Change for the part. It returns the value as the edit
// last left it, even if that refused.
func (p Part[T]) Change(ctx context.Context, s Store, id ID, edit func(*T) error) (value T, err error) {
	err = Change(ctx, s, id, p.editInto(&value, edit))
	return value, err
}

// Own is Store.Own for the part. It returns the value as Change does.
func (p Part[T]) Own(ctx context.Context, s Store, id ID, edit func(*T) error) (owned Owned[T], value T, err error) {
	owned.part = p
	owned.lease, owned.record, err = s.Own(ctx, id, p.editInto(&value, edit))
	return owned, value, err
}

func (p Part[T]) editInto(result *T, edit func(*T) error) Edit {
	return p.Edit(func(value *T) error {
		err := edit(value)
		*result = *value
		return err
	})
}

// Owned is a Lease seen through one part.
type Owned[T any] struct {
	part   Part[T]
	lease  Lease
	record Record
}

// Generation is the record's.
func (o Owned[T]) Generation() uint64 { return o.record.Generation }

// Save writes the value and keeps the lease.
func (o Owned[T]) Save(value T) error {
	o.part.Put(&o.record, value)
	return o.lease.Save(o.record)
}

// Release writes the value and gives the record up.
func (o Owned[T]) Release(value T) error {
	o.part.Put(&o.record, value)
	return o.lease.Release(o.record)
}

// Commit is Lease.Commit for the part.
func (o Owned[T]) Commit(merge func(*T) error) error { return o.lease.Commit(o.part.Edit(merge)) }

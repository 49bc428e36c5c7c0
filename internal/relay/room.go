package relay

import (
	"context"
	"errors"
	"io"
)

// ErrTooLarge is the error of a reply that is over its limit.
var ErrTooLarge = errors.New("the reply is too large to check")

// Room is the memory for one reply, or one event after another, that must be
// held whole. It counts against the same budget as request bodies.
type Room struct {
	ctx    context.Context // ends a wait for the budget
	limit  int64
	claim  claim
	buffer *[]byte
}

// NewRoom returns an empty room for replies of up to limit bytes.
func NewRoom(ctx context.Context, payer Payer, limit int64) *Room {
	return &Room{ctx: ctx, limit: limit, claim: claim{budget: processBudget, payer: payer, reply: true}}
}

// Grow returns held with a capacity of at least size. It may move the bytes,
// after which the old slice must not be used, and it may wait for the budget.
func (r *Room) Grow(held []byte, size int) ([]byte, error) {
	if size <= cap(held) {
		return held, nil
	}
	// Outgrown buffers take memory until they are collected. Large steps keep them few and small.
	step := min(4*int64(cap(held)), r.limit)
	next := bufferSize(max(int64(size), step, smallBody))
	if err := r.claim.await(r.ctx, next); err != nil {
		return held, err
	}
	buffer := getBuffer(next)
	held = append((*buffer)[:0], held...)
	if r.buffer != nil {
		putBuffer(r.buffer)
	}
	r.buffer = buffer
	return held, nil
}

// Release empties the room, which can then be used again.
func (r *Room) Release() {
	if r.buffer != nil {
		putBuffer(r.buffer)
	}
	r.buffer = nil
	r.claim.drop()
}

// ReadAll reads a reply of the given length, or -1. The result lasts until Release.
func (r *Room) ReadAll(from io.Reader, length int64) (data []byte, err error) {
	if length > r.limit {
		return nil, ErrTooLarge
	}
	for err == nil {
		if len(data) < cap(data) {
			var n int
			n, err = from.Read(data[len(data):cap(data)])
			data = data[:len(data)+n]
			continue
		}
		var arrived [1]byte // room is made only for a reply that goes on
		if _, err = io.ReadFull(from, arrived[:]); err != nil {
			break
		}
		if int64(len(data)) >= r.limit {
			return nil, ErrTooLarge
		}
		if data, err = r.Grow(data, max(len(data)+1, int(length))); err == nil {
			data = append(data, arrived[0])
		}
	}
	switch {
	case !errors.Is(err, io.EOF):
		return nil, err
	case int64(len(data)) > r.limit:
		return nil, ErrTooLarge
	}
	return data, nil
}

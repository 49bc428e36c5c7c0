// Package relay moves bytes between callers and servers: request bodies that
// can be sent twice, replies, and streams that end when access does.
package relay

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
)

// DefaultMaxBody is the default of max_request_body.
const DefaultMaxBody = 16 << 20

const (
	smallBody   = 4 << 10 // up to this size, a body is not worth a pooled buffer
	bodyTimeout = time.Minute
)

// Reader reads a request's body whole before it is sent, since a replay needs it again.
type Reader struct {
	limit  int64
	budget *budget
}

// NewReader returns a reader for bodies of at most limit bytes.
func NewReader(limit int64) *Reader {
	return &Reader{limit: limit, budget: processBudget}
}

// Body is a request's body in memory.
type Body struct {
	Data  []byte
	large *largeBuffer // behind Data, unless it is small
}

// Large reports whether the body holds memory that should be released early.
func (b Body) Large() bool { return b.large != nil }

// Release gives the memory back, once the transport has finished with it too.
func (b Body) Release() {
	if b.large != nil {
		b.large.release()
	}
}

// Read returns the whole body of a request that began at begun.
func (br *Reader) Read(r *http.Request, payer Payer, begun time.Time) (b Body, err error) {
	if r.ContentLength == 0 {
		return b, nil
	}
	b, err = br.grow(b, max(r.ContentLength, 0), payer)
	for err == nil && int64(len(b.Data)) != r.ContentLength {
		var n int
		if len(b.Data) < cap(b.Data) {
			n, err = r.Body.Read(b.Data[len(b.Data):cap(b.Data)])
			b.Data = b.Data[:len(b.Data)+n]
		} else {
			b, err = br.readOn(b, r.Body, payer)
		}
		if err == nil && int64(len(b.Data)) != r.ContentLength && time.Since(begun) > bodyTimeout {
			err = os.ErrDeadlineExceeded
		}
	}
	if err == nil || errors.Is(err, io.EOF) {
		return b, nil
	}
	b.Release()
	if _, capped := errors.AsType[*http.MaxBytesError](err); capped {
		return Body{}, problem.New(http.StatusRequestEntityTooLarge, "The request's body is over the limit of the site's request_body directive.")
	}
	if _, explained := errors.AsType[*problem.Problem](err); explained {
		return Body{}, err
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return Body{}, problem.New(http.StatusRequestTimeout, "The request's body did not arrive within a minute.")
	}
	return Body{}, problem.New(http.StatusBadRequest, "The request's body broke off.")
}

// readOn makes more room for a body of unknown length, but only for a byte that has arrived.
func (br *Reader) readOn(b Body, from io.Reader, payer Payer) (Body, error) {
	var arrived [1]byte
	if _, err := io.ReadFull(from, arrived[:]); err != nil {
		return b, err
	}
	size := int64(len(b.Data))
	next := max(2*size, freeBody)
	if size == 0 {
		next = smallBody / 2
	}
	b, err := br.grow(b, max(min(next, br.limit), size+1), payer)
	if err == nil {
		b.Data = append(b.Data, arrived[0])
	}
	return b, err
}

// grow moves b to a buffer of the given size.
func (br *Reader) grow(b Body, size int64, payer Payer) (Body, error) {
	if size > br.limit {
		return b, problem.New(http.StatusRequestEntityTooLarge, "The request's body is over the limit of %d bytes. The operator can raise max_request_body.", br.limit)
	}
	if size <= smallBody {
		return Body{Data: append(make([]byte, 0, size), b.Data...)}, nil
	}
	large := largeBuffers.Get().(*largeBuffer)
	large.claim = claim{budget: br.budget, payer: payer}
	if err := large.claim.raise(bufferSize(size)); err != nil {
		return b, err
	}
	large.bytes = getBuffer(size)
	large.users.Store(1)
	defer b.Release()
	return Body{append((*large.bytes)[:0:size], b.Data...), large}, nil
}

// largeBuffer returns to its pool when the handler and the transport, which
// may be the later of the two, have both let go.
type largeBuffer struct {
	bytes *[]byte
	users atomic.Int32
	claim claim
}

var largeBuffers = sync.Pool{New: func() any { return new(largeBuffer) }}

func (l *largeBuffer) release() {
	if l.users.Add(-1) == 0 {
		putBuffer(l.bytes)
		l.bytes = nil
		l.claim.drop()
		largeBuffers.Put(l)
	}
}

// Open returns a reader for the transport.
func (b Body) Open() (io.ReadCloser, error) {
	if b.large == nil {
		return io.NopCloser(bytes.NewReader(b.Data)), nil // net/http sends this type along with the headers
	}
	b.large.users.Add(1)
	return &largeReader{rest: b.Data, buffer: b.large}, nil
}

// largeReader is safe to close during a read, as HTTP/2 may.
type largeReader struct {
	mu     sync.Mutex
	rest   []byte
	buffer *largeBuffer
}

func (r *largeReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := copy(p, r.rest)
	if r.rest = r.rest[n:]; len(r.rest) == 0 {
		return n, io.EOF
	}
	return n, nil
}

func (r *largeReader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.buffer != nil {
		r.buffer.release()
	}
	r.rest, r.buffer = nil, nil
	return nil
}

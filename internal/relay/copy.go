package relay

import (
	"errors"
	"io"
	"sync"
)

const (
	idleChunk = 2 << 10
	busyChunk = 60 << 10 // with its framing, one piece for Caddy and for TCP
)

var (
	idleChunks = sync.Pool{New: func() any { return new([idleChunk]byte) }}
	busyChunks = sync.Pool{New: func() any { return new([busyChunk]byte) }}
)

// Copy copies a reply of the given length, or -1. It calls flush, if any,
// before it waits for more. A stream gets a big buffer only while it fills the
// one it has, so that an idle one holds little.
func Copy(to io.Writer, from io.Reader, length int64, flush func() error) error {
	small := idleChunks.Get().(*[idleChunk]byte)
	defer idleChunks.Put(small)
	for busy := length > idleChunk; ; {
		var big *[busyChunk]byte
		buffer := small[:]
		if busy {
			big = busyChunks.Get().(*[busyChunk]byte)
			buffer = big[:]
		}
		n, err := from.Read(buffer)
		var writeErr error
		if n > 0 {
			if _, writeErr = to.Write(buffer[:n]); writeErr == nil && err == nil && flush != nil {
				writeErr = flush()
			}
		}
		if big != nil {
			busyChunks.Put(big)
		}
		switch {
		case writeErr != nil:
			return writeErr
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		busy = length > idleChunk || n == len(buffer)
	}
}

package relay

import (
	"math/bits"
	"sync"
	"weak"
)

// Buffers come in powers of two, and are used again.
//
// A sync.Pool keeps what is put into it through a collection, which then doubles
// the heap's allowance for it, and it hides some from other processors. With huge
// buffers, that would cost several times the budget. So those are held only weakly.
const hugeBuffer = 4 << 20

var (
	pools [bits.UintSize]sync.Pool

	hugeMu sync.Mutex
	huge   [bits.UintSize][]weak.Pointer[[]byte]
)

func sizeClass(size int64) int { return bits.Len64(uint64(size - 1)) }

// bufferSize is how much memory a buffer for size bytes takes.
func bufferSize(size int64) int64 { return 1 << sizeClass(size) }

func getBuffer(size int64) (buffer *[]byte) {
	if class := sizeClass(size); bufferSize(size) < hugeBuffer {
		buffer, _ = pools[class].Get().(*[]byte)
	} else {
		hugeMu.Lock()
		for n := len(huge[class]); n > 0 && buffer == nil; n-- {
			buffer, huge[class] = huge[class][n-1].Value(), huge[class][:n-1]
		}
		hugeMu.Unlock()
	}
	if buffer == nil {
		buffer = new(make([]byte, bufferSize(size)))
	}
	return buffer
}

func putBuffer(buffer *[]byte) {
	class := sizeClass(int64(len(*buffer)))
	if len(*buffer) < hugeBuffer {
		pools[class].Put(buffer)
		return
	}
	hugeMu.Lock()
	defer hugeMu.Unlock()
	huge[class] = append(huge[class], weak.Make(buffer))
}

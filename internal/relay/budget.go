package relay

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// budget bounds the memory of the large request bodies held at once. No one
// person, and no one stalled server, can use it up for the others.
type budget struct {
	size int64
	mu   sync.Mutex
	used map[any]int64 // by person, by server, and under nil in all
}

// Payer is whose shares of the budget a body counts against.
type Payer struct {
	Caller record.Identity
	Server string
}

// largeBuffer returns to its pool when the handler and the transport, which
// may be the later of the two, have both let go.
type largeBuffer struct {
	bytes  []byte
	users  atomic.Int32
	budget *budget
	payer  Payer
}

// largeBuffers has a pool for each power of two.
var largeBuffers [bits.UintSize]sync.Pool

func sizeClass(size int64) int { return bits.Len64(uint64(size - 1)) }

func (b *budget) take(size int64, p Payer) (*largeBuffer, error) {
	class := sizeClass(size)
	if !b.charge(1<<class, p) {
		return nil, problem.Unavailable(time.Second, "The gateway is holding too many large requests. Try again.")
	}
	buffer, _ := largeBuffers[class].Get().(*largeBuffer)
	if buffer == nil {
		buffer = &largeBuffer{bytes: make([]byte, 1<<class)}
	}
	buffer.budget, buffer.payer = b, p
	buffer.users.Store(1)
	return buffer, nil
}

// freeBody is the size up to which a body is never refused for want of room.
const freeBody = 32 << 10

func (b *budget) charge(amount int64, p Payer) bool {
	if max(amount, -amount) <= freeBody {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used[p.Caller]+amount > b.size/2 || b.used[p.Server]+amount > b.size/4*3 || b.used[nil]+amount > b.size {
		return false
	}
	for _, account := range []any{p.Caller, p.Server, nil} {
		if b.used[account] += amount; b.used[account] == 0 {
			delete(b.used, account)
		}
	}
	return true
}

func (l *largeBuffer) release() {
	if size := int64(len(l.bytes)); l.users.Add(-1) == 0 {
		l.budget.charge(-size, l.payer)
		largeBuffers[sizeClass(size)].Put(l)
	}
}

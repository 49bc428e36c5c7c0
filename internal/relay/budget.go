package relay

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

const (
	// freeBody is the size up to which nothing is refused or kept waiting for want of room.
	freeBody = 32 << 10

	minBudget = 256 << 20

	// roomPatience is how long a reply waits for room. Clients time out at a minute.
	roomPatience = 45 * time.Second
)

// processBudget is for all handlers and configs, since they share the memory.
var processBudget = newBudget(minBudget)

// FitBudget sizes the process's budget for the largest max_request_body in use.
func FitBudget(maxBody int64) {
	b := processBudget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.size = max(minBudget, 8*maxBody)
	b.admit()
}

// budget bounds the memory of all that is held whole: request bodies, and the
// replies that tool rules check. One person, one stalled server, and all
// replies together each get only a part of it.
//
// A request that finds no room is refused, and can be sent again. A reply waits
// instead. Replies that each hold a part and want more could wait for each other
// for ever, so one at a time may go on outside the budget.
type budget struct {
	mu        sync.Mutex
	size      int64
	used      map[any]int64 // by the account of each share
	waiting   []waiter      // oldest first
	overdrawn *claim        // the one outside the budget, if any
}

func newBudget(size int64) *budget { return &budget{size: size, used: map[any]int64{}} }

// Payer is whose shares of the budget a body counts against.
type Payer struct {
	Caller record.Identity
	Server string
}

// claim is what one body or reply has of the budget.
type claim struct {
	budget *budget
	payer  Payer
	reply  bool
	amount int64
	made   bool // it may be in the books; only its owner uses this field
}

type waiter struct {
	claim    *claim
	amount   int64
	admitted chan struct{}
}

func errNoRoom() error {
	return problem.Unavailable(time.Second, "The gateway is holding too many large requests and replies. Try again.")
}

// raise makes the claim as large as amount, or fails at once.
func (c *claim) raise(amount int64) error {
	if amount <= freeBody {
		return nil
	}
	c.made = true
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	if !c.budget.grant(c, amount) {
		return errNoRoom()
	}
	return nil
}

// await is raise for a claim that waits its turn.
func (c *claim) await(ctx context.Context, amount int64) error {
	if c.raise(amount) == nil {
		return nil
	}
	b, w := c.budget, waiter{c, amount, make(chan struct{})}
	b.mu.Lock()
	b.waiting = append(b.waiting, w)
	b.admit()
	b.mu.Unlock()

	ctx, cancel := context.WithTimeoutCause(ctx, roomPatience, errNoRoom())
	defer cancel()
	select {
	case <-w.admitted:
		return nil
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting = slices.DeleteFunc(b.waiting, func(other waiter) bool { return other == w })
	return context.Cause(ctx)
}

// drop gives all of the claim back.
func (c *claim) drop() {
	if !c.made {
		return
	}
	c.made = false
	b := c.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.overdrawn == c {
		b.overdrawn = nil
	}
	b.book(c, 0)
	b.admit()
}

// grant raises a claim if there is room for that.
func (b *budget) grant(c *claim, amount int64) bool {
	if b.overdrawn == c {
		return true
	}
	for _, s := range c.shares() {
		if b.used[s.account]+amount-c.amount > b.size/8*s.eighths {
			return false
		}
	}
	b.book(c, amount)
	return true
}

// share is how much of the budget one account may use.
type share struct {
	account any
	eighths int64
}

// ofReplies is the part of an account that replies use.
type ofReplies struct{ account any }

// shares has smaller ones for replies, so that requests, which cannot wait, always find room.
func (c *claim) shares() []share {
	shares := []share{{c.payer.Caller, 4}, {c.payer.Server, 6}, {nil, 8}}
	if c.reply {
		shares = append(shares, share{ofReplies{c.payer.Caller}, 2}, share{ofReplies{c.payer.Server}, 4}, share{ofReplies{}, 6})
	}
	return shares
}

func (b *budget) book(c *claim, amount int64) {
	for _, s := range c.shares() {
		if b.used[s.account] += amount - c.amount; b.used[s.account] == 0 {
			delete(b.used, s.account)
		}
	}
	c.amount = amount
}

// admit lets in every waiter for whom there is room.
func (b *budget) admit() {
	b.waiting = slices.DeleteFunc(b.waiting, func(w waiter) bool {
		if !b.grant(w.claim, w.amount) {
			if b.overdrawn != nil {
				return false
			}
			b.overdrawn = w.claim
			b.book(w.claim, 0)
		}
		close(w.admitted)
		return true
	})
}

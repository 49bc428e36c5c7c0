package approval

import (
	"bytes"
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// TokenPrefix begins every gateway token.
const TokenPrefix = "mcpa_"

// Token is the content of a gateway token: one person, one connection, a short time.
type Token struct {
	record.Identity
	Session  []byte           `json:"session"` // the name of its record
	Shared   bool             `json:"shared,omitempty"`
	Approval string           `json:"approval"`
	Expires  int64            `json:"expires"`        // Unix milliseconds
	Snapshot *person.Snapshot `json:"seen,omitempty"` // if the server has an allow rule

	// Stamp is the value of the stamp under which the approval was read. While
	// that is fresh, nothing was revoked, and no node needs to read it again.
	Stamp string `json:"shard"`

	holder   record.HolderID
	sealedBy seal.KeyID
	latest   atomic.Pointer[record.Stamp] // under which this node knows the approval to stand
}

// Expired reports whether the token's time is over.
func (token *Token) Expired() bool { return time.Now().UnixMilli() >= token.Expires }

func (token *Token) isFor(t upstream.Target) bool {
	name := t.SessionName()
	return bytes.Equal(token.Session, name[:]) && token.Shared == t.Server.Shared()
}

func (s *Service) issue(p presented, t upstream.Target) string {
	name := t.SessionName()
	token := &Token{
		Identity: p.who, Session: name[:], Shared: t.Server.Shared(), Approval: p.BookID,
		Expires: time.Now().Add(s.TokenLifetime).UnixMilli(), Stamp: p.stamp.Value,
	}
	if s.Rules[t.Server.Name] != nil {
		token.Snapshot = &p.approval.Snapshot
	}
	return TokenPrefix + s.Store.Keys().SealText(TokenPrefix+s.Catalog.PublicURL, token)
}

// open returns nil for a token that this gateway did not issue.
func (s *Service) open(text string) *Token {
	token := new(Token)
	var err error
	if token.sealedBy, err = s.Store.Keys().OpenText(TokenPrefix+s.Catalog.PublicURL, strings.TrimPrefix(text, TokenPrefix), token); err != nil {
		return nil
	}
	token.holder = token.HolderID()
	// Another node's clock dated the token, so its stamp must not pass for one just taken.
	age := max(s.TokenLifetime-time.Until(time.UnixMilli(token.Expires)), time.Minute)
	token.latest.Store(&record.Stamp{Value: token.Stamp, Taken: time.Now().Add(-age)})
	return token
}

// openOnce is open, with each token decrypted only the first time.
func (s *Service) openOnce(text string) *Token {
	token := s.Memory.tokens.Get(text)
	if token != nil && s.Store.Keys().Has(token.sealedBy) {
		return token
	}
	if token = s.open(text); token != nil && !token.Expired() {
		s.Memory.tokens.Put(text, token)
	}
	return token
}

// Verify returns a gateway token's content, or nil if it is not good for the
// target. An error means that this could not be found out.
func (s *Service) Verify(ctx context.Context, text string, t upstream.Target) (*Token, error) {
	now, token := time.Now(), s.openOnce(text)
	if token == nil || now.UnixMilli() >= token.Expires || !token.isFor(t) || !s.signInSuffices(token.Identity, token.Snapshot, t) {
		return nil, nil
	}
	if revoked, err := s.Revoked(ctx, token, now); revoked || err != nil {
		return nil, err
	}
	return token, nil
}

// Revoked reports whether the token's approval has ended. It reads storage only
// when the stamp has gone stale.
func (s *Service) Revoked(ctx context.Context, token *Token, now time.Time) (bool, error) {
	if fresh, err := s.Store.Fresh(ctx, token.holder, *token.latest.Load(), now); fresh || err != nil {
		return false, err
	}
	p, stamp, err := s.readPerson(ctx, token.holder, record.Recheck)
	if err != nil {
		return false, err
	}
	revoked := p.Approval(token.Approval) == nil
	if !revoked {
		token.latest.Store(&stamp)
	}
	return revoked, nil
}

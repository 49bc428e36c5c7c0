package approval

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// TokenPrefix begins every gateway token.
const TokenPrefix = "mcpa_"

// On Windows, clients keep their ID, their tokens and the URLs in one JSON text
// of at most clientStore characters. storeOverhead is for the rest of that text.
const (
	clientStore   = 1280
	storeOverhead = 350
)

// Token is the content of a gateway token: one person, one connection, a short time.
type Token struct {
	record.Identity
	Session  []byte           `json:"session,omitempty"` // the name of its record
	Shared   bool             `json:"shared,omitempty"`
	Approval string           `json:"approval"`
	Expires  int64            `json:"expires"`           // Unix milliseconds
	Snapshot *person.Snapshot `json:"seen,omitempty"`    // if the server has an allow rule
	Vouched  bool             `json:"vouched,omitempty"` // as in the approval's snapshot

	// Stamp is the value of the stamp under which the approval was read. While
	// that is fresh, nothing was revoked, and no node needs to read it again.
	Stamp string `json:"shard,omitempty"`

	// Abridged says that the token had no room for all of the approval. A node
	// that needs more than there is reads the approval, once.
	Abridged bool `json:"abridged,omitempty"`

	// Ref is the holder followed by Session, in a token that has no room for the
	// identity. Without Session, no earlier version takes it for a nameless person's.
	Ref []byte `json:"ref,omitempty"`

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

// issue returns a gateway token that says as much as the client has room for.
// beside is the length of the client's ID and refresh token.
func (s *Service) issue(p presented, t upstream.Target, beside int) string {
	name, rule := t.SessionName(), s.Rules[t.Server.Name]
	token := &Token{
		Identity: p.who, Session: name[:], Shared: t.Server.Shared(), Approval: p.BookID,
		Expires: time.Now().Add(s.TokenLifetime).UnixMilli(), Stamp: p.stamp.Value, Vouched: p.approval.Snapshot.Vouched,
	}
	if rule != nil {
		token.Snapshot = &p.approval.Snapshot
	}
	room := clientStore - storeOverhead - beside - len(s.Catalog.MCPURL(t)) - len(s.Catalog.PublicURL)
	if text := s.seal(token); len(text) < room {
		return text
	}
	token.Abridged, token.Snapshot = true, rule.Abridge(token.Snapshot)
	if text := s.seal(token); len(text) < room && rule.MakesDoWith(token.Snapshot) {
		return text
	}
	text := s.seal(&Token{Ref: slices.Concat(p.holder[:], name[:]), Shared: token.Shared, Approval: token.Approval, Expires: token.Expires, Abridged: true})
	if opened := s.open(text); opened != nil {
		s.fillIn(text, opened, rule, p.who, p.approval.Snapshot, p.stamp) // which spares this node the read
	}
	return text
}

func (s *Service) seal(token *Token) string {
	return TokenPrefix + s.Store.Keys().SealText(TokenPrefix+s.Catalog.PublicURL, token)
}

// open returns nil for a token that this gateway did not issue.
func (s *Service) open(text string) *Token {
	token := new(Token)
	var err error
	if token.sealedBy, err = s.Store.Keys().OpenText(TokenPrefix+s.Catalog.PublicURL, strings.TrimPrefix(text, TokenPrefix), token); err != nil {
		return nil
	}
	if token.holder = token.HolderID(); token.Ref != nil {
		token.Session = token.Ref[copy(token.holder[:], token.Ref):]
	}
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

// fillIn gives an abridged token what the rule needs of its approval, which was
// read under stamp, and remembers the result.
func (s *Service) fillIn(text string, short *Token, rule *access.Rule, who record.Identity, snapshot person.Snapshot, stamp record.Stamp) *Token {
	token := &Token{
		Identity: who, Session: short.Session, Shared: short.Shared, Approval: short.Approval, Expires: short.Expires,
		Snapshot: &snapshot, Vouched: snapshot.Vouched, holder: short.holder, sealedBy: short.sealedBy,
	}
	if needed := rule.Abridge(&snapshot); rule.MakesDoWith(needed) { // the rest would only take memory
		token.Abridged, token.Snapshot = true, needed
	}
	token.latest.Store(&stamp)
	s.Memory.tokens.Put(text, token)
	return token
}

// Verify returns a gateway token's content, or nil if it is not good for the
// target. An error means that this could not be found out.
func (s *Service) Verify(ctx context.Context, text string, t upstream.Target) (*Token, error) {
	now, token, rule := time.Now(), s.openOnce(text), s.Rules[t.Server.Name]
	if token == nil || now.UnixMilli() >= token.Expires || !token.isFor(t) {
		return nil, nil
	}
	if token.Abridged && (token.Ref != nil || !rule.MakesDoWith(token.Snapshot)) {
		p, stamp, err := s.readPerson(ctx, token.holder, record.Presented)
		a := p.Approval(token.Approval)
		if err != nil || a == nil {
			return nil, err
		}
		token = s.fillIn(text, token, rule, p.Identity, a.Snapshot, stamp)
	}
	if !s.signInSuffices(token.Identity, token.Snapshot, t) || !token.Vouched && !s.SignIn.Believes(ctx, rule, token.Snapshot) {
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

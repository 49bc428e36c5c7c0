package authserver

import (
	"crypto/rand"
	"strconv"
	"strings"
	"time"

	"golang.org/x/oauth2"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

const (
	codeLifetime = 5 * time.Minute
	idleLifetime = 90 * 24 * time.Hour
)

// GrantTypes are those that the token endpoint takes.
var GrantTypes = []string{"authorization_code", "refresh_token"}

// TicketBook issues the tickets of one approval of one client. Number 0 is the
// authorization code, and the others are refresh tokens. Each is signed with
// the book's own secret, so only the current number is stored.
type TicketBook struct {
	ID       string     `json:"id"`
	Secret   string     `json:"secret"`
	Client   ClientInfo `json:"client"`
	Approved time.Time  `json:"approved"`

	Serial  uint64    `json:"serial"`           // of the newest ticket that the book knows of
	Rotated time.Time `json:"rotated"`          // when that was issued
	Unsent  bool      `json:"unsent,omitempty"` // the answer to the code may never have reached the client

	Challenge      string `json:"challenge"`
	RedirectDigest string `json:"redirect_digest"`
}

// Ticket is a code or refresh token as presented, not yet verified.
type Ticket struct {
	Holder string // whose record has the book
	BookID string
	serial uint64
	text   string
}

const ticketPrefix = "mcpt_"

// ErrUnknownTicket answers a ticket that is malformed, forged or of an ended approval.
var ErrUnknownTicket = Errorf(InvalidGrant, "the code or refresh token is unknown, expired or revoked")

// ErrReuse means that a ticket may have been stolen. The caller ends the approval.
var ErrReuse = Errorf(InvalidGrant, "the code or refresh token was already used, so its grant has ended")

// NewTicketBook begins the tickets of a request that was approved.
func NewTicketBook(r Request) TicketBook {
	now := time.Now()
	return TicketBook{
		ID: rand.Text(), Secret: rand.Text() + rand.Text(), Client: r.Client, Approved: now, Rotated: now,
		Challenge: r.Challenge, RedirectDigest: seal.Digest(r.RedirectURI),
	}
}

// Ticket returns the book's current code or refresh token.
func (b *TicketBook) Ticket(holder string) string {
	return seal.Sign(b.Secret, ticketPrefix, ticketPrefix+holder+"."+b.ID+"."+strconv.FormatUint(b.Serial, 10))
}

// ParseTicket reads where to look for a ticket's book.
func ParseTicket(text string) (Ticket, error) {
	text = strings.TrimSpace(text)
	rest, ok := strings.CutPrefix(text, ticketPrefix)
	if parts := strings.SplitN(rest, ".", 5); ok && len(parts) == 4 {
		if serial, err := strconv.ParseUint(parts[2], 10, 64); err == nil {
			return Ticket{parts[0], parts[1], serial, text}, nil
		}
	}
	return Ticket{}, ErrUnknownTicket
}

// Issued reports whether the ticket is, or once was, this book's.
func (b *TicketBook) Issued(t Ticket) bool {
	_, ok := seal.Verify(b.Secret, ticketPrefix, t.text)
	return ok && !b.Expired()
}

// Expired reports a code that was never redeemed, or a book long out of use.
func (b *TicketBook) Expired() bool {
	age := time.Since(b.Rotated)
	return age > idleLifetime || b.Serial == 0 && age > codeLifetime
}

// Redeem spends the authorization code.
func (b *TicketBook) Redeem(t Ticket, verifier, redirectURI string) error {
	switch {
	case !b.Issued(t) || t.serial != 0:
		return ErrUnknownTicket
	case verifier == "" || oauth2.S256ChallengeFromVerifier(verifier) != b.Challenge:
		return Errorf(InvalidGrant, "code_verifier does not match the code_challenge")
	case redirectURI != "" && seal.Digest(redirectURI) != b.RedirectDigest: // OAuth 2.1 lets it be left out
		return Errorf(InvalidGrant, "redirect_uri is not the one used to authorize")
	case b.Serial > 1, b.Serial == 1 && (!b.Unsent || time.Since(b.Rotated) > codeLifetime):
		return ErrReuse
	}
	b.Serial, b.Rotated = 1, time.Now()
	return nil
}

// Refresh spends a refresh token. The previous one gives the same successor until
// that is spent, so that a client may retry, or refresh from two processes. A
// ticket from ahead of the book shows that storage has lost a later serial.
func (b *TicketBook) Refresh(t Ticket) error {
	switch {
	case !b.Issued(t) || t.serial == 0:
		return ErrUnknownTicket
	case t.serial+1 < b.Serial:
		return ErrReuse
	}
	b.Serial, b.Rotated = t.serial+1, time.Now()
	return nil
}

// Package approval lets a person approve an MCP client: the consent, the tokens
// that follow from it, and their end. With package authserver, which has the
// rules that need no storage, it is the gateway's own authorization server.
package approval

import (
	"context"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/access"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Service is one config's authorization server.
type Service struct {
	Store    record.Store
	Memory   *Memory
	Catalog  *upstream.Catalog
	SignIn   *access.SignIn
	Rules    access.Rules
	Sessions *session.Manager
	Clients  *authserver.Directory
	Log      *telemetry.Log

	TokenLifetime time.Duration
	HasTenants    bool
}

// Memory is the gateway tokens that a process has opened. It outlives config reloads.
type Memory struct{ tokens record.Cache[string, *Token] }

// NewMemory returns an empty memory.
func NewMemory() *Memory { return &Memory{record.NewCache[string, *Token](record.MaxCached)} }

func (s *Service) readPerson(ctx context.Context, holder record.HolderID, why record.Purpose) (person.Person, record.Stamp, error) {
	return person.Part.ReadStamped(ctx, s.Store, s.personID(holder), why)
}

func (s *Service) personID(holder record.HolderID) record.ID {
	return person.ID(holder, s.Catalog.PublicURL)
}

// signInSuffices reports whether an earlier sign-in established all that the
// config now asks. Requests and refreshes both ask this. If they disagreed, a
// client would refresh, be refused and refresh again for ever.
func (s *Service) signInSuffices(who record.Identity, snapshot *person.Snapshot, t upstream.Target) bool {
	return (who.Tenant != "") == s.HasTenants && s.Rules[t.Server.Name].Covers(snapshot)
}

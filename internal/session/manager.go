// Package session leads from a caller to a good token for a server. It has the
// stored state of each account, and the rules for logging in, refreshing and
// disconnecting. It writes to no caller.
package session

import (
	"context"
	"sync"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// Manager is one config's way to the sessions.
type Manager struct {
	Store   record.Store
	Memory  *Memory
	Catalog *upstream.Catalog
	Tasks   *task.Group
	Log     *telemetry.Log
}

// Memory is what a process keeps of a gateway's sessions. It outlives config reloads.
type Memory struct {
	tokens, absences record.Cache[record.ID, *Credential] // apart, so that absences push out no token
	refreshes        task.Shared[*Credential]
	absenceEdits     task.Shared[bool]
	trials           task.Shared[upstream.Standing]
	unclear          record.Cache[string, unclearUntil]
	paces            sync.Map // by server name
}

// NewMemory returns an empty memory.
func NewMemory() *Memory {
	newCache := record.NewCache[record.ID, *Credential]
	return &Memory{tokens: newCache(record.MaxCached), absences: newCache(record.MaxCached), unclear: record.NewCache[string, unclearUntil](1024)}
}

// Cached returns how many tokens are in memory.
func (m *Memory) Cached() int { return m.tokens.Len() }

// recall returns nil if nothing is cached.
func (m *Memory) recall(id record.ID) *Credential {
	if cred := m.tokens.Get(id); cred != nil {
		return cred
	}
	return m.absences.Get(id)
}

// keep caches a credential without a token only if the next login will ring.
func (m *Memory) keep(id record.ID, cred *Credential) {
	switch {
	case cred.HasToken():
		m.tokens.Put(id, cred)
		m.absences.Remove(id)
	case cred.absence.cacheable:
		m.absences.Put(id, cred)
		m.tokens.Remove(id)
	default:
		m.forget(id)
	}
}

func (m *Memory) forget(id record.ID) {
	m.tokens.Remove(id)
	m.absences.Remove(id)
}

// detach runs work that may get a token, and so must not be cut off by its
// caller or by the process's exit. The caller waits at most record.MaxWait.
func detach[T any](ctx context.Context, tasks *task.Group, work func() (T, error)) (T, error) {
	ctx, cancel := record.WithMaxWait(ctx)
	defer cancel()
	tasks.Begin()
	return task.Run(ctx, func() (T, error) {
		defer tasks.End()
		return work()
	})
}

// Package telemetry has what the gateway tells its operator: the log, the audit
// log and the metrics.
package telemetry

import (
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Subject is whom and what a line of the log is about. Any part may be empty.
type Subject struct {
	record.Identity
	Server, Account string
}

// With returns the subject's fields, followed by more.
func (s Subject) With(more ...zap.Field) []zap.Field {
	return append([]zap.Field{
		zap.String("tenant", s.Tenant), zap.String("actor", s.Actor),
		zap.String("server", s.Server), zap.String("account", s.Account),
	}, more...)
}

// Log is a handler's logger, with the audit logger below it.
type Log struct {
	*zap.Logger
	audit *zap.Logger
}

// NewLog adds the audit logger to a handler's.
func NewLog(logger *zap.Logger) *Log { return &Log{logger, logger.Named("audit")} }

// Audit writes one line to the audit log.
func (l *Log) Audit(event string, about Subject, fields ...zap.Field) {
	l.audit.Info(event, about.With(fields...)...)
}

// Report logs what an operator should know of an error, and returns what to tell the caller.
func (l *Log) Report(err error, about Subject) *problem.Problem {
	p := problem.Explain(err)
	if p.Cause != nil {
		l.Error("request failed", about.With(zap.Int("status", p.Status), zap.String("error", p.Cause.Error()))...)
	}
	if p.Audited {
		l.Audit("refusal", about, zap.String("reason", p.Message))
	}
	return p
}

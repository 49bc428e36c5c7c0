package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry"
)

// Progress is one line of a run's reply. The last has Done or Error.
type Progress struct {
	Percent int            `json:"percent"`
	Counts  map[string]int `json:"counts"`
	Done    bool           `json:"done,omitempty"`
	Error   string         `json:"error,omitempty"`
	Warning string         `json:"warning,omitempty"` // what a run that is done had to leave out
}

// tally counts a run's outcomes and keeps its first failure.
type tally struct {
	mu      sync.Mutex
	counts  map[string]int
	failure error
	ended   time.Time // when the run last ended a record
	warning string
}

func newTally() *tally { return &tally{counts: map[string]int{}} }

func (t *tally) add(outcome string) { t.addMany(outcome, 1) }

func (t *tally) addMany(outcome string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n > 0 {
		t.counts[outcome] += n
	}
}

// noteEnd has finish wait until no node uses a record that has just been ended.
func (t *tally) noteEnd() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ended = time.Now()
}

// ok counts err, if there is one.
func (t *tally) ok(err error) bool {
	if err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.counts["failed"]++
		t.failure = cmp.Or(t.failure, err)
	}
	return err == nil
}

// warn counts something that the run has to leave out, and says why.
func (t *tally) warn(outcome, warning string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[outcome]++
	t.warning = cmp.Or(t.warning, warning)
}

func (t *tally) addDisconnect(outcome session.Revocation) {
	t.add("disconnected")
	t.addRevocation(outcome)
}

func (t *tally) addRevocation(outcome session.Revocation) {
	if outcome == session.Revoked {
		t.add("revoked")
	} else if outcome != session.NothingToRevoke {
		t.add("revocation_" + string(outcome))
	}
}

// orNotFound says so if the run met nothing at all.
func (t *tally) orNotFound() *tally {
	if len(t.counts) == 0 || len(t.counts) == 1 && t.counts[notSearched] > 0 {
		t.add("not_found")
	}
	return t
}

func (a *call) tell(status int, line Progress) {
	if !a.begun {
		a.begun = true
		a.w.Header().Set("Content-Type", "application/x-ndjson")
		a.w.WriteHeader(status)
	}
	_ = json.NewEncoder(a.w).Encode(line) // a run stops when its caller leaves
	_ = http.NewResponseController(a.w).Flush()
}

// finish writes the last line. The status tells of a failure too, unless it has gone out.
func (a *call) finish(t *tally) error {
	_ = record.Settle(a.r.Context(), t.ended) // fails only if the caller has left
	status, line := http.StatusOK, Progress{Percent: 100, Counts: t.counts, Done: t.failure == nil, Warning: t.warning}
	if t.failure != nil {
		status = problem.Explain(t.failure).Status
		line.Error = fmt.Sprintf("not finished, and safe to run again; the first failure: %v", t.failure)
	}
	a.tell(status, line)
	return nil
}

// finishAudited is finish for a run that has an audit line of its own.
func (a *call) finishAudited(event string, about telemetry.Subject, t *tally) error {
	a.gateways[0].Log.Audit(event, about, zap.Any("counts", t.counts))
	return a.finish(t)
}

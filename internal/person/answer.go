package person

import (
	"slices"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
)

// Answer is what a person has said to one authorization request. A request can
// be on show in many forms and tabs, so this is the one place that decides.
type Answer struct {
	Request  string    `json:"request"` // its ID
	Given    time.Time `json:"given"`
	Form     string    `json:"form"` // tells the form that was used from other forms for the request
	Denied   bool      `json:"denied,omitempty"`
	Approval string    `json:"approval,omitempty"` // its ID, once the client's code is issued
	Wait     *Wait     `json:"wait,omitempty"`

	Unknown jsontext.Value `json:",embed"`
}

// Wait is kept of an approved request while the person is at the provider, so
// that whichever login succeeds can take the client its code.
type Wait struct {
	authserver.Request
	Target  string `json:"connection"`
	Browser string `json:"browser"` // a digest of its cookie

	Unknown jsontext.Value `json:",embed"`
}

// Stage is how far an authorization request has come. It only moves down this list.
type Stage int

// The stages.
const (
	Open    Stage = iota // not answered
	Waiting              // approved, but the server has to be connected first
	Issued               // the client's code is ready
	InUse                // the client has redeemed it
	Over                 // approved, then revoked or run out
	Denied
)

// WaitLifetime is how long after the person last went on with it a request waits for a login.
const WaitLifetime = 30 * time.Minute

const (
	answerLifetime = 24 * time.Hour // far longer than a consent form lasts

	// These bound a person's record. Past them, the oldest go.
	maxAnswers = MaxApprovals
	maxWaits   = 20
)

// Answer returns the answer to a request, and the request's stage. For Open, the answer is nil.
func (p *Person) Answer(request string) (*Answer, Stage) {
	if i := slices.IndexFunc(p.Answers, func(a Answer) bool { return a.Request == request && !a.forgotten() }); i >= 0 {
		return &p.Answers[i], p.Stage(&p.Answers[i])
	}
	if i := slices.IndexFunc(p.Approvals, func(a Approval) bool { return a.Request == request }); i >= 0 { // it outlasts its answer
		a := &Answer{Request: request, Approval: p.Approvals[i].ID}
		return a, p.Stage(a)
	}
	return nil, Open
}

// Stage returns how far the request behind an answer has come.
func (p *Person) Stage(a *Answer) Stage {
	switch approval := p.Approval(a.Approval); {
	case a.Denied:
		return Denied
	case a.Approval == "" && a.Wait != nil && time.Since(a.Given) < WaitLifetime:
		return Waiting
	case approval == nil || approval.Expired():
		return Over
	case approval.Serial == 0:
		return Issued
	}
	return InUse
}

func (a *Answer) forgotten() bool { return time.Since(a.Given) > answerLifetime }

// Record makes a the answer to its request, and the newest.
func (p *Person) Record(a Answer) {
	a.Given = time.Now()
	p.Answers = append(slices.DeleteFunc(p.Answers, func(old Answer) bool { return old.Request == a.Request }), a)
	p.trimAnswers()
}

// trimAnswers drops what is too old or too much, and reports whether there was any.
func (p *Person) trimAnswers() (changed bool) {
	before, waits := len(p.Answers), 0
	p.Answers = slices.DeleteFunc(p.Answers[max(0, before-maxAnswers):], func(a Answer) bool { return a.forgotten() })
	for i, a := range slices.Backward(p.Answers) {
		if a.Wait == nil {
			continue
		}
		if waits++; waits > maxWaits || time.Since(a.Given) >= WaitLifetime {
			p.Answers[i].Wait, changed = nil, true
		}
	}
	return changed || len(p.Answers) < before
}

// EndWaits stops the client with the handle from getting a code that it still waits for.
func (p *Person) EndWaits(handle string) (changed bool) {
	for i, a := range p.Answers {
		if a.Wait != nil && handleOf(a.Wait.Client, a.Wait.Target) == handle {
			p.Answers[i].Wait, changed = nil, true
		}
	}
	return changed
}

// Package person is the stored list of someone's named accounts and approved
// clients. Packages session and approval both edit it, so it is a package of its own.
package person

import (
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Part is where a record holds a person.
const Part = record.Part[Person]("person")

// ID names the record of a person at the gateway with that public URL.
func ID(holder record.HolderID, gateway string) record.ID {
	return record.ID{Holder: holder, Name: record.Hash("person", gateway)}
}

// Person is what the gateway stores about someone, apart from their sessions.
type Person struct {
	record.Identity
	Accounts  []string   `json:"accounts,omitempty"` // as <server>@<account>
	Approvals []Approval `json:"approvals,omitempty"`
	Answers   []Answer   `json:"answers,omitempty"` // the oldest first

	Unknown jsontext.Value `json:",embed"`
}

// MaxApprovals bounds a person's record.
const MaxApprovals = 500

// Approve adds an approval. Expired ones go, and at the limit the one longest unused.
func (p *Person) Approve(a Approval) {
	p.Drop((*Approval).Expired)
	if len(p.Approvals) >= MaxApprovals {
		unused := slices.MinFunc(p.Approvals, ByLastUse)
		p.Drop(func(a *Approval) bool { return a.ID == unused.ID })
	}
	p.Approvals = append(p.Approvals, a)
}

// DropExpired removes the approvals and answers whose time is over, and reports whether there were any.
func (p *Person) DropExpired() bool {
	trimmed := p.trimAnswers()
	return p.Drop((*Approval).Expired) != nil || trimmed
}

// ByLastUse puts the approval that is longest unused first.
func ByLastUse(a, b Approval) int { return a.Rotated.Compare(b.Rotated) }

// NoteUse brings an approval, if it still stands, up to a later state of its book.
func (p *Person) NoteUse(book authserver.TicketBook) {
	if a := p.Approval(book.ID); a != nil && book.Rotated.After(a.Rotated) {
		a.Serial, a.Rotated = max(a.Serial, book.Serial), book.Rotated
	}
}

// Approval returns the approval with the ID, or nil.
func (p *Person) Approval(id string) *Approval {
	if i := slices.IndexFunc(p.Approvals, func(a Approval) bool { return a.ID == id }); i >= 0 {
		return &p.Approvals[i]
	}
	return nil
}

// Drop removes approvals and returns them.
func (p *Person) Drop(which func(*Approval) bool) (dropped []Approval) {
	p.Approvals = slices.DeleteFunc(p.Approvals, func(a Approval) bool {
		if !which(&a) {
			return false
		}
		dropped = append(dropped, a)
		return true
	})
	return dropped
}

// Clients describes each client and connection once, however often it was
// approved. A client's handle, appended to forgetURL, is where to revoke it.
func (p *Person) Clients(forgetURL string) []pages.Client {
	var clients []pages.Client
	seen := map[string]int{}
	for _, a := range p.Approvals {
		if a.Expired() {
			continue
		}
		i, ok := seen[a.Handle()]
		if !ok {
			i, seen[a.Handle()] = len(clients), len(clients)
			clients = append(clients, pages.Client{
				Name: a.Client.Name, Destination: a.Client.Destination, Connection: a.Target,
				Approved: a.Approved, RevokeURL: forgetURL + a.Handle(),
			})
		}
		if a.Rotated.After(clients[i].Used) {
			clients[i].Used = a.Rotated
		}
	}
	return clients
}

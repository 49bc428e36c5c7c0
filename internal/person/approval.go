package person

import (
	"fmt"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// Approval is a person's consent that one client may use one connection.
type Approval struct {
	authserver.TicketBook
	Request  string   `json:"request,omitempty"` // the ID of the request that it answers
	Target   string   `json:"connection"`
	Session  string   `json:"session"` // the ID of its record, which changes with the server's URL or grant type
	Snapshot Snapshot `json:"seen"`

	// Clients try a refresh before they authorize again, so refreshes have to
	// fail once the session needs a new login. These two help to notice that.
	WasConnected bool    `json:"needs_grant,omitempty"` // at the approval, the session had a login that this person may redo
	StaleLogin   *string `json:"stale_login,omitempty"` // the login under which the client was last challenged

	Repairs int `json:"repairs,omitempty"` // how many challenges in a row led to this approval

	Unknown jsontext.Value `json:",embed"`
}

// Handle is the same for all approvals of one client for one connection.
func (a *Approval) Handle() string { return handleOf(a.Client, a.Target) }

func handleOf(client authserver.ClientInfo, target string) string {
	return fmt.Sprintf("%x", record.Hash(client.Digest, target))
}

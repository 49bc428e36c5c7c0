package mcpoauth

import (
	"context"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
)

// testdata/storage-v1 is what a gateway with this config has stored, at the
// moment at which a synctest bubble begins. It is never made anew: a version
// that cannot read it would sign everybody out. All its secrets are made up.
const v1Config = `{
	"public_url": "https://gateway.example/tools",
	"servers": [
		{"name": "notes", "url": "https://Notes.example:443/mcp"},
		{"name": "wiki", "url": "https://wiki.example", "shared": ["alice"]},
		{"name": "code", "url": "https://code.example/mcp/?team=1", "issuer": "https://login.example", "client_id": "code-client", "client_secret": "code-secret"},
		{"name": "jobs", "url": "https://jobs.example/mcp", "issuer": "https://login.example", "client_id": "jobs-client", "client_secret": "jobs-secret",
			"grant": "client_credentials", "scopes": ["run"]}
	]
}`

var v1Keys = []string{"Zmlyc3Qga2V5IG9mIHRoZSB2MSB0ZXN0IGZpeHR1cmU=", "b2xkZXIga2V5IG9mIHRoZSB2MSB0ZXN0IGZpeHR1cmU="}

func v1Gateway(t *testing.T, dir string) *Handler {
	ctx, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	t.Cleanup(cancel)
	h := new(Handler)
	noError(t, json.Unmarshal([]byte(v1Config), h))
	noError(t, h.provisionServers(ctx))
	h.store = newNode(h.base).attach(&certmagic.FileStorage{Path: dir}, must(seal.Parse(v1Keys)))
	return h
}

func v1Connection(h *Handler, tenant, actor, name string) *connection {
	t, _ := h.target(name)
	c := h.connection(identity{tenant, actor}, t)
	return &c
}

func TestStoredFormatV1(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	noError(t, os.CopyFS(dir, os.DirFS("testdata/storage-v1")))
	h := v1Gateway(t, dir)
	s, ctx := h.store, context.Background()

	// unexplained holds the keys for which today's code has yet to give a name.
	unexplained := map[string][]byte{}
	noError(t, fs.WalkDir(os.DirFS(dir), ".", func(key string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			unexplained[key], err = os.ReadFile(filepath.Join(dir, key))
		}
		return err
	}))
	take := func(key string) []byte {
		value, ok := unexplained[key]
		equal(t, "the fixture has "+key, ok, true)
		delete(unexplained, key)
		return value
	}
	// open reads a record, and sees that writing it again would lose no field.
	open := func(id recordID) record {
		key := must(s.find(ctx, position{id: id})).under.recordKey()
		r := must(s.read(ctx, id))
		var stored, rewritten any
		must(s.keys.Open(key, take(key), &stored))
		noError(t, json.Unmarshal(must(json.Marshal(r)), &rewritten))
		keepsJSON(t, key, rewritten, stored)
		equal(t, "the gateway", r.Gateway, "https://gateway.example/tools")
		return r
	}

	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(time.Minute) // for the last poll of the bell, and file storage's lock renewal

		for _, want := range []struct {
			tenant, actor, name string
			token, client       string
			gen, term, rev      uint64
		}{
			{"", "alice", "notes", "default", "registered-client", 0, 0, 1},
			{"", "alice", "notes@work", "named", "registered-client", 0, 0, 1},
			{"acme", "alice", "notes", "tenant", "registered-client", 0, 0, 1},
			{"acme", "bob", "wiki", "shared", "https://gateway.example/tools/oauth/mcp/client/wiki.json", 0, 0, 1},
			{"acme", "bob", "jobs", "machine", "jobs-client", 0, 0, 1},
			{"", "alice", "code", "static", "code-client", 0, 0, 1},
			{"", "bob", "notes", "older-key", "registered-client", 0, 0, 1},
			{"", "carol", "notes", "reconnected", "registered-client", 1, 0, 1},
			{"", "dave", "notes", "inherited", "registered-client", 0, 1, 0},
			{"", "erin", "notes", "leased", "registered-client", 0, 0, 1},
		} {
			c := v1Connection(h, want.tenant, want.actor, want.name)
			r := open(c.id)
			equal(t, want.token+": position", r.at, position{c.id, want.gen, want.term, want.rev})
			equal(t, want.token+": inherited", r.inherited, want.token == "inherited")
			equal(t, want.token+": under the first key", r.sealedBy == s.keys.First(), want.token != "older-key")
			equal(t, want.token+": holder", r.Session.identity, c.holder())
			equal(t, want.token+": status", c.server.status(&r.Session), connected)
			g, _ := c.server.usable(r.Session.Grant)
			equal(t, want.token+": client", g.Client.ID, want.client)
			equal(t, want.token+": issuer", g.Provider.Issuer, "https://login.example")
			equal(t, want.token+": time left", time.Until(expiry(g)), time.Hour)
			if !c.server.machine() {
				equal(t, want.token+": refresh token", g.Token().RefreshToken, "refresh-"+want.token)
			}
			equal(t, want.token+": header", strings.Join(must(c.token(ctx)).header, ""), "Bearer access-"+want.token)
			delete(unexplained, shardBellKey(c.id.owner[0]))
		}
		equal(t, "the bell", s.bell.latest.Load().value, string(take(bellKey)))

		c := v1Connection(h, "", "bob", "notes@new")
		ses := open(c.id).Session
		equal(t, "a pending login's status", c.server.status(&ses), pending)
		equal(t, "its state", ses.Pending.State, "notes@new.STATE")
		equal(t, "its verifier", ses.Pending.Verifier, "verifier")
		equal(t, "its browser", ses.Pending.Browser, seal.Digest("cookie"))
		equal(t, "the client that waits for it", ses.Pending.Then.RedirectURI, "http://127.0.0.1:7777/callback")

		c = v1Connection(h, "", "bob", "code")
		ses = open(c.id).Session
		equal(t, "a grant whose client secret was refused", c.server.status(&ses), disconnected)
		equal(t, "its wanted scopes", slices.Equal(ses.Wanted, []string{"write"}), true)
		equal(t, "its back-off", ses.Failing.active(), true)

		alice := identity{Actor: "alice"}.owner()
		p := open(h.personID(alice)).Person
		equal(t, "alice's accounts", strings.Join(p.Accounts, " "), "notes@work")
		ticket := must(authserver.ParseTicket("mcpt_ff8b23b22e5ea40b2970f3011255b744.O2QPTGL2GKVZU233W35GNUJFSZ.3.D6Dadx6gO-LBkRCPggLng3vN"))
		equal(t, "the owner in her client's refresh token", ticket.Holder, alice.String())
		equal(t, "her client's connection", p.approval(ticket.BookID).Connection, "notes")
		equal(t, "and its session", p.approval(ticket.BookID).Session, v1Connection(h, "", "alice", "notes").id.String())
		noError(t, p.approval(ticket.BookID).Refresh(ticket))

		client := open(h.servers["notes"].registrationID("https://login.example")).Registration.Client
		equal(t, "the registered client", client.ID+" "+client.Secret, "registered-client registered-secret")

		const signingKey = "c2lnbmluZyBrZXkgb2YgdGhlIHYxIGZpeHR1cmUuLi4="
		equal(t, "the signing key in use", must(s.loadSigningKey(ctx)).secret, signingKey)
		equal(t, "the stored one", open(recordID{gatewayOwner, hashOf("signing key", h.base)}).SigningKey, signingKey)

		at := func(actor string) position { return position{id: v1Connection(h, "", actor, "notes").id} }
		take(at("carol").genEndKey())
		take(at("dave").termEndKey())
		take(at("frank").genEndKey())
		take(shardBellKey(at("frank").id.owner[0]))
		equal(t, "a disconnected session is stored", must(s.read(ctx, at("frank").id)).stored, false)

		left := must(s.read(ctx, at("erin").id)).at
		take(left.claimKey())
		take(left.leaseKey())
		begun := time.Now()
		r := must(s.change(ctx, left.id, func(*record) error { return nil }))
		equal(t, "the left lease was waited out", time.Since(begun) >= leaseTime, true)
		equal(t, "the position after its takeover", r.at, position{left.id, 0, 1, 1})
		equal(t, "the token after it", r.Session.Grant.Token().AccessToken, "access-leased")
	})
	for key := range unexplained {
		t.Errorf("today's code has no name for %s", key)
	}
}

// keepsJSON fails unless got has all that want has. It may have more fields.
func keepsJSON(t *testing.T, where string, got, want any) {
	switch want := want.(type) {
	case map[string]any:
		fields, _ := got.(map[string]any)
		for name, value := range want {
			keepsJSON(t, where+" "+name, fields[name], value)
		}
	case []any:
		items, _ := got.([]any)
		equal(t, where+" length", len(items), len(want))
		for i := range min(len(items), len(want)) {
			keepsJSON(t, where, items[i], want[i])
		}
	default:
		equal(t, where, got, want)
	}
}

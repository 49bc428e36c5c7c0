package mcpoauth

import (
	"context"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"
	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"
	"go.uber.org/zap"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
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
	assert.NoError(t, json.Unmarshal([]byte(v1Config), h))
	assert.NoError(t, h.provisionCatalog(ctx))
	h.store = newStores(nodeKey{gateway: h.catalog.PublicURL}).attach(&certmagic.FileStorage{Path: dir}, assert.Must(seal.Parse(v1Keys)), zap.NewNop())
	h.sessions = &session.Manager{Store: h.store, Memory: session.NewMemory(), Catalog: h.catalog}
	return h
}

func v1Connection(h *Handler, tenant, actor, name string) session.Connection {
	t, _ := h.catalog.Find(name)
	return h.sessions.Connection(record.Identity{Tenant: tenant, Actor: actor}, t)
}

// rewrite returns a part's value, after writing it back into the record as an edit does.
func rewrite[T any](t *testing.T, part record.Part[T], r *record.Record) T {
	value := assert.Must(part.In(*r))
	assert.Equal(t, "a member is unknown in "+string(part), hasUnknown(reflect.ValueOf(value)), false)
	part.Put(r, value)
	return value
}

// hasUnknown reports whether any struct in v has kept a member without knowing it.
func hasUnknown(v reflect.Value) (found bool) {
	switch v = reflect.Indirect(v); v.Kind() {
	case reflect.Struct:
		for field, value := range v.Fields() {
			found = found || field.Name == "Unknown" && !value.IsZero() || field.IsExported() && hasUnknown(value)
		}
	case reflect.Slice:
		for _, item := range v.Seq2() {
			found = found || hasUnknown(item)
		}
	}
	return found
}

func TestStoredFormatV1(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	assert.NoError(t, os.CopyFS(dir, os.DirFS("testdata/storage-v1")))
	h := v1Gateway(t, dir)
	s, ctx := h.store, context.Background()

	// unexplained holds the keys for which today's code has yet to give a name.
	unexplained := map[string][]byte{}
	assert.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(key string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			unexplained[key], err = os.ReadFile(filepath.Join(dir, key))
		}
		return err
	}))
	take := func(key string) []byte {
		value, ok := unexplained[key]
		assert.Equal(t, "the fixture has "+key, ok, true)
		delete(unexplained, key)
		return value
	}
	type opened struct {
		version
		Session      session.Session
		Person       person.Person
		Registration session.Registration
	}
	// open reads a record, and sees that this version knows all of it, and would write it back as it is.
	open := func(id record.ID) (r opened) {
		key := assert.Must(s.find(ctx, position{id: id})).under.recordKey()
		r.version = assert.Must(s.read(ctx, position{id: id}))
		r.Session, r.Person, r.Registration = rewrite(t, session.Part, &r.Record), rewrite(t, person.Part, &r.Record), rewrite(t, session.RegistrationPart, &r.Record)
		var stored jsontext.Value
		var revision envelope
		box := take(key)
		assert.Must(s.keys.Open(key, box, &stored))
		assert.Must(s.keys.Open(key, box, &revision))
		assert.Equal(t, key, string(assert.Must(jsonv1.Marshal(envelope{revision.Revision, r.Record}))), string(stored))
		assert.Equal(t, "the gateway", r.Gateway, "https://gateway.example/tools")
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
			r := open(c.ID)
			assert.Equal(t, want.token+": position", r.at, position{c.ID, want.gen, want.term, want.rev})
			assert.Equal(t, want.token+": inherited", r.Inherited, want.token == "inherited")
			assert.Equal(t, want.token+": under the first key", r.SealedBy == s.keys.First(), want.token != "older-key")
			assert.Equal(t, want.token+": holder", r.Session.Identity, c.Server.Holder(c.Caller))
			assert.Equal(t, want.token+": status", r.Session.Status(c.Server), session.Connected)
			g, _ := r.Session.Grant.Usable(c.Server)
			assert.Equal(t, want.token+": client", g.Client.ID, want.client)
			assert.Equal(t, want.token+": issuer", g.Provider.Issuer, "https://login.example")
			assert.Equal(t, want.token+": time left", time.Until(g.Token().Expiry), time.Hour)
			if c.Server.GrantType.NeedsLogin() {
				assert.Equal(t, want.token+": refresh token", g.Token().RefreshToken, "refresh-"+want.token)
			}
			assert.Equal(t, want.token+": header", authorization(t, c), "Bearer access-"+want.token)
			delete(unexplained, shardBellKey(c.ID.Holder[0]))
		}
		assert.Equal(t, "the bell", assert.Must(s.hear(ctx, time.Now())).value, string(take(bellKey)))

		c := v1Connection(h, "", "bob", "notes@new")
		ses := open(c.ID).Session
		assert.Equal(t, "a pending login's status", ses.Status(c.Server), session.Pending)
		assert.Equal(t, "its state", ses.Pending.State, "notes@new.STATE")
		assert.Equal(t, "its verifier", ses.Pending.Verifier, "verifier")
		assert.Equal(t, "its browser", ses.Pending.Browser, seal.Digest("cookie"))
		asked, _ := waitingClient(ses.Pending)
		assert.Equal(t, "the client that waits for it", asked.RedirectURI, "http://127.0.0.1:7777/callback")

		c = v1Connection(h, "", "bob", "code")
		ses = open(c.ID).Session
		assert.Equal(t, "a grant whose client secret was refused", ses.Status(c.Server), session.Disconnected)
		assert.Equal(t, "its wanted scopes", slices.Equal(ses.Wanted, []string{"write"}), true)
		assert.Equal(t, "its back-off", ses.Failing.Active(), true)

		alice := record.Identity{Actor: "alice"}.HolderID()
		p := open(person.ID(alice, h.catalog.PublicURL)).Person
		assert.Equal(t, "alice's accounts", strings.Join(p.Accounts, " "), "notes@work")
		ticket := assert.Must(authserver.ParseTicket("mcpt_ff8b23b22e5ea40b2970f3011255b744.O2QPTGL2GKVZU233W35GNUJFSZ.3.D6Dadx6gO-LBkRCPggLng3vN"))
		assert.Equal(t, "the owner in her client's refresh token", ticket.Holder, alice.String())
		assert.Equal(t, "her client's connection", p.Approval(ticket.BookID).Target, "notes")
		assert.Equal(t, "and its session", p.Approval(ticket.BookID).Session, v1Connection(h, "", "alice", "notes").ID.String())
		assert.NoError(t, p.Approval(ticket.BookID).Refresh(ticket))

		client := open(session.RegistrationID("https://login.example", h.catalog.Server("notes").CallbackURL)).Registration.Client
		assert.Equal(t, "the registered client", client.ID+" "+client.Secret, "registered-client registered-secret")

		const signingKey = "c2lnbmluZyBrZXkgb2YgdGhlIHYxIGZpeHR1cmUuLi4="
		assert.Equal(t, "a session ID under the key in use", assert.Must(new(binding.Memory).Key(ctx, s, h.catalog.PublicURL)).SignSessionID(c, "id"),
			seal.Sign(signingKey, "Mcp-Session-Id"+string(c.ID.Holder[:])+string(c.ID.Name[:])+"bob", "id"))
		assert.Equal(t, "the stored one", string(open(binding.KeyID(h.catalog.PublicURL)).Parts["signing_key"]), strconv.Quote(signingKey))

		at := func(actor string) position { return position{id: v1Connection(h, "", actor, "notes").ID} }
		take(at("carol").genEndKey())
		take(at("dave").termEndKey())
		take(at("frank").genEndKey())
		take(shardBellKey(at("frank").id.Holder[0]))
		assert.Equal(t, "a disconnected session is stored", assert.Must(s.read(ctx, at("frank"))).Stored, false)

		left := assert.Must(s.read(ctx, at("erin"))).at
		take(left.claimKey())
		take(left.leaseKey())
		begun := time.Now()
		assert.NoError(t, record.Change(ctx, s, left.id, touch))
		r := assert.Must(s.read(ctx, left))
		assert.Equal(t, "the left lease was waited out", time.Since(begun) >= leaseTime, true)
		assert.Equal(t, "the position after its takeover", r.at, position{left.id, 0, 1, 1})
		assert.Equal(t, "the token after it", assert.Must(session.Part.In(r.Record)).Grant.Token().AccessToken, "access-leased")
	})
	for key := range unexplained {
		t.Errorf("today's code has no name for %s", key)
	}
}

// testdata/storage-v2 has what version 2 added, as the nodes of remote_test.go
// stored it under the same keys. It is never made anew either.
func TestStoredFormatV2(t *testing.T) {
	onRemote(t, func(r *remote) {
		fixture := os.DirFS("testdata/storage-v2")
		assert.NoError(r, fs.WalkDir(fixture, ".", func(key string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				r.values[key], err = fs.ReadFile(fixture, key)
			}
			return err
		}))
		r.keys, r.serials["erin"] = assert.Must(seal.Parse(v1Keys)), 1
		n, stored := r.start(0), len(r.values)
		id := func(actor, name string) record.ID { return v1Connection(n.h, "", actor, name).ID }

		assert.NoError(r, n.h.store.witness(r.Context(), len(witnessNames)))
		assert.Equal(r, "keys after a look at the witnesses", len(r.values), stored)
		for actor, name := range map[string]string{"bob": "demo", "carol": "open"} {
			found := assert.Must(n.h.store.Read(r.Context(), id(actor, name)))
			ses := rewrite(r.T, session.Part, &found)
			assert.Equal(r, actor+" is awaited", ses.Awaited, true)
			assert.Equal(r, actor+" has a challenge", ses.Challenge != nil, actor == "bob")
		}
		ended := assert.Must(n.h.store.Generation(r.Context(), id("dave", "demo"), 0))
		assert.Equal(r, "the disconnect and its date", ended.Number == 1 && ended.Begun.Equal(time.Now()), true)

		const book = "mcpt_ff8b23b22e5ea40b2970f3011255b744.3PUVF4MSKHSUVFUSMHOLQLXPYY."
		g := remoteGrant{ClientID: "mcpc_eyJyIjpbImh0dHA6Ly8xMjcuMC4wLjEvIl0sIngiOiI3TEpCSFlPNU01Tk8ifQ.u2CgBVAwny2hcGqn-xMr6Fep", Refresh: book + "3.OO1nWpB3Fk2S_nWKIUaUkSpo"}
		counted := countKey(person.ID(record.Identity{Actor: "alice"}.HolderID(), simBase), "3PUVF4MSKHSUVFUSMHOLQLXPYY")
		assert.Equal(r, "the count", string(r.values[counted]), "3")
		assert.Contains(r, n.keep(g, n.refresh(g)).Refresh, book+"4.")
		g.Refresh = book + "1.HoRsBRqg5BQR2Mphhxnjj6vd"
		n.expect(n.refresh(g), "already used")

		assert.Equal(r, "the left lease is waited out", timed(func() {
			assert.NoError(r, record.Change(r.Context(), n.h.store, id("erin", "demo"), touch))
		}) >= leaseTime, true)
		n.expectServed("erin")
	})
}

// A stored struct without the field would drop what a later version has added to it.
func TestEveryStoredStructKeepsUnknownMembers(t *testing.T) {
	t.Parallel()
	var visit func(stored reflect.Type, embedded bool)
	visit = func(stored reflect.Type, embedded bool) {
		switch kind := stored.Kind(); {
		case kind == reflect.Pointer, kind == reflect.Slice, kind == reflect.Map:
			visit(stored.Elem(), false)
		case kind == reflect.Struct && stored != reflect.TypeFor[time.Time]():
			if field, _ := stored.FieldByName("Unknown"); !embedded && field.Tag.Get("json") != ",embed" {
				t.Errorf("%s needs a field Unknown; see record.Part", stored)
			}
			for field := range stored.Fields() {
				visit(field.Type, field.Anonymous)
			}
		}
	}
	for _, part := range []any{session.Session{}, session.Registration{}, person.Person{}} {
		visit(reflect.TypeOf(part), false)
	}
}

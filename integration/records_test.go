package integration

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/person"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// This file is the tests' way into a gateway's file storage, to look at records
// or to age them. It follows the format in docs/clustering.md and takes no
// lease, so the gateway must be idle.

// storedRecord is an opened record, and where it was found.
type storedRecord struct {
	Revision uint64 `json:"revision"`
	record.Record

	g   *gateway
	id  record.ID
	key string
}

func (g *gateway) ring() *seal.Ring { return assert.Must(seal.Parse(strings.Fields(g.keys))) }

func (g *gateway) put(key string, value []byte) {
	assert.NoError(g.t, (&certmagic.FileStorage{Path: g.storage}).Store(g.t.Context(), key, value))
}

func (g *gateway) glob(pattern string) []string {
	return assert.Must(fs.Glob(os.DirFS(g.storage), pattern))
}

func holderDir(holder record.HolderID) string {
	return fmt.Sprintf("%s/%02x/%s", storageRoot, holder[0], holder)
}

// newRecord returns an empty record, not yet saved.
func (g *gateway) newRecord(id record.ID) *storedRecord {
	return &storedRecord{Record: record.Record{Gateway: g.publicURL}, g: g, id: id, key: fmt.Sprintf("%s/%x/g0.t0.record", holderDir(id.Holder), id.Name)}
}

// recordsOf opens every record of a holder, each in its latest term.
func (g *gateway) recordsOf(holder record.HolderID) (records []*storedRecord) {
	for _, key := range g.glob(holderDir(holder) + "/*/*.record") {
		name, _ := record.ParseHash(path.Base(path.Dir(key)))
		r := &storedRecord{g: g, id: record.ID{Holder: holder, Name: name}, key: key}
		assert.Must(g.ring().Open(key, assert.Must(os.ReadFile(filepath.Join(g.storage, key))), r))
		records = append(slices.DeleteFunc(records, func(earlier *storedRecord) bool { return earlier.id == r.id }), r)
	}
	return records
}

func (g *gateway) onlyRecord(holder record.HolderID, matches func(*storedRecord) bool) *storedRecord {
	g.t.Helper()
	found := slices.DeleteFunc(g.recordsOf(holder), func(r *storedRecord) bool { return !matches(r) })
	assert.Equal(g.t, "matching records", len(found), 1)
	return found[0]
}

func (g *gateway) recordAt(id record.ID) *storedRecord {
	g.t.Helper()
	return g.onlyRecord(id.Holder, func(r *storedRecord) bool { return r.id == id })
}

// sessionOf takes a name such as demo or demo@work.
func (g *gateway) sessionOf(actor, name string) *storedRecord {
	g.t.Helper()
	server, account, _ := strings.Cut(name, "@")
	return g.onlyRecord(record.Identity{Actor: actor}.HolderID(), func(r *storedRecord) bool {
		ses := assert.Must(session.Part.In(r.Record))
		return ses.Server == server && ses.Account == account
	})
}

func (g *gateway) personOf(actor string) *storedRecord {
	g.t.Helper()
	return g.recordAt(person.ID(record.Identity{Actor: actor}.HolderID(), g.publicURL))
}

func (r *storedRecord) save() { r.g.put(r.key, r.g.ring().Seal(r.key, r)) }

// keyEnding returns another key of the record's term.
func (r *storedRecord) keyEnding(suffix string) string {
	return strings.TrimSuffix(r.key, "record") + suffix
}

// holdLease makes the record look owned by another node, until release.
func (r *storedRecord) holdLease() (release func() error) {
	key := r.keyEnding(fmt.Sprintf("r%d.lease", r.Revision))
	r.g.put(key, []byte(time.Now().Add(time.Hour).Format(time.RFC3339Nano)))
	return func() error { return os.Remove(filepath.Join(r.g.storage, key)) }
}

// invalidate has the gateway read the record again.
func (r *storedRecord) invalidate() {
	r.g.put(fmt.Sprintf("%s/bells/%02x", storageRoot, r.id.Holder[0]), []byte(rand.Text()))
	r.g.put(bellKey, []byte(rand.Text()))
	time.Sleep(record.Freshness)
}

func edit[T any](r *storedRecord, part record.Part[T], change func(*T)) {
	value := assert.Must(part.In(r.Record))
	change(&value)
	part.Put(&r.Record, value)
	r.save()
}

func (g *gateway) editSession(actor, name string, change func(*session.Session)) {
	g.t.Helper()
	r := g.sessionOf(actor, name)
	edit(r, session.Part, change)
	r.invalidate()
}

func (g *gateway) editPerson(actor string, change func(*person.Person)) {
	g.t.Helper()
	edit(g.personOf(actor), person.Part, change)
}

package integration

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

// These tests play a later version, which has stored things that this one does not know.

// laterMember is added to each JSON object, with the object's path as its value.
const laterMember = "later"

// eachObject visits the objects in JSON. It leaves out those whose members are
// data and not fields: HTTP headers and placeholders.
func eachObject(value any, path string, visit func(object map[string]any, path string)) {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			eachObject(item, fmt.Sprintf("%s.%d", path, i), visit)
		}
	case map[string]any:
		for name, member := range value {
			if name != "header" && name != "placeholders" {
				eachObject(member, path+"."+name, visit)
			}
		}
		visit(value, path)
	}
}

// asJSON opens the record again, without types.
func (r *storedRecord) asJSON() (all map[string]any) {
	assert.Must(r.g.ring().Open(r.key, r.g.stored()[r.key], &all))
	return all
}

// addLaterMembers returns the paths of the objects that it has added to.
func (r *storedRecord) addLaterMembers() []string {
	all := r.asJSON()
	eachObject(all, "", func(object map[string]any, path string) { object[laterMember] = path })
	r.g.put(r.key, r.g.ring().Seal(r.key, all))
	return r.laterMembers()
}

func (r *storedRecord) laterMembers() (paths []string) {
	eachObject(r.asJSON(), "", func(object map[string]any, path string) {
		if object[laterMember] == path {
			paths = append(paths, path)
		}
	})
	slices.Sort(paths)
	return paths
}

func TestEditsKeepWhatALaterVersionHasStored(t *testing.T) {
	t.Parallel()
	w := newWorld(t, signInByHeader(""), "")
	alice := w.person("alice")
	client := signedInClient(t, w.gateway, alice, "demo")
	assert.Must(alice.UntilCallback(connectDemo)) // a pending login too
	records := append(w.recordsOf(record.Identity{Actor: "alice"}.HolderID()), w.recordsOf(record.Nobody)...)
	assert.Equal(t, "records: a session, a person and a registration", len(records), 3)
	added := map[*storedRecord][]string{}
	for _, r := range records {
		added[r] = r.addLaterMembers()
	}
	assert.Contains(t, fmt.Sprint(slices.Collect(maps.Values(added))), ".session.grant.provider ", ".session.pending.grant.client ", ".person.approvals.0.seen", ".registration.client ")

	w.provider.ExpireAccessTokens()
	client.actsAs("alice")
	client.keep(client.renew())
	signedInClient(t, w.gateway, alice, "demo@work")
	assert.Contains(t, assert.Must(alice.CallTool("/mcp/demo", "write", nil)).Body, "further scope")
	w.keys = seal.NewKey() + " " + w.keys
	w.reload(w.settings(signInByHeader(""), ""))
	w.finishes("reseal", "resealed:4")
	w.finishes("prune", "")

	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 1)
	for r, paths := range added {
		assert.Equal(t, "what is kept", strings.Join(r.laterMembers(), " "), strings.Join(paths, " "))
	}
}

func TestPruningKeepsACredentialOfALaterKind(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for _, actor := range []string{"alice", "bob", "carol"} {
		assert.Must(w.person(actor).UntilCallback(connectDemo))
		edit(w.sessionOf(actor, "demo"), session.Part, func(ses *session.Session) { ses.Pending.Expires = time.Now() })
	}
	edit(w.sessionOf("alice", "demo"), session.Part, func(ses *session.Session) { ses.Unknown = []byte(`{"later":".session"}`) })
	edit(w.sessionOf("bob", "demo"), record.Part[string]("later_part"), func(key *string) { *key = "a key" })
	w.finishes("prune", "pruned:3")
	assert.Equal(t, "what is kept", strings.Join(w.sessionOf("alice", "demo").laterMembers(), " "), ".session")
	assert.Equal(t, "sessions", w.listing(""), "alice demo disconnected, bob demo disconnected")
}

func TestARecordOfALaterFormatIsUsedButNotEdited(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice, bob := w.connected("alice"), w.connected("bob")
	hers, his := w.sessionOf("alice", "demo"), w.sessionOf("bob", "demo")
	his.Parts["session"] = []byte(`{"grant":"of another shape"}`)
	for _, r := range []*storedRecord{hers, his} {
		r.Format = record.Format + 1
		r.save()
		r.invalidate()
	}
	before := w.stored()
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
	assert.Contains(t, whoami(bob, "demo"), "503", "later version")

	w.provider.ExpireAccessTokens()
	assert.Contains(t, whoami(alice, "demo"), "503", "later version")
	assert.Equal(t, "refreshes", w.provider.Counts().Refreshes, 0)
	answers(t, assert.Must(alice.Get(connectDemo)), http.StatusServiceUnavailable, "later version")
	answers(t, assert.Must(bob.Get("/oauth/mcp/")), http.StatusOK, "later version", "Disconnect")
	assert.Equal(t, "sessions", w.listing(""), "alice demo connected, unreadable")

	w.keys = seal.NewKey() + " " + w.keys
	w.reload("server other " + w.upstream.Endpoint)
	w.finishes("prune?unreadable=true&unconfigured=true", "later_version_kept:2")
	w.reload(w.settings("", ""))
	assert.Contains(t, w.manage(1, "reseal"), "later version")
	for _, r := range []*storedRecord{hers, his} {
		assert.Equal(t, "the record is unchanged", bytes.Equal(w.stored()[r.key], before[r.key]), true)
	}

	// A disconnect is the person's own wish, and no edit.
	answers(t, assert.Must(alice.Do(http.MethodPost, "/oauth/mcp/disconnect/demo", "")), http.StatusNoContent)
	assert.Equal(t, "status", statusOf(alice, "demo"), session.Disconnected)
	w.finishes("remove?actor=bob", "disconnected:1 revocation_failed:1 unreadable_deleted:1")
}

func TestASessionThatIsReadOnlyInPartIsStillRevoked(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	w.connected("alice")
	edit(w.sessionOf("alice", "demo"), record.Part[map[string]any]("session"), func(ses *map[string]any) { (*ses)["wanted"] = map[string]any{} })
	w.finishes("remove?actor=alice", "disconnected:1 revoked:1 unreadable_deleted:1")
}

func TestAMachineTokenIsRenewedWithWhatALaterVersionHasStored(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.provider.AddClient(testbed.Client{ID: "machine", Secret: "secret"})
	w.start(w.settings("", "grant client_credentials\nissuer $ISSUER\nclient_id machine\nclient_secret secret"))
	assert.Equal(t, "caller", whoami(w.person("alice"), "demo"), "machine")
	r := w.sessionOf("", "demo")
	r.addLaterMembers()
	w.provider.ExpireAccessTokens()
	assert.Equal(t, "caller after a renewal", whoami(w.person("alice"), "demo"), "machine")
	assert.Equal(t, "what is kept", strings.Join(r.laterMembers(), " "), " .session .session.grant .session.grant.provider")
}

func TestALaterFormatIsKeptWhicheverGatewayWroteIt(t *testing.T) {
	t.Parallel()
	w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
	w.site = fmt.Sprintf("mcp_oauth {\npublic_url %s/a\nencryption_key %s\nactor %s\nserver first %s\n}", w.origin, seal.NewKey(), w.actor, w.upstream.Endpoint)
	w.publicURL += "/b"
	w.start(w.settings("", ""))
	w.connected("alice")
	r := w.sessionOf("alice", "demo")
	r.Format = record.Format + 1
	edit(r, record.Part[map[string]any]("session"), func(ses *map[string]any) { (*ses)["wanted"] = map[string]any{} })
	w.finishes("prune?unreadable=true", "later_version_kept:1")
	w.finishes("remove?actor=alice", "disconnected:1 revoked:1 unreadable_deleted:1")
}

func TestATokenThatCannotBeFoundDoesNotCountAsRevoked(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	for actor, move := range map[string]func(ses, grant map[string]any){
		"alice": func(_, grant map[string]any) { grant["token"] = map[string]any{"later": grant["token"]} },
		"bob":   func(_, grant map[string]any) { grant["provider"] = "of another shape" },
		"carol": func(ses, grant map[string]any) { ses["grant"], ses["later"] = nil, grant },
	} {
		w.connected(actor)
		r := w.sessionOf(actor, "demo")
		r.Format = record.Format + 1
		edit(r, record.Part[map[string]any]("session"), func(ses *map[string]any) { move(*ses, (*ses)["grant"].(map[string]any)) })
		assert.Equal(t, actor+": failed revocations", w.lastLine("remove?actor=" + actor).Counts["revocation_failed"], 1)
	}
}

func TestThePageSaysWhenItCannotReadThePerson(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.person("alice")
	connect(t, alice, "demo@work")
	r := w.personOf("alice")
	r.Format, r.Parts["person"] = record.Format+1, []byte(`{"accounts":{}}`)
	r.save()
	answers(t, assert.Must(alice.Get("/oauth/mcp/")), http.StatusOK, "cannot be shown", "later version")
}

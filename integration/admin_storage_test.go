package integration

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func init() { caddy.RegisterModule(new(badListStorage)) }

// badListStorage fails List as the file "fault" in it says: "HOW FOLDER-PATTERN".
type badListStorage struct{ probedStorage }

func (*badListStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.bad_list", New: func() caddy.Module { return new(badListStorage) }}
}

func (s *badListStorage) CertMagicStorage() (certmagic.Storage, error) { return s, nil }

func (s *badListStorage) List(ctx context.Context, dir string, deep bool) ([]string, error) {
	fault, _ := s.Load(ctx, "fault")
	how, pattern, _ := strings.Cut(string(fault), " ")
	if hit, _ := filepath.Match(pattern, dir); hit && how == "held" {
		for s.Exists(ctx, "fault") && task.Sleep(ctx, 10*time.Millisecond) {
		}
	} else if hit {
		return nil, map[string]error{"error": errors.New("no listing"), "absent": fs.ErrNotExist, "empty": nil}[how]
	}
	return s.probedStorage.List(ctx, dir, deep)
}

func TestAFailedListingIsNeverEmpty(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"error", "absent", "empty"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
			w.start(w.settings("storage bad_list "+w.storage, ""))
			w.connected("alice")
			for _, level := range []string{"", "/*", "/*/*"} {
				assert.NoError(t, os.WriteFile(filepath.Join(w.storage, "fault"), []byte(how+" "+storageRoot+level), 0o600))
				answers(t, w.adminCall(http.MethodGet, adminPath+"connections", ""), http.StatusServiceUnavailable, "listing")
				assert.Contains(t, w.lastLine("reseal").Error, "safe to run again", "listing")
			}
			assert.Contains(t, w.lastLine("disconnect?actor=alice&server=old").Error, "listing")
			w.finishes("remove?actor=alice", "disconnected:1 revoked:1 unconfigured_not_searched:1")
			assert.NoError(t, os.Remove(filepath.Join(w.storage, "fault")))
			w.finishes("remove?actor=alice", "not_found:1")
		})
	}
}

func TestAdminFailsWhileStorageIsDown(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "", "")
	alice := w.connected("alice")
	for _, fault := range []string{storageDown, storageAbsent} {
		w.breakStorage(fault)
		for _, route := range []string{"disconnect?actor=alice&server=demo", "remove?actor=alice", "reset-client?server=demo", "reseal", "prune"} {
			page := w.adminCall(http.MethodPost, adminPath+route, "")
			assert.Contains(t, page.Body, "storage is unavailable")
			assert.Lacks(t, page.Body, "done", "not_found")
		}
	}
	answers(t, w.adminCall(http.MethodPost, adminPath+"reseal", ""), http.StatusServiceUnavailable)
	assert.Contains(t, w.manage(1, "reseal"), "not finished, and safe to run again")
	assert.Contains(t, w.manage(1, "list"), "storage is unavailable")
	w.breakStorage(storageWorks)
	assert.Equal(t, "caller", whoami(alice, "demo"), "alice")
}

func TestLongRunsShowProgressAndNoticeAReload(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"reseal", "prune --unconfigured"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			w := newStoppedWorld(t, testbed.ProviderOptions{}, testbed.UpstreamOptions{})
			without := w.settings("storage bad_list "+w.storage, "")
			with := without + "\nserver back " + w.upstream.Endpoint
			w.start(with)
			alice := w.person("alice")
			connect(t, alice, "back")
			w.reload(without)
			fault := filepath.Join(w.storage, "fault")
			assert.NoError(t, os.WriteFile(fault, []byte("held "+storageRoot+"/*"), 0o600))
			result := make(chan string, 1)
			go func() {
				_, stderr, err := w.run(strings.Fields("mcp-oauth " + command)...)
				result <- fmt.Sprint(stderr, err)
			}()
			assert.Eventually(t, "the run has begun", func() bool { return slices.Contains(w.storageCalls(), "list "+storageRoot) })

			w.keys = seal.NewKey() + " " + w.keys
			w.reload(with)
			time.Sleep(progressInterval)
			assert.NoError(t, os.Remove(fault))
			assert.Contains(t, <-result, " 50%", "reloaded meanwhile", "exit status 1")
			assert.Equal(t, "caller", whoami(alice, "back"), "alice")
		})
	}
}

package plugins

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
)

func open(name string, dir Dir) certmagic.Storage {
	return assert.Must((&Module{name, dir}).CertMagicStorage())
}

func TestEachDoubleListsInItsOwnWay(t *testing.T) {
	for name, want := range map[string]string{
		"redis":             "[a/b/c] [a/b/c/d]",
		"consul":            "[a/b/a a/b/c] [a/b/c/d a/bell]",
		"postgres":          "[a/b/c/d a/bell] []",
		"dynamodb":          "[a/b/c/d a/bell] [a/b/c/d a/bell]",
		"s3-ss098":          "[/a/b/ /a/bell] [/a/b/c/d /a/bell]",
		"s3-techknowlogick": "[acme/a/b/c/d acme/a/bell acme/z] [acme/a/b/c/d acme/a/bell acme/z]",
		"gcs":               "[a/bell] [a/b/c/d a/bell]",
	} {
		s := open(name, Dir(t.TempDir()))
		for _, key := range []string{"a/b/c/d", "a/b/gone/d", "a/bell", "z"} {
			assert.NoError(t, s.Store(t.Context(), key, []byte("x")))
		}
		assert.NoError(t, s.Delete(t.Context(), "a/b/gone/d"))
		list := func(recursive bool) []string {
			keys, _ := s.List(t.Context(), "a/b", recursive)
			return slices.Sorted(slices.Values(keys))
		}
		assert.Equal(t, name, fmt.Sprint(list(false), list(true)), want)
	}
}

func TestEachDoubleWaitsForALockInItsOwnWay(t *testing.T) {
	for name, want := range map[string]string{
		"redis":             "failed after 2s, 0 spins, left []",
		"consul":            "passed after 2s, 0 spins, left [name]",
		"postgres":          "failed after 0s, 0 spins, left []",
		"dynamodb":          "failed after 2s, 0 spins, left []",
		"s3-ss098":          "passed after 0s, 0 spins, left []",
		"s3-techknowlogick": "failed after 1m3s, 1 spins, left []",
		"gcs":               "failed after 2s, 0 spins, left []",
	} {
		dir := Dir(t.TempDir())
		synctest.Test(t, func(t *testing.T) {
			holder, begun := open(name, dir), time.Now()
			assert.NoError(t, holder.Lock(t.Context(), "name"))
			ctx, cancel := context.WithTimeout(t.Context(), 2100*time.Millisecond)
			defer cancel()
			outcome := "passed"
			if open(name, dir).Lock(ctx, "name") != nil {
				outcome = "failed"
			}
			assert.NoError(t, holder.Unlock(t.Context(), "name"))
			got := fmt.Sprintf("%s after %v, %d spins, left %s", outcome, time.Since(begun).Round(time.Second), dir.Count(Spins), dir.Keys(""))
			assert.Equal(t, name, got, want)
		})
	}
}

func TestAMasterTakesOnlyItsOwnKeysAway(t *testing.T) {
	assert.Equal(t, "the check value of XMODEM", crc16("123456789"), 0x31c3)
	dir := Dir(t.TempDir())
	s := open("redis", dir)
	for i := range 20 {
		key := fmt.Sprint("folder/", i)
		assert.NoError(t, s.Store(t.Context(), key, []byte("x")))
		dir.On(MasterDown(1))
		_, err := s.Load(t.Context(), key)
		assert.Equal(t, key+" is absent", errors.Is(err, fs.ErrNotExist), MasterOf(key) == 1)
		assert.Equal(t, key+" is refused", s.Store(t.Context(), key, nil) != nil, MasterOf(key) == 1 || MasterOf("folder") == 1)
		dir.Off(MasterDown(1))
	}
}

func TestGCSLimitsWritesAndHidesItsConfig(t *testing.T) {
	dir := Dir(t.TempDir())
	s := open("gcs", dir)
	assert.Equal(t, "its config", string(assert.Must(json.Marshal(s))), "{}")
	assert.Contains(t, string(assert.Must(json.Marshal(open("redis", dir)))), string(dir))
	dir.On(LimitWrites)
	synctest.Test(t, func(t *testing.T) {
		for _, wait := range []time.Duration{time.Second, time.Second / 2, time.Second} {
			time.Sleep(wait)
			assert.Equal(t, "the write is refused", s.Store(t.Context(), "key", nil) != nil, wait < time.Second)
		}
	})
	assert.Equal(t, "fast writes", dir.Count(FastWrites), 1)
}

package rig_test

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func TestCaddyOnRedisObeysEveryControl(t *testing.T) {
	redis, addr := rig.StartRedis(t), rig.Addr()
	config := func(reply string) string {
		return fmt.Sprintf("{\nstorage redis %s\n}\nhttp://%s {\nrespond %s\n}", redis.Addr, addr, reply)
	}
	expect := func(want string, within time.Duration) {
		t.Helper()
		var got []byte
		client := testbed.NewBrowser("", "").Client()
		client.Timeout = within
		if resp, err := client.Get("http://" + addr); err == nil {
			got, _ = io.ReadAll(resp.Body)
			rig.Check(t, resp.Body.Close())
		}
		if string(got) != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}

	caddy := rig.StartCaddy(t, config("one"))
	expect("one", time.Minute)
	rig.Check(t, caddy.Reload(config("two")))
	expect("two", time.Minute)
	rig.Check(t, caddy.Pause())
	expect("", 200*time.Millisecond)
	rig.Check(t, caddy.Resume())
	expect("two", time.Minute)
	rig.Check(t, redis.Restart())
	rig.Check(t, caddy.Restart())
	expect("two", time.Minute)
	caddy.Kill()
	expect("", time.Minute)
}

package upgrade

import (
	"flag"
	"log"
	"os"
	"sync"
	"testing"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
)

// releasedCommit is the version that people upgrade from.
const releasedCommit = "e33514560a43e55949915d3658774103ef11d78b"

var (
	// releasedDir holds the files of releasedCommit, once releasedBinary has returned.
	releasedDir string

	buildReleased = sync.OnceValues(func() (string, error) { return rig.BuildCommit(releasedCommit, releasedDir) })
)

func TestMain(m *testing.M) {
	err := flag.Set("test.parallel", "6") // much of a test is waiting: a disconnect takes a second
	if err == nil {
		releasedDir, err = os.MkdirTemp("", "mcp-oauth-released-")
	}
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(releasedDir)
	m.Run()
}

func releasedBinary(t rig.T) string {
	t.Helper()
	binary, err := buildReleased()
	rig.Check(t, err)
	return binary
}

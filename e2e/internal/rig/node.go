package rig

import (
	"context"
	"os"
	"os/exec"
	"sync"
)

var nodeModules = sync.OnceValues(func() (string, error) { return output(exec.Command("npm", "ls")) })

// Node returns the command line that runs a script of the e2e module, with its servers on loopback.
// It needs Node.js 22 or later on PATH, and "npm ci" to have been run in e2e.
func Node(t T, script string, args ...string) []string {
	t.Helper()
	must(t, nodeModules)
	return append([]string{"node", "--import", Path(t, "js/loopback.js"), Path(t, script)}, args...)
}

// RunInChromium runs a script of browser tests to its end, with additional NAME=value variables.
func RunInChromium(ctx context.Context, t T, script string, env ...string) {
	t.Helper()
	chromium, err := exec.LookPath("chromium")
	Check(t, err)
	node := Node(t, script)
	cmd := exec.CommandContext(ctx, node[0], node[1:]...)
	cmd.Env = append(append(os.Environ(), "CHROMIUM="+chromium), env...)
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	Check(t, err)
}

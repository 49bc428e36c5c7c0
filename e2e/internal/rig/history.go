package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// BuildCommit unpacks a commit of this repository into dir, builds that commit's cmd/caddy there,
// and returns the binary. It needs git and tar, and leaves the work tree alone.
func BuildCommit(commit, dir string) (string, error) {
	module, err := moduleDir()
	if err != nil {
		return "", err
	}
	archive, binary := filepath.Join(dir, "source.tar"), filepath.Join(dir, "caddy")
	if _, err := output(exec.Command("git", "-C", filepath.Dir(module), "archive", "--output", archive, commit)); err != nil {
		return "", fmt.Errorf("cannot read commit %s. It takes git and a clone with full history: "+
			"install git, and in a shallow clone run \"git fetch --unshallow\".\n%w", commit, err)
	}
	if _, err := output(exec.Command("tar", "-xf", archive, "-C", dir)); err != nil {
		return "", err
	}
	build := exec.Command("go", "build", "-C", filepath.Join(dir, "e2e"), "-buildvcs=false", "-o", binary, "./cmd/caddy")
	build.Env = append(os.Environ(), "GOWORK=off") // a workspace would bring in today's code
	_, err = output(build)
	return binary, err
}

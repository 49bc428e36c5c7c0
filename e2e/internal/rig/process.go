package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// patience bounds a start, a graceful stop and any other wait. It outlasts the longest token call.
const patience = 90 * time.Second

// Process is a server that can be stopped, frozen and started again.
// Start must not run at the same time as its other methods.
type Process struct {
	Addr string // where it listens
	Dir  string // its working directory and home, which also holds its log

	args   []string
	env    []string
	ready  func() error
	cmd    *exec.Cmd
	exited chan struct{}
}

// Start runs a program with additional NAME=value variables, and waits until it listens on addr.
func Start(t T, addr string, env []string, args ...string) *Process {
	t.Helper()
	p := newProcess(t, addr, env, args...)
	Check(t, p.Start())
	return p
}

func newProcess(t T, addr string, env []string, args ...string) *Process {
	p := &Process{Addr: addr, Dir: t.TempDir(), args: args, env: env}
	p.ready = p.dial
	t.Cleanup(func() {
		if p.cmd == nil {
			return
		}
		p.Kill()
		if t.Failed() {
			lines := strings.Split(p.Log(), "\n")
			t.Logf("%s on %s logged:\n%s", filepath.Base(args[0]), addr, strings.Join(lines[max(0, len(lines)-30):], "\n"))
		}
	})
	return p
}

func (p *Process) dial() error {
	conn, err := net.Dial("tcp", p.Addr)
	if err != nil {
		return err
	}
	return conn.Close()
}

// command runs the process's program, in its home and environment.
func (p *Process) command(args ...string) *exec.Cmd {
	cmd := exec.Command(p.args[0], args...)
	cmd.Dir = p.Dir
	cmd.Env = append(os.Environ(), "HOME="+p.Dir, "XDG_DATA_HOME="+p.Dir, "XDG_CONFIG_HOME="+p.Dir)
	cmd.Env = append(cmd.Env, p.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// Start runs the process, again after Stop or Kill, and waits until it is ready.
func (p *Process) Start() error {
	log, err := os.OpenFile(p.logPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	cmd, exited := p.command(p.args[1:]...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return err
	}
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // the outcome is in cmd.ProcessState
		close(exited)
	}()

	deadline := time.After(patience)
	for p.ready() != nil {
		select {
		case <-exited:
			return fmt.Errorf("%s ended at start: %s", p.args[0], cmd.ProcessState)
		case <-deadline:
			return fmt.Errorf("%s is not ready on %s after %s", p.args[0], p.Addr, patience)
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil
}

// Stop sends SIGTERM and waits for a clean exit.
func (p *Process) Stop() error {
	if err := p.cmd.Process.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	select {
	case <-p.exited:
	case <-time.After(patience):
		return fmt.Errorf("%s still runs %s after SIGTERM", p.args[0], patience)
	}
	if !p.cmd.ProcessState.Success() {
		return fmt.Errorf("%s stopped with %s", p.args[0], p.cmd.ProcessState)
	}
	return nil
}

// Restart stops the process gracefully and starts it again.
func (p *Process) Restart() error {
	if err := p.Stop(); err != nil {
		return err
	}
	return p.Start()
}

// Kill ends the process at once, if it still runs.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// Pause freezes the process. It returns once every thread has stopped, which is some time after the signal.
func (p *Process) Pause() error {
	if err := p.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	_, err := syscall.Wait4(p.PID(), nil, syscall.WUNTRACED, nil)
	return err
}

// Resume thaws the process with SIGCONT.
func (p *Process) Resume() error { return p.cmd.Process.Signal(syscall.SIGCONT) }

// PID returns the ID of the latest run.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Log returns the output of all runs so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logPath())
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func (p *Process) logPath() string { return filepath.Join(p.Dir, "log") }

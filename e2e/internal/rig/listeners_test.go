package rig

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSecondListenerShowsUntilItCloses(t *testing.T) {
	sharing := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		failure := conn.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(failure, err)
	}}
	addr := Addr()
	listen := func() net.Listener {
		listener, err := sharing.Listen(t.Context(), "tcp", addr)
		Check(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		return listener
	}
	old, _ := listen(), listen()
	if listensOnce(os.Getpid()) == nil {
		t.Fatal("two listeners on one port went unseen")
	}
	Check(t, old.Close())
	Check(t, listensOnce(os.Getpid()))
}

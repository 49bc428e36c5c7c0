//go:build unix

package testbed

import (
	"net/netip"
	"syscall"
)

// Listeners counts this process's sockets that listen on the port of an IPv4
// address. A reload is over when that is one again. Caddy's own count will not
// do: it drops before the old socket closes and resets what it has just taken.
func Listeners(address string) (count int) {
	port := int(netip.MustParseAddrPort(address).Port())
	for fd := range 4096 {
		local, _ := syscall.Getsockname(fd) // most are no socket
		if local, ok := local.(*syscall.SockaddrInet4); ok && local.Port == port {
			if _, err := syscall.Getpeername(fd); err != nil {
				count++
			}
		}
	}
	return count
}

package rig

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// listensOnce reports an error while a process has two listening sockets on one IPv4 address.
func listensOnce(pid int) error {
	dir := fmt.Sprint("/proc/", pid)
	files, err := os.ReadDir(filepath.Join(dir, "fd"))
	if err != nil {
		return err
	}
	own := map[string]bool{}
	for _, file := range files {
		target, _ := os.Readlink(filepath.Join(dir, "fd", file.Name())) // it may have closed since
		own[target] = true
	}
	table, err := os.Open(filepath.Join(dir, "net", "tcp"))
	if err != nil {
		return err
	}
	defer table.Close()

	const listening = "0A"
	sockets, lines := map[string]string{}, bufio.NewScanner(table)
	for lines.Scan(); lines.Scan(); { // the first line has the titles
		fields := strings.Fields(lines.Text())
		address, state, socket := fields[1], fields[3], "socket:["+fields[9]+"]"
		if state != listening {
			break // listeners come first, and the rest of the table can be long
		}
		if !own[socket] {
			continue
		}
		if other, found := sockets[address]; found && other != socket {
			return fmt.Errorf("process %d has two listeners on %s", pid, address)
		}
		sockets[address] = socket
	}
	return lines.Err()
}

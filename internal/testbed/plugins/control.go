package plugins

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Dir is a double's folder. Each key is a file there, as in Caddy's file storage.
// Faults, counters and locks are files in its subfolder .like.
type Dir string

const controlFolder = ".like"

func (d Dir) control(name string) string { return filepath.Join(string(d), controlFolder, name) }

// Fault is on while a file of that name is in .like.
type Fault string

// The faults. Each double reports a failure in its own way.
const (
	Down        Fault = "down"         // every call fails
	ReadsFail   Fault = "reads-fail"   // Load, Exists and Stat fail
	WritesFail  Fault = "writes-fail"  // Store, Delete, Lock and Unlock fail
	ListFails   Fault = "list-fails"   // List fails
	ListHangs   Fault = "list-hangs"   // List waits until this is off, or its context ends
	LimitWrites Fault = "limit-writes" // gcs refuses the writes that FastWrites counts

	cutListings Fault = "cut-listings"
)

// MasterDown takes away master 0, 1 or 2 of the redis double.
func MasterDown(master int) Fault { return Fault(fmt.Sprintf("master-%d-down", master)) }

// On switches a fault on.
func (d Dir) On(f Fault) { must(d.write(d.control(string(f)), nil)) }

// Off switches a fault off.
func (d Dir) Off(f Fault) { must(os.RemoveAll(d.control(string(f)))) }

func (d Dir) has(f Fault) bool {
	_, err := os.Stat(d.control(string(f)))
	return err == nil
}

// Order is that in which a backend comes across its keys.
type Order string

// The orders.
const (
	Sorted      Order = "sorted"       // as by an index
	OldestFirst Order = "oldest-first" // as in a table that only grows
	NewestFirst Order = "newest-first" // as in a table whose early rows were freed
	Shuffled    Order = "shuffled"     // anew for each listing
)

// CutListings has List stop in silence after so many keys, as Postgres does at
// its time limit. It applies to all doubles but redis and consul.
func (d Dir) CutListings(order Order, keys int) {
	must(d.write(d.control(string(cutListings)), fmt.Append(nil, order, " ", keys)))
}

// MendListings undoes CutListings.
func (d Dir) MendListings() { d.Off(cutListings) }

// Counter is a file in .like with a line for each addition.
type Counter string

// The counters. They add up all processes, and are never reset.
const (
	Lists       Counter = "lists"        // calls of List
	KeysScanned Counter = "keys-scanned" // keys that the backend went through for those
	Spins       Counter = "spins"        // calls of Lock that would have burnt a core
	FastWrites  Counter = "fast-writes"  // writes on gcs within a second of the last to that name
)

// Count reads a counter.
func (d Dir) Count(c Counter) (sum int) {
	lines, _ := os.ReadFile(d.control(string(c))) // absent while it is zero
	for _, line := range strings.Fields(string(lines)) {
		n, _ := strconv.Atoi(line)
		sum += n
	}
	return sum
}

func (d Dir) add(c Counter, n int) {
	must(os.MkdirAll(d.control(""), 0o700))
	file, err := os.OpenFile(d.control(string(c)), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	must(err)
	defer file.Close()
	_, err = fmt.Fprintln(file, n)
	must(err)
}

// must is for steps that only a broken test bed could fail.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

package mcpwire

import (
	"bytes"
	"errors"
	"io"
	"iter"
)

// EventWriter copies a server-sent event stream and lets Edit change each
// event's data. An event is held only until its last line, before which no
// client could use it. Comments between events pass at once.
type EventWriter struct {
	To   io.Writer
	Edit func(name string, data []byte) ([]byte, error) // it may shorten data in place

	// Room is where events are held. Without one, they are on the heap.
	Room Room

	// An event of more than Limit bytes passes unedited. If Strict, or if it is
	// an endpoint event, it is an error instead.
	Limit  int
	Strict bool

	held      []byte // begins at the start of a line
	inLine    bool   // the current line has begun
	afterCR   bool   // a line feed now would complete a CRLF
	passing   bool   // the current event is over the limit
	streaming bool   // and the start of the current line has gone out
}

// Room is memory that is accounted for.
type Room interface {
	// Grow returns held with a capacity of at least size.
	Grow(held []byte, size int) ([]byte, error)

	// Release takes back what Grow has given.
	Release()
}

// ErrEventTooLarge ends a stream.
var ErrEventTooLarge = errors.New("an event is too large to check")

func (w *EventWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		var err error
		if w.afterCR {
			rest = bytes.TrimPrefix(rest, lineFeed)
			err = w.completeCR()
		} else {
			piece, ended := rest, false
			if i := lineEnd(rest); i >= 0 {
				piece, ended = rest[:i+1], true
			}
			rest = rest[len(piece):]
			err = w.take(piece, ended)
		}
		if err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

var (
	lineFeed      = []byte("\n")
	dataPrefix    = []byte("data: ")
	byteOrderMark = []byte("\uFEFF")
)

// completeCR follows every CR with an LF. Some clients know no other line end,
// and must not see other events than Edit did.
func (w *EventWriter) completeCR() error {
	if w.afterCR = false; len(w.held) == 0 {
		return w.send(lineFeed)
	}
	return w.hold(lineFeed)
}

func (w *EventWriter) hold(piece []byte) error {
	size := len(w.held) + len(piece)
	if w.Strict && size > w.Limit {
		return ErrEventTooLarge
	}
	if w.Room != nil {
		grown, err := w.Room.Grow(w.held, size)
		if err != nil {
			return err
		}
		w.held = grown
	}
	w.held = append(w.held, piece...)
	return nil
}

func (w *EventWriter) release() {
	if w.held = nil; w.Room != nil {
		w.Room.Release()
	}
}

// lineEnd finds the first CR or LF without looking far beyond it.
func lineEnd(p []byte) int {
	for at := 0; at < len(p); at += 512 {
		block := p[at:min(at+512, len(p))]
		lf := bytes.IndexByte(block, '\n')
		if lf >= 0 {
			block = block[:lf]
		}
		if cr := bytes.IndexByte(block, '\r'); cr >= 0 {
			return at + cr
		}
		if lf >= 0 {
			return at + lf
		}
	}
	return -1
}

// take handles a piece of one line.
func (w *EventWriter) take(piece []byte, ended bool) error {
	blank := ended && len(piece) == 1 && !w.inLine
	w.inLine, w.afterCR = !ended, piece[len(piece)-1] == '\r'
	if w.streaming {
		w.streaming = !ended
		return w.send(piece)
	}
	if err := w.hold(piece); err != nil {
		return err
	}
	switch {
	case w.passing || len(w.held) > w.Limit:
		w.passing = !blank
		return w.pass()
	case blank, ended && w.held[0] == ':': // a comment outside an event is complete in itself
		return w.dispatch()
	}
	return nil
}

// maxNameLine is how much of a line pass waits for, to see if it names the event.
const maxNameLine = 256

// pass sends on what is held of an event that is too large to edit.
func (w *EventWriter) pass() error {
	line := bytes.TrimPrefix(w.held[bytes.LastIndexAny(w.held, "\r\n")+1:], byteOrderMark)
	if w.inLine && len(line) < maxNameLine {
		return nil
	}
	if nameOf(w.held) == "endpoint" || bytes.HasPrefix(line, []byte("event:")) {
		return ErrEventTooLarge
	}
	defer w.release()
	w.streaming = w.inLine
	return w.send(w.held)
}

// dispatch sends on the event that is held. That may be large, so it is not copied.
func (w *EventWriter) dispatch() (err error) {
	defer w.release()
	event, name := w.held, nameOf(w.held)
	var before []byte
	var lines int
	for f := range fields(event) {
		if f.is("data") {
			before, lines = f.value, lines+1
		}
	}
	whole := true
	switch {
	case lines == 0:
		return w.send(event)
	case lines > 1 && len(event) <= maxCopied:
		before = appendData(nil, event)
	case lines > 1:
		if event, whole = withoutData(event), false; len(event) > maxCopied {
			return ErrEventTooLarge
		}
		before = appendData(w.held[:0], w.held)
	}
	after, err := w.Edit(name, before)
	if err != nil {
		return err
	}
	if whole && bytes.Equal(before, after) {
		return w.send(event)
	}
	for f := range fields(event) {
		if !f.is("data") && err == nil {
			err = w.send(f.line, lineFeed)
		}
	}
	for line := range bytes.SplitSeq(after, lineFeed) {
		if err == nil {
			err = w.send(dataPrefix, line, lineFeed)
		}
	}
	if err != nil {
		return err
	}
	return w.send(lineFeed)
}

// maxCopied is the most of an event that is held twice. The data lines of a larger
// one are joined in place, and it goes on with the same fields in another layout.
const maxCopied = 128 << 10

// appendData joins an event's data lines. It may write over the event.
func appendData(data, event []byte) []byte {
	for f := range fields(event) {
		if f.is("data") {
			data = append(append(data, f.value...), '\n')
		}
	}
	return data[:len(data)-1]
}

// withoutData copies an event's other lines. It stops once they exceed maxCopied.
func withoutData(event []byte) (rest []byte) {
	for f := range fields(event) {
		if !f.is("data") && len(rest) <= maxCopied {
			rest = append(append(rest, f.line[:min(len(f.line), maxCopied)]...), '\n')
		}
	}
	return rest
}

// field is one line of an event.
type field struct{ line, name, value []byte }

func (f field) is(name string) bool { return string(f.name) == name }

func fields(event []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for line := range bytes.Lines(bytes.TrimPrefix(event, byteOrderMark)) {
			line = bytes.TrimRight(line, "\r\n")
			name, value, _ := bytes.Cut(line, []byte(":"))
			if len(line) > 0 && !yield(field{line, name, bytes.TrimPrefix(value, []byte(" "))}) {
				return
			}
		}
	}
}

func nameOf(event []byte) string {
	var name []byte
	for f := range fields(event) {
		if f.is("event") {
			name = bytes.TrimSpace(f.value)
		}
	}
	return string(name)
}

func (w *EventWriter) send(pieces ...[]byte) error {
	for _, p := range pieces {
		if _, err := w.To.Write(p); err != nil {
			return err
		}
	}
	return nil
}

package mcpwire

import (
	"errors"
	"strings"
	"testing"
)

func TestLargeEventsOfManyLines(t *testing.T) {
	for _, word := range []string{"a", "x"} { // left as it is, and edited
		lines := strings.Repeat("data:"+word+"\r\ndata\ndata:  "+strings.Repeat("b", maxCopied/8)+"\n", 5)
		checkEvents(t, "id: 1\n"+lines+"event: message\n"+lines+"\ndata: x\n\n", 1000)
	}
	mostlyComment := ":" + strings.Repeat("a", maxCopied)
	if out, err := relayed(EventWriter{Limit: 1 << 30}, "data: a\n"+mostlyComment+"\ndata: b\n\n", 1000); out != "" || !errors.Is(err, ErrEventTooLarge) {
		t.Errorf("got %d bytes, %v", len(out), err)
	}
}

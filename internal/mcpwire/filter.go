package mcpwire

import (
	"bytes"
	"regexp"

	"github.com/go-json-experiment/json/jsontext"
)

// Filter cuts the tools that are not allowed out of a reply, or a batch of
// replies, and leaves every other byte as it is. An entry without one clear
// name is cut too. What is not JSON passes unless it may hold a tool list.
//
// It works in place, so that a large list needs no more memory than itself.
func (t *ToolRules) Filter(data []byte) ([]byte, error) {
	f := filter{reader: newReader(data), rules: t, data: data, kept: data[:0]}
	defer f.close()
	f.Reset(&f.input, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	var err error
	if f.PeekKind() == '[' {
		err = f.array(f.message)
	} else {
		err = f.message()
	}
	if err == nil {
		err = f.end()
	}
	switch {
	case err != nil && (f.copied > 0 || toolsKey.Match(data)):
		return nil, err
	case err != nil || f.copied == 0:
		return data, nil
	}
	return append(f.kept, data[f.copied:]...), nil
}

// toolsKey matches the key, or an escaped letter that could be part of it.
var toolsKey = regexp.MustCompile(`(?i)"tools"|\\u00[4-7]`)

type filter struct {
	*reader
	rules  *ToolRules
	data   []byte
	kept   []byte // what stays of data[:copied], moved to the front of data
	copied int64
}

func (f *filter) message() error {
	return f.within("result", func() error { return f.within("tools", f.tools) })
}

// within calls read for every member of an object that a client could take for
// field, and skips all else.
func (f *filter) within(field string, read func() error) error {
	if f.PeekKind() != '{' {
		return f.skip()
	}
	return f.members(func(key string) error {
		if resembles(key, field) {
			return read()
		}
		return f.skip()
	})
}

func (f *filter) tools() error {
	if f.PeekKind() != '[' {
		return f.skip()
	}
	var cutOne, keptOne bool
	return f.array(func() error {
		start := f.InputOffset() // before the comma, if there is one
		var name string
		var names int
		err := f.within("name", func() (err error) {
			names++
			name, err = f.name()
			return err
		})
		if err != nil || names != 1 || !f.rules.Allows(name) {
			cutOne = true
			f.cut(start, f.InputOffset())
			return err
		}
		if cutOne && !keptOne {
			f.cut(start, start+int64(bytes.IndexByte(f.data[start:], ','))+1)
		}
		keptOne = true
		return nil
	})
}

func (f *filter) cut(from, to int64) {
	f.kept, f.copied = append(f.kept, f.data[f.copied:from]...), to
}

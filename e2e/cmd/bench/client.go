package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"
)

// patience bounds one request.
const patience = time.Minute

// caller is a person, and the header that says so to a proxy.
type caller struct{ user, header, value string }

func (c caller) servedAs(user string) caller { return caller{user, c.header, c.value} }

// client is one HTTP/1.1 connection that repeats one kind of work, with none of http.Client's goroutines.
type client struct {
	to   *proxy
	work work
	head []byte // of a request, up to the caller's header
	body []byte

	conn   net.Conn
	reader *bufio.Reader
	buffer []byte
}

// errWrongPerson is never forgiven.
var errWrongPerson = errors.New("the reply is not for this caller")

// retryLater is a 503 that says when to come back.
type retryLater struct {
	error
	after time.Duration
}

func newClient(to *proxy, w work) *client {
	head := fmt.Appendf(nil, "POST %s HTTP/1.1\r\nHost: %s\r\nAccept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"+
		"Content-Length: %d\r\nMcp-Protocol-Version: 2025-11-25\r\n%s: %s\r\n", w.path, to.addr, len(w.body), replyHeader, w.asks.name)
	if to.process == nil {
		head = append(head, directHeader+": 1\r\n"...)
	}
	return &client{to: to, work: w, head: head, body: []byte(w.body), buffer: make([]byte, min(w.gets.length("")+1<<10, 256<<10))}
}

func (c *client) dial() (err error) {
	if c.conn != nil {
		return nil
	}
	if c.conn, err = net.Dial("tcp", c.to.addr); err != nil {
		return err
	}
	if c.to.tls != nil {
		secure := tls.Client(c.conn, c.to.tls)
		c.conn, err = secure, secure.Handshake()
	}
	c.reader = bufio.NewReader(c.conn)
	return err
}

func (c *client) close() {
	if c.conn != nil {
		c.conn.Close()
		c.conn = nil
	}
}

// call sends one request, and returns how long the right reply took.
func (c *client) call(who caller) (time.Duration, error) {
	begun := time.Now()
	err := c.dial()
	if err == nil {
		err = errors.Join(c.conn.SetDeadline(begun.Add(patience)), c.send(who))
	}
	if err == nil {
		err = c.receive(who.user)
	}
	if err != nil {
		c.close()
	}
	return time.Since(begun), err
}

func (c *client) send(who caller) error {
	request, body := append(c.buffer[:0], c.head...), c.body
	for _, part := range []string{who.header, ": ", who.value, "\r\n\r\n"} {
		request = append(request, part...)
	}
	if len(body) <= 4<<10 { // one packet, and over TLS one record
		request, body = append(request, body...), nil
		c.buffer = request[:cap(request)]
	}
	_, err := c.conn.Write(request)
	if err == nil && body != nil {
		_, err = c.conn.Write(body)
	}
	return err
}

// receive checks a reply's status, person and length.
func (c *client) receive(user string) error {
	resp, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	want := c.work.gets
	start := c.buffer[:len(want.head)+len(user)]
	length, err := io.ReadFull(resp.Body, start)
	if resp.StatusCode != http.StatusOK || err == nil && !bytes.HasPrefix(start, want.head) {
		rest, _ := io.ReadAll(io.LimitReader(resp.Body, 400))
		err = fmt.Errorf("%s: %s%s", resp.Status, start[:length], rest)
		if seconds, _ := strconv.Atoi(resp.Header.Get("Retry-After")); resp.StatusCode == http.StatusServiceUnavailable && seconds > 0 {
			return retryLater{err, time.Duration(seconds) * time.Second}
		}
		return err
	}
	if got := start[len(want.head):]; err == nil && string(got) != user {
		return fmt.Errorf("%w: %s got that of %s", errWrongPerson, user, got)
	}
	for err == nil {
		var n int
		n, err = resp.Body.Read(c.buffer)
		length += n
	}
	switch {
	case !errors.Is(err, io.EOF):
		return err
	case length != want.length(user):
		return fmt.Errorf("the reply has %d bytes, not %d", length, want.length(user))
	}
	return nil
}

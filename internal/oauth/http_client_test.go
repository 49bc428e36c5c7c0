package oauth

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
)

func TestIsPublic(t *testing.T) {
	for want, addresses := range map[bool]string{
		true: "1.1.1.1 100.128.0.1 172.32.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101",
		false: "0.0.0.0 0.1.2.3 127.0.0.2 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 192.0.0.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 " +
			":: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1",
	} {
		for address := range strings.FieldsSeq(addresses) {
			if IsPublic(netip.MustParseAddr(address)) != want {
				t.Errorf("%s: want %v", address, want)
			}
		}
	}
}

// The dialler and the resolver are fakes, so nothing leaves the process.
func TestWhatTheGuardDials(t *testing.T) {
	for _, c := range []struct {
		allowed, url string
		dials        bool
	}{
		{"", "https://1.1.1.1/", true},
		{"", "http://1.1.1.1/", false},
		{"", "https://user@1.1.1.1/", false},
		{"", "https://10.0.0.1/", false},
		{"", "https://[::ffff:10.0.0.1]/", false},
		{"", "http://127.0.0.1/", false},
		{"localhost", "http://127.0.0.1/", true},
		{"localhost", "http://127.0.0.2/", false},
		{"10.0.0.0/8", "https://10.1.2.3/", true},
		{"10.0.0.0/8", "http://10.1.2.3/", false},
		{"10.0.0.0/8", "https://192.168.0.1/", false},
		{"[fd00::1]:443", "https://[fd00::1]/", true},
		{"SSO.Corp.test", "https://sso.corp.test./", true},
		{"*.corp.test", "https://a.b.corp.test/", true},
	} {
		dialled := make(chan string, 1)
		g, err := NewHTTPClient(&http.Transport{DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			dialled <- address
			return nil, errors.New("no network")
		}}, strings.Fields(c.allowed))
		if err != nil {
			t.Fatal(err)
		}
		g.Resolver = &net.Resolver{PreferGo: true, Dial: noNetwork}
		if _, err = g.Get(t.Context(), c.url); (len(dialled) > 0) != c.dials || Is(err, Refused) == c.dials {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAllowedNames(t *testing.T) {
	g, _ := NewHTTPClient(new(http.Transport), []string{"*.corp.test", "sso.test"})
	for _, host := range []string{"corp.test", "evilcorp.test", "a.corp.test.evil", "a.sso.test"} {
		if g.allowsName(host) {
			t.Errorf("%s is allowed", host)
		}
	}
	for _, entry := range []string{"*", "*.", ".", "https://sso.test", "10.0.0.0/99", "a*.test"} {
		if _, err := NewHTTPClient(new(http.Transport), []string{entry}); err == nil {
			t.Errorf("%q is accepted", entry)
		}
	}
}

package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/caddymcpoauth/caddy-mcp-oauth/e2e/internal/rig"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed"
)

func byHeader(user string) caller { return caller{user, userHeader, user} }

// Names have one length, so that replies do.
func (w *world) newPerson() caller { return byHeader(fmt.Sprintf("user%08d", w.named.Add(1))) }
func seededPerson(i int) caller    { return byHeader(fmt.Sprintf("seed%08d", i)) }

func (w *world) browser(gateway *proxy, who caller) *testbed.Browser {
	browser := testbed.NewBrowser(w.publicURL, who.user).Via(gateway.origin())
	browser.Header.Set(userHeader, who.user)
	return browser
}

// visit sends one request that must get the given status.
func visit(browser *testbed.Browser, method, address string, status int) (*testbed.Page, error) {
	page, err := browser.Do(method, address, "")
	if err == nil && page.Status != status {
		err = fmt.Errorf("want status %d, but got %d from %s: %s", status, page.Status, page.URL, page.Words())
	}
	return page, err
}

// A login is these requests: connect, the provider's approval, and the callback.
var loginStatuses = [...]int{http.StatusFound, http.StatusFound, http.StatusSeeOther}

// login returns the time of each request.
func login(browser *testbed.Browser, server string) (took [len(loginStatuses)]time.Duration, err error) {
	address := "/oauth/mcp/connect/" + server
	for i, status := range loginStatuses {
		begun := time.Now()
		page, err := visit(browser, http.MethodGet, address, status)
		if err != nil {
			return took, err
		}
		address, took[i] = page.Location, time.Since(begun)
	}
	return took, nil
}

func (w *world) connect(gateway *proxy, people ...caller) error {
	return inParallel(len(people), func(i int) error {
		_, err := login(w.browser(gateway, people[i]), serverName(0))
		return err
	})
}

func (b *bench) connectNew(gateway *proxy, n int) []caller {
	people := several(n, b.newPerson)
	b.check(b.connect(gateway, people...))
	return people
}

func several(n int, next func() caller) []caller {
	people := make([]caller, n)
	for i := range people {
		people[i] = next()
	}
	return people
}

func disconnect(browser *testbed.Browser, server string) error {
	_, err := visit(browser, http.MethodPost, "/oauth/mcp/disconnect/"+server, http.StatusNoContent)
	return err
}

// showPage opens the connections page, which must hold a link.
func showPage(browser *testbed.Browser, link string) error {
	page, err := visit(browser, http.MethodGet, "/oauth/mcp/", http.StatusOK)
	if err == nil && !strings.Contains(page.Body, link) {
		err = fmt.Errorf("the connections page lacks %s", link)
	}
	return err
}

// inParallel stops at the first error.
func inParallel(n int, do func(int) error) error {
	group, ctx := errgroup.WithContext(context.Background())
	group.SetLimit(connections)
	for i := 0; i < n && ctx.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

// signIn gets a gateway token as an MCP client does, and returns it with a way to refresh it.
func (b *bench) signIn(gateway *proxy, who caller) (bearer caller, refresh func() error) {
	client := testbed.NewBrowser(b.publicURL, "").Via(gateway.origin())
	approval, err := rig.Approve(b.browser(gateway, who), client, mcpPath)
	b.check(err)
	return caller{who.user, "Authorization", "Bearer " + approval.AccessToken}, func() (err error) {
		approval, err = approval.Refresh(client)
		return err
	}
}

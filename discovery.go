package mcpoauth

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// A discovery is kept only long enough that a crowd causes one, not one each.
// A failure is kept only once it repeats, so that one person can just try again.
const (
	discoveryLife       = 10 * time.Second
	failedDiscoveryLife = 2 * time.Second
	freeFailures        = 3
	discoveryTimeout    = 30 * time.Second
)

type discoveries struct {
	running  singleflight.Group
	mu       sync.Mutex
	done     map[string]discovered
	failures atomic.Int64 // in a row
}

type discovered struct {
	oauth.Discovery
	err          error
	begun, until time.Time
}

// discover returns a discovery that began after notBefore.
func (s *Server) discover(ctx context.Context, challenge *oauth.Challenge, notBefore time.Time) (oauth.Discovery, error) {
	key, scopes := "probe", []string(nil)
	if challenge != nil { // its scopes are this person's; the rest can be shared
		key, scopes = "challenge "+strings.Join(challenge.Metadata, " "), challenge.Scopes
		challenge = &oauth.Challenge{Metadata: challenge.Metadata}
	}
	if now := time.Now(); notBefore.After(now) { // another node's clock
		notBefore = now
	}
	cache := &s.discoveries
	for {
		result, err := await(ctx, cache.running.DoChan(key, func() (any, error) {
			cache.mu.Lock()
			maps.DeleteFunc(cache.done, func(_ string, d discovered) bool { return time.Now().After(d.until) })
			d, ok := cache.done[key]
			cache.mu.Unlock()
			if !ok || d.err == nil && d.begun.Before(notBefore) {
				d = s.discoverNow(challenge)
				cache.mu.Lock()
				cache.done[key] = d
				cache.mu.Unlock()
			}
			return d, nil
		}))
		if err != nil {
			return oauth.Discovery{}, err
		}
		if d := result.(discovered); d.err != nil || !d.begun.Before(notBefore) {
			if scopes != nil {
				d.Scopes = scopes
			}
			return d.Discovery, d.err
		}
	}
}

func (s *Server) discoverNow(challenge *oauth.Challenge) discovered {
	d := discovered{begun: time.Now()}
	d.Discovery, _, d.err = s.walk(challenge)
	if d.err == nil {
		s.discoveries.failures.Store(0)
		d.until = time.Now().Add(discoveryLife)
	} else if s.discoveries.failures.Add(1) > freeFailures {
		d.until = time.Now().Add(failedDiscoveryLife)
	}
	return d
}

// walk runs a discovery, and checks that the server's grant can work with the result.
func (s *Server) walk(challenge *oauth.Challenge) (oauth.Discovery, []oauth.Step, error) {
	ctx, cancel := context.WithTimeout(background(), discoveryTimeout)
	defer cancel()
	d, steps, err := oauth.Discoverer{
		HTTP: s.guard, URL: s.endpoint.String(), Issuer: s.Issuer, Resource: s.Resource, Secret: s.client.Secret != "" || s.client.Key != nil,
	}.Discover(ctx, challenge)
	if err == nil && !s.machine() {
		err = d.Provider.CheckLogin(s.ClientID != "")
	}
	return d, steps, err
}

// scopesFor returns what to ask for: the setting or the server's wish, and what calls have needed.
func (s *Server) scopesFor(d oauth.Discovery, ses *session) []string {
	if s.Scopes != nil {
		return oauth.Union(s.Scopes, ses.Wanted)
	}
	return oauth.Union(d.Scopes, ses.Wanted)
}

// withOffline adds the scope that asks for a refresh token, where the provider
// knows it. Alone, it would take the place of the provider's default scopes.
func withOffline(p oauth.Provider, scopes []string) (all []string, added bool) {
	if scopes == nil || !p.OffersOfflineAccess() || slices.Contains(scopes, oauth.OfflineAccess) {
		return scopes, false
	}
	return append(scopes, oauth.OfflineAccess), true
}

package upstream

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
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
	running  task.Shared[discovered]
	done     sync.Map     // of discovered, by the same keys
	failures atomic.Int64 // in a row
}

type discovered struct {
	oauth.Discovery
	err          error
	begun, until time.Time
}

// Discover returns a discovery that began after notBefore. It starts from a
// challenge that the server has made, or with nil provokes one.
func (s *Server) Discover(ctx context.Context, challenge *oauth.Challenge, notBefore time.Time) (oauth.Discovery, error) {
	key, scopes := "probe", []string(nil)
	if challenge != nil { // its scopes are this person's; the rest can be shared
		key, scopes = "challenge "+strings.Join(challenge.Metadata, " "), challenge.Scopes
		challenge = &oauth.Challenge{Metadata: challenge.Metadata}
	}
	if now := time.Now(); notBefore.After(now) { // it came from a node whose clock is ahead
		notBefore = now
	}
	suffices := func(d discovered) bool { return d.err != nil || !d.begun.Before(notBefore) }
	for { // again if the discovery that this caller joined had begun too early
		d, err := s.discoveries.running.Run(ctx, key, func() (discovered, error) {
			d, ok := s.discoveries.recent(key)
			if !ok || !suffices(d) {
				d = s.discoverNow(challenge)
				s.discoveries.done.Store(key, d)
			}
			return d, nil
		})
		if err != nil {
			return oauth.Discovery{}, err
		}
		if suffices(d) {
			if scopes != nil {
				d.Scopes = scopes
			}
			return d.Discovery, d.err
		}
	}
}

// recent returns the discovery kept under key, and drops all that have lapsed.
func (all *discoveries) recent(key string) (found discovered, ok bool) {
	for k, d := range all.done.Range {
		if time.Now().After(d.(discovered).until) {
			all.done.Delete(k)
		} else if k == key {
			found, ok = d.(discovered), true
		}
	}
	return found, ok
}

func (s *Server) discoverNow(challenge *oauth.Challenge) discovered {
	d := discovered{begun: time.Now()}
	d.Discovery, _, d.err = s.DiscoverAfresh(challenge)
	if d.err == nil {
		s.discoveries.failures.Store(0)
		d.until = time.Now().Add(discoveryLife)
	} else if s.discoveries.failures.Add(1) > freeFailures {
		d.until = time.Now().Add(failedDiscoveryLife)
	}
	return d
}

// DiscoverAfresh runs a discovery of its own, and also returns its steps. It
// checks that the server's grant type can work with the provider found.
func (s *Server) DiscoverAfresh(challenge *oauth.Challenge) (oauth.Discovery, []oauth.Step, error) {
	ctx, cancel := context.WithTimeout(context.Background(), discoveryTimeout)
	defer cancel()
	client := s.OAuth.Client
	d, steps, err := oauth.Discoverer{
		HTTP: s.HTTP, URL: s.Endpoint.String(), Issuer: s.OAuth.Issuer, Resource: s.OAuth.Resource, Secret: client.Secret != "" || client.Key != nil,
		Endpoints:     s.OAuth.Endpoints,
		NeedsMetadata: client.ID == "" && !s.OAuth.PreferDocument || s.GrantType.NeedsLogin() && s.OAuth.Endpoints.Authorization == "",
	}.Discover(ctx, challenge)
	if err == nil && s.GrantType.NeedsLogin() {
		err = d.Provider.CheckLogin(client.ID != "")
	}
	return d, steps, err
}

// Scopes returns what to ask for: the setting, or else the server's wish, and
// in either case the scopes that calls have needed.
func (s *Server) Scopes(d oauth.Discovery, needed []string) []string {
	if s.OAuth.Scopes != nil {
		return oauth.Union(s.OAuth.Scopes, needed)
	}
	return oauth.Union(d.Scopes, needed)
}

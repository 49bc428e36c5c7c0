package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// verdict is what check found out about one server.
type verdict struct {
	Name        string       `json:"name"`
	URL         string       `json:"url"`
	OK          bool         `json:"ok"`
	Steps       []oauth.Step `json:"steps"`
	Issuer      string       `json:"issuer,omitempty"`
	Resource    string       `json:"resource,omitempty"`
	Scopes      []string     `json:"scopes,omitempty"`
	Client      string       `json:"client,omitempty"`
	CallbackURL string       `json:"callback_url,omitempty"`
	Problems    []string     `json:"problems,omitempty"`
	Notes       []string     `json:"notes,omitempty"`
	Caddyfile   string       `json:"caddyfile"`

	briefProblems []string // without the look-ups, which are printed as Steps
	open          bool     // the server needs no login
	settings      []string // lines that its block lacks
}

// check goes as far toward a login as it can without registering. Where a
// setting would get it further, it tries that, so that one run finds them all.
// It changes s, which must not be serving.
func check(s *upstream.Server, configured bool) verdict {
	v := verdict{Name: s.Name, URL: s.URL}
	for {
		err := v.examine(s)
		if err == nil {
			break
		}
		e, ok := errors.AsType[*oauth.Error](err)
		if !ok {
			e = &oauth.Error{Message: err.Error()}
		}
		v.Problems, v.briefProblems = append(v.Problems, e.Message), append(v.briefProblems, e.Brief())
		if !v.adopt(s, e.Fix) {
			break
		}
	}
	v.OK = v.Problems == nil
	address, lines := s.URL, v.settings
	if s.Endpoint.RawQuery != "" {
		address = v.file("url")
		v.Notes = append(v.Notes, "The URL's query may hold a key, so the block reads the URL from a file.")
	}
	if configured && lines != nil {
		lines = append(lines, "# keep any other settings")
	}
	if v.Caddyfile = "server " + s.Name + " " + address; lines != nil {
		v.Caddyfile += " {\n\t" + strings.Join(lines, "\n\t") + "\n}"
	}
	return v
}

// examine runs one discovery, and notes what it finds.
func (v *verdict) examine(s *upstream.Server) error {
	d, steps, err := s.DiscoverAfresh(nil)
	for _, step := range steps {
		if !slices.Contains(v.Steps, step) {
			v.Steps = append(v.Steps, step)
		}
	}
	if v.open = oauth.Is(err, oauth.NoLogin); v.open {
		return nil
	}
	v.Issuer, v.Resource, v.Scopes = oauth.Redact(d.Provider.Issuer), oauth.Redact(d.Resource), s.Scopes(d, nil)
	if s.GrantType.NeedsLogin() {
		v.CallbackURL = s.CallbackURL
		v.Scopes, _ = d.Provider.WithOfflineAccess(v.Scopes)
	}
	if err == nil && d.Provider.Guessed() {
		err = s.HTTP.TryGuess(context.Background(), d.Provider)
	}
	if err != nil {
		return err
	}
	source, err := s.ClientSource(d.Provider)
	v.Client = string(source)
	if !s.GrantType.NeedsLogin() && s.HTTP.TokenParams == nil {
		v.Notes = append(v.Notes, "If the provider wants an audience for machine tokens, add `token_params audience VALUE`.")
	}
	if d.Unanswered != nil {
		v.Notes = append(v.Notes, "The metadata is fine, but "+d.Unanswered.Error()+".")
	}
	switch {
	case d.Provider.Configured():
		v.Notes = append(v.Notes, "The provider gives no usable metadata, so the configured endpoints count. Neither they nor the client's credentials were tried.")
	case d.Provider.Guessed():
		v.Notes = append(v.Notes, "The server publishes no OAuth metadata, so its endpoints are a guess. If its provider is elsewhere, set `issuer`.")
	case source == upstream.RegisteredClient:
		v.Notes = append(v.Notes, "Nothing was registered. Only the first login shows whether the provider accepts the callback URL.")
	case source == upstream.DocumentClient:
		v.Notes = append(v.Notes, "The provider must be able to fetch "+oauth.Redact(s.DocumentClientID())+".")
	case source == upstream.ConfiguredClient:
		v.Notes = append(v.Notes, "The client's credentials were not tried.")
	}
	return err
}

// adopt adds a fix to the block, and reports whether to look again with it.
// A private host is never tried: only the operator can allow that.
func (v *verdict) adopt(s *upstream.Server, fix oauth.Setting) bool {
	if fix.Name == "token_endpoint" {
		if s.GrantType.NeedsLogin() && s.OAuth.Endpoints.Authorization == "" {
			v.settings = append(v.settings, "authorization_endpoint "+v.env("authorization_endpoint"))
		}
		v.settings = append(v.settings, "token_endpoint "+v.env("token_endpoint"))
		if s.OAuth.Client.ID != "" {
			return false
		}
		fix.Name = "client_id" // without metadata there is no registration
	}
	if fix.Name == "client_id" {
		v.settings = append(v.settings, "client_id "+v.env("CLIENT_ID"), "client_secret "+v.file("client_secret"))
		if s.OAuth.Issuer == "" {
			v.settings = append(v.settings, "issuer "+oauth.Pasteable(v.Issuer, v.env("ISSUER")))
		}
		return false
	}
	if fix.Name != "" {
		v.settings = append(v.settings, fix.Name+" "+cmp.Or(fix.Value, v.env(fix.Name)))
	}
	setting := map[string]*string{"issuer": &s.OAuth.Issuer, "resource": &s.OAuth.Resource}[fix.Name]
	if setting == nil || *setting != "" || fix.Value == "" {
		return false
	}
	*setting = fix.Value
	return true
}

// env is the placeholder for a value that the operator supplies.
func (v *verdict) env(what string) string { return "{env." + v.variable(what) + "}" }

// file is env for a secret. Caddy's systemd unit logs the environment.
func (v *verdict) file(what string) string {
	return "{file.{$" + v.variable(what) + "_FILE:/etc/caddy/" + v.Name + "." + what + "}}"
}

func (v *verdict) variable(what string) string {
	return strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(v.Name + "_" + what))
}

package mcpoauth

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/dustin/go-humanize"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

func init() {
	httpcaddyfile.RegisterHandlerDirective("mcp_oauth", parseCaddyfile)
	httpcaddyfile.RegisterDirectiveOrder("mcp_oauth", httpcaddyfile.After, "forward_auth")
}

// parseCaddyfile reads the mcp_oauth directive:
//
//	mcp_oauth [<matcher>] {
//		public_url <url>
//		encryption_key <key...>
//		actor <template>
//		tenant <template>
//		authenticate { <directives...> }
//		authorization_server { ... }
//		storage <module> { ... }
//		allow_origins <origin...>
//		allow_hosts <host...>
//		max_request_body <size>
//		server <name> <url> { ... }
//	}
func parseCaddyfile(helper httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	h, p := new(Handler), parser{helper.Dispenser}
	p.Next()
	return h, p.block(options{
		"public_url":     p.one(&h.PublicURL),
		"encryption_key": p.list(&h.EncryptionKeys),
		"actor":          p.one(&h.Actor),
		"tenant":         p.one(&h.Tenant),
		"allow_origins*": p.list(&h.AllowOrigins),
		"allow_hosts*":   p.list(&h.AllowHosts),
		"storage":        p.module("caddy.storage.", "module", &h.StorageRaw),
		"max_request_body": p.value(func(text string) error {
			size, err := humanize.ParseBytes(text)
			if h.MaxRequestBody = int64(size); err != nil || size == 0 {
				return p.Err("max_request_body takes a size such as 16MiB")
			}
			return nil
		}),
		"authenticate": p.foreign(func() error {
			if p.CountRemainingArgs() > 0 {
				return p.Err("authenticate takes a block of directives, such as basic_auth or forward_auth")
			}
			subroute, err := httpcaddyfile.ParseSegmentAsSubroute(helper.WithDispenser(p.NewFromNextSegment()))
			if err != nil {
				return err
			}
			if h.Authenticate = subroute.(*caddyhttp.Subroute).Routes; len(h.Authenticate) == 0 {
				return p.Err("authenticate is empty; add basic_auth, forward_auth or another handler")
			}
			return nil
		}),
		"authorization_server": func() error {
			h.AuthorizationServer = new(AuthorizationServer)
			return p.authorizationServer(h.AuthorizationServer)
		},
		"server*": func() error {
			s := new(Server)
			h.Servers = append(h.Servers, s)
			return p.server(s)
		},
	})
}

// server reads:
//
//	server <name> <url> {
//		client_id <id>
//		client_secret <secret>
//		private_key <pem> [<key_id>]
//		issuer <url>
//		authorization_endpoint <url>
//		token_endpoint <url>
//		revocation_endpoint <url>
//		client_metadata [<url>]
//		scopes <scope...>
//		grant authorization_code|client_credentials
//		shared <actor...>
//		allow { <matchers...> }
//		tools allow|deny <glob...>
//		pass_headers <name...>
//		allow_private_hosts <host...>
//		transport http { ... }
//		resource <uri>|off
//		authorize_params <name> <value>
//		token_params <name> <value>
//		token_auth_method <method>
//		callback_issuer <url>
//	}
func (p parser) server(s *Server) error {
	if !p.AllArgs(&s.Name, &s.URL) {
		return p.Err("server takes a name and a URL, as in `server linear https://mcp.linear.app/mcp`")
	}
	if !upstream.ValidName(strings.ToLower(s.Name)) {
		return p.WrapErr(errServerName)
	}
	return p.block(options{
		"authorization_endpoint": p.one(&s.AuthorizationEndpoint),
		"token_endpoint":         p.one(&s.TokenEndpoint),
		"revocation_endpoint":    p.one(&s.RevocationEndpoint),
		"client_id":              p.one(&s.ClientID),
		"client_secret":          p.one(&s.ClientSecret),
		"issuer":                 p.one(&s.Issuer),
		"grant":                  p.one(&s.GrantType),
		"resource":               p.one(&s.Resource),
		"token_auth_method":      p.one(&s.TokenAuthMethod),
		"callback_issuer":        p.one(&s.CallbackIssuer),
		"scopes*":                p.list(&s.Scopes),
		"shared*":                p.list(&s.Shared),
		"allow_private_hosts*":   p.list(&s.AllowPrivateHosts),
		"authorize_params*":      p.pair(&s.AuthorizeParams),
		"token_params*":          p.pair(&s.TokenParams),
		"pass_headers*":          p.list(&s.PassHeaders),
		"transport":              p.transport(&s.TransportRaw),
		"private_key":            p.some(1, &s.PrivateKey, &s.PrivateKeyID),
		"client_metadata": func() error {
			s.ClientMetadata = true
			return p.some(0, &s.ClientMetadataURL)()
		},
		"allow*": p.foreign(func() error {
			set, err := caddyhttp.ParseCaddyfileNestedMatcherSet(p.Dispenser)
			s.AllowRaw = append(s.AllowRaw, set)
			return err
		}),
		"tools*": func() error {
			p.NextArg()
			globs := map[string]*[]string{"allow": &s.AllowTools, "deny": &s.DenyTools}[strings.ToLower(p.Val())]
			if globs == nil || p.CountRemainingArgs() == 0 {
				return p.Err("tools takes allow or deny, then globs, as in `tools deny delete_*`")
			}
			*globs = append(*globs, p.RemainingArgs()...)
			return nil
		},
	})
}

// authorizationServer reads:
//
//	authorization_server {
//		token_lifetime <duration>
//		allow_private_hosts <host...>
//		client_document <url> <json>
//		transport http { ... }
//	}
func (p parser) authorizationServer(a *AuthorizationServer) error {
	return p.block(options{
		"allow_private_hosts*": p.list(&a.AllowPrivateHosts),
		"client_document*":     p.pair(&a.ClientDocuments),
		"transport":            p.transport(&a.TransportRaw),
		"token_lifetime": p.value(func(text string) error {
			lifetime, err := caddy.ParseDuration(text)
			if a.TokenLifetime = caddy.Duration(lifetime); err != nil || lifetime <= 0 {
				return p.Err("token_lifetime takes a duration such as 15m")
			}
			return nil
		}),
	})
}

// parser's errors name the option and never its value, which may be a secret.
type parser struct{ *caddyfile.Dispenser }

// options maps names to their readers. A name that ends in * may be repeated.
type options map[string]func() error

func (p parser) block(known options) error {
	if p.CountRemainingArgs() > 0 {
		return p.Errf("%s takes only a block of options", p.Val())
	}
	seen := map[string]bool{}
	for nesting := p.Nesting(); p.NextBlock(nesting); {
		name := p.Val()
		read := known[name+"*"]
		if read == nil {
			read = known[name]
		}
		switch {
		case name == "{":
			return p.Err("the option before this { takes no block; put its values on its own line")
		case fixedCredential.MatchString(name):
			return p.Errf("%s is not supported: OAuth is the only credential, and no fixed header goes beside it", name)
		case read == nil:
			return p.unknown(known)
		case seen[name] && known[name] != nil:
			return p.Errf("%s is set twice; keep one", name)
		}
		seen[name] = true
		if err := read(); err != nil {
			return err
		}
	}
	return nil
}

var fixedCredential = regexp.MustCompile(`^(headers?(_up|_down)?|request_header|authorization|bearer_token)$`)

// unknown quotes a word only if it stands like an option. Alone on its line, it may be a secret.
func (p parser) unknown(known options) error {
	names := strings.ReplaceAll(strings.Join(slices.Sorted(maps.Keys(known)), ", "), "*", "")
	if name := p.Val(); setting.IsName(name) && p.CountRemainingArgs() > 0 {
		return p.Errf("unknown option %q; the options here are %s", name, names)
	}
	return p.Errf("unknown option; if this is a value, put it on the same line as its option. The options here are %s", names)
}

// foreign is for an option that Caddy or another module reads. Their errors do quote values.
func (p parser) foreign(read func() error) func() error {
	return func() error {
		lookahead := *p.Dispenser
		var text strings.Builder
		for _, token := range lookahead.NextSegment() {
			text.WriteString(token.Text + "\n")
		}
		return setting.Conceal(read(), text.String())
	}
}

// some reads from least values up to one for each target.
func (p parser) some(least int, targets ...*string) func() error {
	return func() error {
		name, values := p.Val(), p.RemainingArgs()
		if len(values) < least || len(values) > len(targets) || slices.Contains(values, "") {
			return p.Errf("%s has a missing, empty or extra value; quote one that has spaces", name)
		}
		for i, value := range values {
			*targets[i] = value
		}
		return nil
	}
}

func (p parser) one(target *string) func() error { return p.some(1, target) }

func (p parser) value(use func(string) error) func() error {
	return func() error {
		var text string
		if err := p.one(&text)(); err != nil {
			return err
		}
		return use(text)
	}
}

func (p parser) list(target *[]string) func() error {
	return func() error {
		name, values := p.Val(), p.RemainingArgs()
		if *target = append(*target, values...); len(values) == 0 {
			return p.Errf("%s needs at least one value", name)
		}
		return nil
	}
}

func (p parser) pair(target *map[string]string) func() error {
	return func() error {
		var key, value string
		name := p.Val()
		if err := p.some(2, &key, &value)(); err != nil {
			return err
		}
		if _, twice := (*target)[key]; twice {
			return p.Errf("%s sets the same name twice; keep one", name)
		}
		if *target == nil {
			*target = map[string]string{}
		}
		(*target)[key] = value
		return nil
	}
}

func (p parser) transport(target *json.RawMessage) func() error {
	return p.module("http.reverse_proxy.transport.", "protocol", target)
}

func (p parser) module(namespace, inlineKey string, target *json.RawMessage) func() error {
	return p.foreign(func() error {
		if option := p.Val(); !p.NextArg() {
			return p.Errf("%s needs the name of a module", option)
		}
		name := p.Val()
		module, err := caddyfile.UnmarshalModule(p.Dispenser, namespace+name)
		if err == nil {
			*target = caddyconfig.JSONModuleObject(module, inlineKey, name, nil)
		}
		return err
	})
}

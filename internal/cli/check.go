package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"regexp"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// CheckRequest says which servers to check: all in a config file, or else one.
type CheckRequest struct {
	ConfigFile, Adapter  string
	Name, URL, PublicURL string
}

func checkCommand(serversToCheck func(CheckRequest) ([]*upstream.Server, error)) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check [URL] [--config FILE]",
		Short: "Shows whether a login to an MCP server can work, and registers nothing",
		Long: `Walks OAuth discovery as the gateway would, for one URL or for every server in a
config, and prints each step, the callback URL and a server block to paste.
It registers nothing. The exit status is 0 if a login can work, and 1 if not.`,
		Args: cobra.MaximumNArgs(1),
	}
	flags := cmd.Flags()
	flags.StringP("config", "c", "", "Check every server in this config")
	flags.String("public-url", "https://mcp.example.com", "With a URL: the gateway's public_url")
	flags.String("name", "", "With a URL: the server's name (default: from its host)")
	return runs(cmd, func(fl caddycmd.Flags) error {
		if (fl.NArg() == 1) == (fl.String("config") != "") {
			return errors.New("give either an MCP server's URL or --config")
		}
		address := strings.TrimSpace(fl.Arg(0))
		servers, err := serversToCheck(CheckRequest{
			ConfigFile: fl.String("config"), Adapter: fl.String("adapter"),
			Name: cmp.Or(fl.String("name"), nameFor(address)), URL: address, PublicURL: fl.String("public-url"),
		})
		if err != nil {
			return err
		}
		return checkAll(cmd.OutOrStdout(), servers, fl)
	})
}

func checkAll(out io.Writer, servers []*upstream.Server, fl caddycmd.Flags) (err error) {
	var verdicts []verdict
	var failed []string
	for _, s := range servers {
		v := check(s, fl.NArg() == 0)
		if v.CallbackURL != "" && fl.NArg() == 1 && !fl.Changed("public-url") {
			v.Notes = append(v.Notes, "The callback URL is an example. Pass --public-url to see yours.")
		}
		if verdicts = append(verdicts, v); !fl.Bool("json") {
			v.print(out)
		}
		if !v.OK {
			failed = append(failed, v.Name)
		}
	}
	if fl.Bool("json") {
		err = json.NewEncoder(out).Encode(map[string]any{"servers": verdicts})
	}
	if failed != nil {
		return errors.New("a login cannot work yet at " + strings.Join(failed, ", "))
	}
	return err
}

// nameFor suggests "linear" for mcp.linear.app.
func nameFor(rawURL string) string {
	if u, err := url.Parse(rawURL); err == nil {
		if m := siteName.FindStringSubmatch(strings.ToLower(u.Hostname())); m != nil {
			return m[1]
		}
	}
	return "example"
}

var siteName = regexp.MustCompile(`([a-z][a-z0-9-]*)\.[a-z]+$`)

func (v *verdict) print(out io.Writer) {
	fmt.Fprintf(out, "%s (%s)\n\n", v.Name, v.URL)
	for _, step := range v.Steps {
		fmt.Fprintf(out, "  %-18s %s: %s\n", step.What, step.URL, strings.TrimPrefix(step.Result, step.URL+" "))
	}
	fmt.Fprintln(out)
	for _, line := range [][2]string{
		{"issuer", v.Issuer}, {"resource", v.Resource}, {"scopes", strings.Join(v.Scopes, " ")}, {"client", v.Client}, {"callback URL", v.CallbackURL},
	} {
		if line[1] != "" {
			fmt.Fprintf(out, "  %-18s %s\n", line[0], oauth.Printable(line[1]))
		}
	}
	switch {
	case !v.OK:
		fmt.Fprintln(out, "\nA login cannot work yet:")
	case v.open:
		fmt.Fprintln(out, "No login is needed: the server asks for none and publishes no OAuth metadata.")
	default:
		fmt.Fprintln(out, "\nA login can work.")
	}
	for _, problem := range v.briefProblems {
		fmt.Fprintf(out, "  - %s.\n", problem)
	}
	for _, note := range v.Notes {
		fmt.Fprintf(out, "Note: %s\n", note)
	}
	fmt.Fprintf(out, "\n%s\n\n", v.Caddyfile)
}

// Package cli has the subcommands of `caddy mcp-oauth`.
package cli

import (
	"fmt"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// AddCommands adds them all. serversToCheck finds the servers for check.
func AddCommands(root *cobra.Command, serversToCheck func(CheckRequest) ([]*upstream.Server, error)) {
	root.AddCommand(checkCommand(serversToCheck), &cobra.Command{
		Use: "keygen", Short: "Prints a new encryption key", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), seal.NewKey()) },
	})
	for _, op := range admin.Operations {
		root.AddCommand(adminCommand(op))
	}
}

// runs makes cmd call work, and exit with 1 if that fails.
func runs(cmd *cobra.Command, work func(caddycmd.Flags) error) *cobra.Command {
	cmd.Flags().StringP("adapter", "a", "", "The adapter for the config file")
	cmd.Flags().Bool("json", false, "Print JSON")
	cmd.RunE = caddycmd.WrapCommandFuncForCobra(func(fl caddycmd.Flags) (int, error) {
		if err := work(fl); err != nil {
			return caddy.ExitCodeFailedStartup, err
		}
		return caddy.ExitCodeSuccess, nil
	})
	return cmd
}

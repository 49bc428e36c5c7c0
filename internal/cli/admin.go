package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth"
)

// adminClient calls the running Caddy for one command.
type adminClient struct {
	*cobra.Command
	operation admin.Operation
	address   string
	params    url.Values
	asJSON    bool
}

// adminCommand makes a command whose flags are the parameters of an admin route.
func adminCommand(op admin.Operation) *cobra.Command {
	cmd := &cobra.Command{Use: op.Command, Short: op.Help, Args: cobra.NoArgs}
	flags := cmd.Flags()
	for _, param := range op.Params {
		if param.IsSwitch {
			flags.Bool(param.Name, false, param.Help)
		} else {
			flags.String(param.Name, "", param.Help)
		}
	}
	flags.String("address", "", "The admin endpoint, if it is not the default")
	flags.StringP("config", "c", "", "A config file that names the admin endpoint")
	return runs(cmd, func(fl caddycmd.Flags) (err error) {
		c := adminClient{Command: cmd, operation: op, params: url.Values{}, asJSON: fl.Bool("json")}
		for _, param := range op.Params {
			if fl.Changed(param.Name) {
				c.params.Set(param.Name, fl.String(param.Name))
			}
		}
		if c.address, err = caddycmd.DetermineAdminAPIAddress(fl.String("address"), nil, fl.String("config"), fl.String("adapter")); err != nil {
			return err
		}
		if op.Paged {
			return listConnections(c)
		}
		return runAdmin(c)
	})
}

func (c adminClient) call() (io.ReadCloser, error) {
	resp, err := caddycmd.AdminAPIRequest(c.address, c.operation.Method(), c.operation.Path()+"?"+c.params.Encode(), nil, nil)
	if err == nil {
		return resp.Body, nil
	}
	// Caddy hands over the body of a refusal only inside the error's text.
	var refused admin.Progress
	if _, body, _ := strings.Cut(err.Error(), "{"); json.Unmarshal([]byte("{"+body), &refused) != nil || refused.Error == "" {
		return nil, fmt.Errorf("%w; is a Caddy with mcp_oauth running at %s? Name another with --address or --config", err, c.address)
	} else if refused.Counts != nil {
		return io.NopCloser(strings.NewReader("{" + body)), nil
	}
	return nil, errors.New(refused.Error)
}

// runAdmin shows a run's progress on standard error, and its result on standard output.
func runAdmin(c adminClient) error {
	body, err := c.call()
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := json.NewDecoder(body); ; {
		var line admin.Progress
		if err := lines.Decode(&line); err != nil {
			return fmt.Errorf("the run broke off, and is safe to repeat: %w", err)
		}
		var counts []string
		for _, name := range slices.Sorted(maps.Keys(line.Counts)) {
			counts = append(counts, fmt.Sprintf("%s: %d", strings.ReplaceAll(name, "_", " "), line.Counts[name]))
		}
		switch {
		case !line.Done && line.Error == "":
			fmt.Fprintf(c.ErrOrStderr(), "%3d%%  %s\n", line.Percent, strings.Join(counts, ", "))
			continue
		case c.asJSON:
			err = json.NewEncoder(c.OutOrStdout()).Encode(line)
		case counts == nil:
			fmt.Fprintln(c.OutOrStdout(), "nothing to do")
		default:
			fmt.Fprintln(c.OutOrStdout(), strings.Join(counts, ", "))
		}
		if line.Warning != "" {
			fmt.Fprintln(c.ErrOrStderr(), "Warning:", line.Warning)
		}
		if line.Error != "" {
			return errors.New(line.Error)
		}
		return err
	}
}

// listConnections follows the pages to the end.
func listConnections(c adminClient) error {
	all := admin.Listing{Connections: []admin.Connection{}}
	c.params.Set("limit", "2000")
	for {
		body, err := c.call()
		if err != nil {
			return err
		}
		var page admin.Listing
		err = json.NewDecoder(body).Decode(&page)
		if body.Close(); err != nil {
			return err
		}
		all.Connections, all.Clients = append(all.Connections, page.Connections...), append(all.Clients, page.Clients...)
		if page.Next == "" {
			break
		}
		c.params.Set("after", page.Next)
	}
	slices.SortStableFunc(all.Connections, func(a, b admin.Connection) int {
		return slices.Compare([]string{a.Tenant, a.Actor, a.Server, a.Account}, []string{b.Tenant, b.Actor, b.Server, b.Account})
	})
	if c.asJSON {
		return json.NewEncoder(c.OutOrStdout()).Encode(all)
	}
	table := tabwriter.NewWriter(c.OutOrStdout(), 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TENANT\tACTOR\tSERVER\tACCOUNT\tSTATUS\tUPDATED\tSCOPES")
	for _, l := range all.Connections {
		cells := []string{l.Tenant, l.Actor, l.Server, l.Account, l.Status, l.Updated.Format(time.RFC3339), strings.Join(l.Scopes, " ")}
		if l.Status == admin.Unreadable { // nothing is known of it but where it lies
			cells[2], cells[5] = l.Record, ""
		}
		printRow(table, cells...)
	}
	if all.Clients != nil {
		fmt.Fprintln(table, "\nTENANT\tACTOR\tCONNECTION\tAPPROVED CLIENT\tLAST ACTIVE\tRUNS AT")
	}
	for _, l := range all.Clients {
		printRow(table, l.Tenant, l.Actor, l.Connection, l.Name, l.Used.UTC().Format(time.RFC3339), l.Destination)
	}
	return table.Flush()
}

func printRow(table io.Writer, cells ...string) {
	for i, cell := range cells {
		if cells[i] = oauth.Printable(cell); cell == "" {
			cells[i] = "-"
		}
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}

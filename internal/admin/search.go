package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

// searchPatience is how long a run that has done its main job waits for a listing.
const searchPatience = 5 * time.Second

var errSlowListing = fmt.Errorf("storage gave no listing within %v", searchPatience)

// searchForMore is eachOf for a run that has already ended what the config
// knows. If a listing fails or is slow, the run only warns.
//
// A run that has failed does not search. It has to be repeated anyway, and on
// some backends it is dangerous to list during an outage.
func (a *call) searchForMore(holder record.HolderID, t *tally, visit func(vault, entry)) {
	if t.failure != nil {
		return
	}
	ctx := a.r.Context()
	inParallel(a.vaults, func(v vault) {
		patience, cancel := context.WithTimeoutCause(ctx, searchPatience, errSlowListing)
		defer cancel()
		ids, err := task.Run(patience, func() ([]record.ID, error) { return v[0].Store.Records(patience, holder) })
		if err != nil {
			t.warn("unconfigured_not_searched", fmt.Sprintf("access through this config has ended, but records of servers that are no longer configured "+
				"could not be looked for; run this again later, or `prune --unconfigured`; the cause: %v", err))
			return
		}
		inParallel(ids, func(id record.ID) {
			if e, err := v.open(ctx, id); t.ok(err) {
				visit(v, e)
			}
		})
	})
}

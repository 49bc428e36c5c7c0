package admin

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
)

const notSearched = "unconfigured_not_searched"

// searchPatience is how long a run that has done its main job waits for a listing.
func (a *call) searchPatience() (time.Duration, error) {
	patience, err := time.ParseDuration(cmp.Or(a.params.Get(searchParam.Name), "5s"))
	if err != nil || patience < 0 {
		return 0, problem.New(http.StatusBadRequest, "search must be a duration, such as 2m, or 0")
	}
	return patience, nil
}

// mustSearch is eachOf for a run that cannot do its job without a listing, and
// so waits for it, unless the operator has ruled one out.
func (a *call) mustSearch(holder record.HolderID, patience time.Duration, t *tally, visit func(vault, entry)) {
	if patience == 0 {
		t.ok(problem.New(http.StatusBadRequest, "only a listing can find what is to be ended, and search is 0"))
	} else if t.failure == nil {
		a.eachOf(holder, t, visit)
	}
}

// eachOf visits a holder's records on every storage.
func (a *call) eachOf(holder record.HolderID, t *tally, visit func(vault, entry)) {
	a.search(a.r.Context(), holder, t, visit, func(err error) { t.ok(err) })
}

// searchForMore is eachOf for a run that has already ended what the config
// knows. If a listing fails or is slow, the run only warns.
//
// A run that has failed does not search. It has to be repeated anyway, and on
// some backends it is dangerous to list during an outage.
func (a *call) searchForMore(holder record.HolderID, patience time.Duration, t *tally, visit func(vault, entry)) {
	if t.failure != nil {
		return
	}
	listing, cancel := context.WithTimeoutCause(a.r.Context(), patience, fmt.Errorf("the time for a listing, %v, is over", patience))
	defer cancel()
	a.search(listing, holder, t, visit, func(err error) {
		t.warn(notSearched, fmt.Sprintf("access through this config has ended, but records of servers that are no longer configured "+
			"could not be looked for; run this again later, or with a longer `--search`; the cause: %v", err))
	})
}

// search visits what can be listed while the context lives, and reports what cannot to unlisted.
func (a *call) search(listing context.Context, holder record.HolderID, t *tally, visit func(vault, entry), unlisted func(error)) {
	inParallel(a.vaults, func(v vault) {
		var ids []record.ID
		err := context.Cause(listing)
		if err == nil {
			ids, err = task.Run(listing, func() ([]record.ID, error) { return v[0].Store.Records(listing, holder) })
		}
		if err != nil {
			unlisted(err)
			return
		}
		inParallel(ids, func(id record.ID) {
			if e, err := v.open(a.r.Context(), id); t.ok(err) {
				visit(v, e)
			}
		})
	})
}

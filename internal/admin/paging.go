package admin

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
)

// cursor is a place in the listing of all vaults.
type cursor struct {
	shard int       // counted through the vaults
	id    string    // of the last record listed
	begun time.Time // when the first page was asked for
}

func (c cursor) String() string { return fmt.Sprintf("%d-%s.%d", c.shard, c.id, c.begun.UnixNano()) }

func parseCursor(text string) (c cursor, err error) {
	place, stamp, _ := strings.Cut(text, ".")
	if _, err := fmt.Sscanf(place, "%d-%s", &c.shard, &c.id); err != nil || c.shard < 0 {
		return c, problem.New(http.StatusBadRequest, "after must be the next value of an earlier page")
	}
	c.begun = time.Now() // an earlier version gives no time, and another node's clock may be ahead
	if nanos, err := strconv.ParseInt(stamp, 10, 64); err == nil && nanos < c.begun.UnixNano() {
		c.begun = time.Unix(0, nanos)
	}
	return c, nil
}

// visitAfter visits the records that follow a cursor, in order, for as long as visit wants more.
func (a *call) visitAfter(after cursor, visit func(vault, entry, cursor) (more bool)) error {
	for i := after.shard / record.Shards; i < len(a.vaults); i++ {
		v := a.vaults[i]
		from, err := a.sourceFor(v, after.begun)
		if err != nil {
			return err
		}
		for _, inVault := range from.Shards() {
			shard := i*record.Shards + int(inVault)
			if shard < after.shard {
				continue
			} else if shard > after.shard {
				after.id = ""
			}
			holders, err := from.Holders(a.r.Context(), inVault)
			if err != nil {
				return err
			}
			afterHolder, _, _ := strings.Cut(after.id, "-")
			holders = slices.DeleteFunc(holders, func(h record.HolderID) bool { return h.String() < afterHolder })
			for batch := range slices.Chunk(holders, 4*scanWorkers) {
				entries, err := v.entries(a.r.Context(), from, batch...)
				if err != nil {
					return err
				}
				for _, e := range entries {
					if id := e.id.String(); id > after.id && !visit(v, e, cursor{shard, id, after.begun}) {
						return nil
					}
				}
			}
		}
	}
	return nil
}

// source is the part of an Index that pages are made from.
type source interface {
	Shards() []byte
	Holders(ctx context.Context, shard byte) ([]record.HolderID, error)
	recordLister
}

// sourceFor lists no more than one person's records, if the filter names one.
func (a *call) sourceFor(v vault, begun time.Time) (source, error) {
	if who, err := a.who(); err == nil && who.Actor != "" {
		return oneHolder{who.HolderID(), v[0].Store}, nil
	}
	return recent.indexSince(a.r.Context(), v[0].Store, begun)
}

type oneHolder struct {
	holder record.HolderID
	recordLister
}

func (o oneHolder) Shards() []byte { return []byte{o.holder.Shard()} }

func (o oneHolder) Holders(context.Context, byte) ([]record.HolderID, error) {
	return []record.HolderID{o.holder}, nil
}

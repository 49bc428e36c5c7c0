package listing

import (
	"context"
	"errors"
	"path"
	"slices"
)

// walk is the Tree of a backend that gives a folder's children. It asks each time.
type walk struct{ Lister }

// Children believes an empty listing only if the folder is missing from its
// parent's listing too, because some backends report a failure as empty. The
// root has no parent; its listing is believed if it shows the anchor.
func (w walk) Children(ctx context.Context, dir string) (names []string, err error) {
	var parentFailure error // it has had its own attempts
	err = retry(ctx, dir, func(attempt int) error {
		keys, err := w.Backend.List(ctx, dir, false)
		names = namesUnder(dir, keys)
		switch {
		case err != nil && !isAbsent(keys, err):
			return err
		case dir == w.Root && !slices.Contains(names, path.Base(w.Anchor)):
			return errLeftOut
		case len(names) > 0:
			return nil
		}
		var siblings []string
		siblings, parentFailure = w.Children(ctx, path.Dir(dir))
		switch {
		case !slices.Contains(siblings, path.Base(dir)):
			return nil
		case err == nil && (attempt == 1 || !w.IsRecord(dir)): // only a record's own folder is ever left empty
			return errors.New("it exists but is listed as empty")
		}
		return err
	})
	if err = errors.Join(err, parentFailure); err != nil {
		return nil, err
	}
	return names, nil
}

// StaleMarkers finds none, since a walk writes none.
func (walk) StaleMarkers() []string { return nil }

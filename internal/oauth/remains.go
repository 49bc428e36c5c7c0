package oauth

import (
	"encoding/json"
	"maps"
	"slices"
)

// Remains returns no more of the grant than its revocation needs.
func (g Grant) Remains() Grant {
	g.Provider.Metadata = g.Provider.Metadata.only("issuer", "revocation_endpoint", authMethods, configured)
	g.Reply = g.Reply.only("access_token", "refresh_token", "expires_in")
	g.Client.Registration, g.Resource, g.Asked = nil, "", nil
	return g
}

func (d Document) only(names ...string) Document {
	kept := maps.Clone(d)
	maps.DeleteFunc(kept, func(name string, _ json.RawMessage) bool { return !slices.Contains(names, name) })
	return kept
}

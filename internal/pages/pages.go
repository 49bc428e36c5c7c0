// Package pages renders what the gateway itself says: HTML for people, with one
// template for each page, and JSON for programs. Pages run no script and load nothing.
package pages

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/json"
	"html/template"
	"net/http"
	"strings"
	"time"
)

//go:embed *.html
var files embed.FS

//go:embed style.css
var style string

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"style":    func() template.CSS { return template.CSS(style) },
	"segments": func(url string) []string { return strings.SplitAfter(url, "/") },
	"join":     strings.Join,
	"day":      func(t time.Time) string { return t.UTC().Format("2 Jan 2006") },
}).ParseFS(files, "*.html"))

// The policy has no form-action: browsers apply that to every redirect after a
// form, and ours go on to providers and apps.
var policy = func() string {
	sum := sha256.Sum256([]byte(style))
	return "default-src 'none'; style-src 'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
}()

func render(w http.ResponseWriter, status int, name string, data any) {
	h := w.Header()
	h.Set("Content-Type", "text/html; charset=utf-8")
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Frame-Options", "DENY")
	w.WriteHeader(status)
	_ = templates.ExecuteTemplate(w, name, data) // fails only if the browser has left
}

// WriteJSON answers a program.
func WriteJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v) // fails only if the caller has left
}

// Problem says what went wrong and what to do next.
type Problem struct {
	Status    int
	Message   string
	StartOver string // where a form can begin a new login, if that would help
	Home      string
	Waiting   *Request // whose client has had no answer yet
}

// Title is the page's heading.
func (p Problem) Title() string {
	switch p.Status {
	case http.StatusConflict:
		return "A sign-in is already under way"
	case http.StatusServiceUnavailable:
		return "Try again in a moment"
	case http.StatusForbidden, http.StatusUnauthorized:
		return "Not allowed"
	case http.StatusNotFound:
		return "Not found"
	}
	return "That did not work"
}

// Render writes the page.
func (p Problem) Render(w http.ResponseWriter) { render(w, p.Status, "problem.html", p) }

// Request is a client's authorization request.
type Request struct {
	Client      string
	Destination string
	Connection  string
	Action      string // a form posts Sealed here to answer it; on GET, it shows the request
	Sealed      string
	ResumeURL   string // goes on with it as it has been answered
}

// Consent asks a person whether a client may use a connection.
type Consent struct {
	Request
	Actor       string
	Publisher   string
	RedirectURI string
	Scopes      []string
	Shared      bool // the connection is not the person's own account
	WillConnect bool
	Approved    bool // they have said yes, but not finished at the provider
}

// Render writes the page.
func (c Consent) Render(w http.ResponseWriter) { render(w, http.StatusOK, "consent.html", c) }

// Answered says what has become of a request.
type Answered struct {
	Request
	Denied bool
	Stands bool // it is approved
	InUse  bool // and the client has its tokens
	GoOn   bool // without waiting for a click
	Home   string
}

// Render writes the page.
func (a Answered) Render(w http.ResponseWriter, status int) {
	if a.GoOn {
		w.Header().Set("Refresh", "1; url="+a.ResumeURL)
	}
	render(w, status, "answered.html", a)
}

// Confirm offers an action that a link alone must not cause.
type Confirm struct {
	Verb    string
	Subject string
	Effect  string
	Action  string
	Home    string
}

// Render writes the page.
func (c Confirm) Render(w http.ResponseWriter) { render(w, http.StatusOK, "confirm.html", c) }

// Connections is the connections page, and as JSON the status reply.
type Connections struct {
	Connections []Connection `json:"connections"`
	Clients     []Client     `json:"clients,omitempty"`

	Waiting []Request `json:"-"` // approved, but without a code so far

	Actor  string `json:"-"`
	Tenant string `json:"-"`
	Notice string `json:"-"`

	ClientsSignIn bool `json:"-"` // so the URL is all that they need
}

// Connection is one account at one server.
type Connection struct {
	Server     string   `json:"server"`
	Account    string   `json:"account"`
	Status     string   `json:"status"`
	Scopes     []string `json:"scopes"`
	MCPURL     string   `json:"mcp_url"`
	ConnectURL string   `json:"connect_url"`
	Note       string   `json:"note,omitempty"`

	Name          string `json:"-"`
	DisconnectURL string `json:"-"`
	CanManage     bool   `json:"-"`
	CanAddAccount bool   `json:"-"`
	Stored        bool   `json:"-"` // there is something to disconnect
}

// Config is the snippet that most MCP clients take.
func (c Connection) Config() string {
	text, _ := json.MarshalIndent(map[string]any{"mcpServers": map[string]any{
		strings.ReplaceAll(c.Name, "@", "-"): map[string]string{"type": "http", "url": c.MCPURL},
	}}, "", "  ")
	return string(text)
}

// Client is an approved client of one connection.
type Client struct {
	Name        string    `json:"name"`
	Destination string    `json:"destination"`
	Connection  string    `json:"connection"`
	Approved    time.Time `json:"approved"`
	Used        time.Time `json:"used"`
	RevokeURL   string    `json:"revoke_url"`
}

// Render writes the page.
func (c Connections) Render(w http.ResponseWriter) { render(w, http.StatusOK, "connections.html", c) }

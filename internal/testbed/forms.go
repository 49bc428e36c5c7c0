package testbed

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/html"
)

// Control is a link or a form's button.
type Control struct {
	Label  string
	Method string
	URL    string     // absolute
	Fields url.Values // what a button sends; nil for a link
	origin string
}

// Controls returns what can be pressed on the page.
func (p *Page) Controls() (controls []Control) {
	document, err := html.Parse(strings.NewReader(p.Body))
	base, _ := url.Parse(p.URL)
	if err != nil || base == nil {
		return nil
	}
	add := func(node *html.Node, method, address string, fields url.Values) {
		if to, err := base.Parse(address); err == nil && node.FirstChild != nil {
			controls = append(controls, Control{node.FirstChild.Data, method, to.String(), fields, base.Scheme + "://" + base.Host})
		}
	}
	for node := range document.Descendants() {
		if node.Data == "a" {
			add(node, http.MethodGet, attribute(node, "href"), nil)
		}
		for form := range node.Ancestors() {
			if node.Data == "button" && form.Data == "form" {
				add(node, strings.ToUpper(attribute(form, "method")), attribute(form, "action"), fieldsOf(form, node))
			}
		}
	}
	return controls
}

func fieldsOf(form, button *html.Node) url.Values {
	fields := url.Values{}
	for node := range form.Descendants() {
		if name := attribute(node, "name"); name != "" && (node.Data == "input" || node == button) {
			fields.Add(name, attribute(node, "value"))
		}
	}
	return fields
}

func attribute(node *html.Node, name string) string {
	for _, a := range node.Attr {
		if a.Key == name {
			return a.Val
		}
	}
	return ""
}

// Press follows a link or sends a form, and follows no redirect. The headers
// replace those of a same-origin form.
func (b *Browser) Press(c Control, headers ...string) (*Page, error) {
	if c.Method == http.MethodPost {
		sameOrigin := []string{"Content-Type", formType, "Accept", "text/html", "Origin", c.origin, "Sec-Fetch-Site", "same-origin"}
		return b.Do(c.Method, c.URL, c.Fields.Encode(), append(sameOrigin, headers...)...)
	}
	if c.Fields != nil {
		c.URL += "?" + c.Fields.Encode()
	}
	return b.Do(http.MethodGet, c.URL, "", append([]string{"Accept", "text/html"}, headers...)...)
}

// Consent presses the button on page whose decision is "approve" or "deny".
func (b *Browser) Consent(page *Page, decision string, headers ...string) (*Page, error) {
	button, ok := page.decision(decision)
	if !ok {
		return nil, fmt.Errorf("no button to %s in %s", decision, page)
	}
	return b.Press(button, headers...)
}

func (p *Page) decision(value string) (Control, bool) {
	for _, c := range p.Controls() {
		if c.Fields.Get("decision") == value {
			return c, true
		}
	}
	return Control{}, false
}

package testbed

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"strings"
	"time"

	"golang.org/x/net/html"
)

// Browser is one person's browser, and their MCP client. An address that starts
// with "/" is appended to Gateway. Set the fields before the first request.
type Browser struct {
	// Gateway is the gateway's public URL.
	Gateway string
	// Header goes to the gateway and nowhere else. It says who the person is,
	// unless a request has its own header of that name.
	Header http.Header
	// User is who the person is at the provider.
	User string
	// Timeout bounds each request with its reply. At first it is a minute.
	Timeout time.Duration

	jar  http.CookieJar
	node string
}

// NewBrowser returns a browser with no cookies that is signed in to the provider as user.
func NewBrowser(gateway, user string) *Browser {
	jar, _ := cookiejar.New(nil) // It has no way to fail.
	return &Browser{Gateway: gateway, Header: http.Header{}, User: user, Timeout: time.Minute, jar: jar}
}

// SetBasicAuth signs the browser in to the gateway.
func (b *Browser) SetBasicAuth(name, password string) {
	b.Header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(name+":"+password)))
}

// Via returns the same browser behind a load balancer that sends all of the
// gateway's requests to node, an origin such as http://127.0.0.1:1234.
func (b *Browser) Via(node string) *Browser {
	routed := *b
	routed.node = node
	return &routed
}

// Client has the browser's identity and cookies, follows no redirect and has no
// time limit. It suits streams and the SDK's client.
func (b *Browser) Client() *http.Client {
	return &http.Client{
		Transport:     b,
		Jar:           b.jar,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// RoundTrip sends r with the identity that its destination should see.
func (b *Browser) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	if !strings.HasPrefix(b.Gateway+"/", r.URL.Scheme+"://"+r.URL.Host+"/") {
		r.Header.Set(UserHeader, b.User)
		return Loopback.RoundTrip(r)
	}
	for name, values := range b.Header {
		if r.Header[name] == nil {
			r.Header[name] = values
		}
	}
	if b.node != "" {
		r.URL.Scheme, r.URL.Host, _ = strings.Cut(b.node, "://")
	}
	return Loopback.RoundTrip(r)
}

// Page is a reply, read to its end.
type Page struct {
	URL    string
	Status int
	Header http.Header
	Body   string
	// Location is the absolute URL that the reply redirects to, or "".
	Location string
}

func (p *Page) String() string { return fmt.Sprintf("%d from %s: %s", p.Status, p.URL, p.Body) }

// JSON decodes the body into value.
func (p *Page) JSON(value any) error { return json.Unmarshal([]byte(p.Body), value) }

// Words returns what a person would read on the page, without markup or styles.
func (p *Page) Words() string {
	document, err := html.Parse(strings.NewReader(p.Body))
	if err != nil {
		return p.Body
	}
	var words []string
	for node := range document.Descendants() {
		if node.Type == html.TextNode && node.Parent.Data != "style" && node.Parent.Data != "title" {
			words = append(words, strings.Fields(node.Data)...)
		}
	}
	return strings.Join(words, " ")
}

func (p *Page) isJSON() bool {
	return strings.HasPrefix(p.Header.Get("Content-Type"), "application/json")
}

// Do sends one request and follows no redirect. The headers are pairs of name
// and value, and may include Host.
func (b *Browser) Do(method, address, body string, headers ...string) (*Page, error) {
	if strings.HasPrefix(address, "/") {
		address = b.Gateway + address
	}
	request, err := http.NewRequest(method, address, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	if host := request.Header.Get("Host"); host != "" {
		request.Host = host
	}
	client := b.Client()
	client.Timeout = b.Timeout
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	page := &Page{URL: address, Status: response.StatusCode, Header: response.Header, Body: string(content)}
	if location, err := request.URL.Parse(response.Header.Get("Location")); err == nil && page.Status/100 == 3 {
		page.Location = location.String()
	}
	return page, err
}

// Get opens address and follows its redirects.
func (b *Browser) Get(address string) (*Page, error) {
	_, page, err := b.walk(address, "", false)
	return page, err
}

// UntilCallback opens a connect link and returns the URL that the provider
// sends the browser back to, without opening it.
func (b *Browser) UntilCallback(address string) (string, error) {
	return b.Until(address, "/oauth/mcp/callback/")
}

// Until follows redirects from address, approving any consent form on the way,
// and returns the first URL that has stop before its query, without opening it.
func (b *Browser) Until(address, stop string) (string, error) {
	reached, page, err := b.walk(address, stop, true)
	if err == nil && reached == "" {
		err = fmt.Errorf("never sent to %s, but got %d from %s: %s", stop, page.Status, page.URL, page.Words())
	}
	return reached, err
}

func (b *Browser) walk(address, stop string, approve bool) (reached string, page *Page, err error) {
	for range 20 {
		page, err = b.Do(http.MethodGet, address, "", "Accept", "text/html")
		if err == nil && approve {
			if button, ok := page.decision("approve"); ok {
				page, err = b.Press(button)
			}
		}
		if err != nil || page.Location == "" {
			return "", page, err
		}
		address = page.Location
		if base, _, _ := strings.Cut(address, "?"); stop != "" && strings.Contains(base, stop) {
			return address, page, nil
		}
	}
	return "", page, fmt.Errorf("too many redirects, the last to %s", address)
}

package mcpoauth

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/record"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/session"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/task"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/testbed/assert"
	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream"
)

// This file has what the simulated nodes do, and what is checked of it. The
// promises are numbered as in docs/clustering.md.

// simLedger is what a run's callers have been told, and what went wrong.
type simLedger struct {
	faults   []simFault
	broken   []string
	history  []sealedRecord // every version that has been current
	mayReuse bool           // a node stopped for a lease between asking for a token and saving it

	disconnecting bool
	disconnected  int      // how many grants there were when a successful disconnect began
	oldestGrant   int      // any before it was disconnected or replaced
	loggedIn      int      // the latest grant whose callback succeeded
	edits         []string // that succeeded
	started       []string // the states of logins that were started
	startedOver   bool
	callbacks     int // how many nodes have one to make
}

func (s *simulation) broke(promise int, format string, args ...any) {
	s.broken = append(s.broken, fmt.Sprintf("promise %d, at step %d: ", promise, len(s.steps))+fmt.Sprintf(format, args...))
}

func (s *simulation) suffered(faults ...simFault) bool {
	return slices.ContainsFunc(s.faults, func(f simFault) bool { return slices.Contains(faults, f) })
}

var simAlice = record.Identity{Actor: "alice"}

func (n *simNode) connection() (c session.Connection) {
	n.sim.note(func() { c = n.sessions.Connection(simAlice, upstream.Target{Server: n.sessions.Catalog.Servers[0]}) })
	return c
}

func (n *simNode) currentStore() (s *store) {
	n.sim.note(func() { s = n.store })
	return s
}

// insist tries again after a 503, as a client would, and returns the last
// status. Any but 200 and the given refusals breaks a promise.
func (n *simNode) insist(try func(session.Connection) error, refusals ...int) int {
	s := n.sim
	for {
		c, status := n.connection(), http.StatusOK
		err := try(c)
		if err != nil {
			status = problem.Explain(err).Status
		}
		s.note(func() {
			delays := len(s.faults)
			if s.noLock || delays > 0 { // a dead node's lock is passed over
				delays += s.switches // each may make all contenders lose
			}
			if s.deadOwner { // its takeover is a wait of its own
				delays++
			}
			if s.suffered(faultHang) && slices.ContainsFunc(s.steps, func(step simStep) bool { return step.landed != nil }) {
				delays++ // one is the time-out, and the late write may make all contenders lose
			}
			switch hit := n.faulted || s.suffered(faultOutage, faultStall); {
			case err == nil, slices.Contains(refusals, status), n.ctx.Err() != nil:
			case status == http.StatusGone && s.disconnecting:
			case errors.Is(err, record.ErrBusy):
				if !hit && delays < 2 {
					s.broke(6, "%s waited for much longer than a lease", n)
				}
			case errors.Is(err, record.ErrFenced):
				if len(s.faults) == 0 && !s.deadOwner {
					s.broke(1, "%s lost its lease for no reason", n)
				}
			case status != http.StatusServiceUnavailable || !hit:
				s.broke(7, "%s answered %d: %v", n, status, err)
			}
		})
		if status != http.StatusServiceUnavailable || !task.Sleep(n.ctx, time.Second) {
			return status
		}
	}
}

// request is a call to the server, which may take a refresh.
func (n *simNode) request() { n.visit(simToken{}) }

// anonymous is two requests to a server that also serves those who are not connected.
func (n *simNode) anonymous() {
	for range 2 {
		n.visit(simToken{serial: -1})
		time.Sleep(271 * time.Millisecond) // odd, so that it ends at no moment at which one of the product's waits does
	}
}

// rejected is a request to a server that has stopped taking the stored token, and all before it.
func (n *simNode) rejected() { n.visit(simStoredToken) }

var simStoredToken = simToken{grant: -1}

// latecomer is a request that comes just as an outage ends.
func (n *simNode) latecomer() {
	time.Sleep(simLongTime + time.Second/2)
	n.request()
}

// rejectedLater is rejected at a node that has not read the record for some time.
func (n *simNode) rejectedLater() {
	n.request()
	time.Sleep(10 * time.Second)
	n.rejected()
}

// relogin is a login after a disconnect.
func (n *simNode) relogin() {
	n.disconnect()
	n.login()
}

// outdated is rejected at a node that cached its token a while ago.
func (n *simNode) outdated() {
	n.request()
	time.Sleep(record.Freshness / 2)
	n.rejected()
}

// visit is a request to a server that rejects all tokens up to the given one. It returns
// the terms that a stream would have, and the grant whose token was taken, if one was.
func (n *simNode) visit(rejectUpTo simToken) (terms *streamTerms, grant int) {
	s := n.sim
	n.insist(func(c session.Connection) error {
		visit := &simVisit{node: n, rejectUpTo: rejectUpTo}
		s.note(func() {
			visit.oldestGrant, visit.loggedIn, visit.connected = s.oldestGrant, s.loggedIn, s.connected || s.loggedIn > 0
			if rejectUpTo == simStoredToken {
				visit.rejectUpTo = s.current().token()
			}
		})
		out := &outbound{method: http.MethodGet, url: c.Server.Endpoint, header: http.Header{}, begun: time.Now()}
		var resp *http.Response
		cred, err := c.Credential(n.ctx)
		if err == nil {
			resp, cred, err = forward(context.WithValue(n.ctx, simVisitKey{}, visit), c, cred, out)
		}
		if err == nil {
			terms, grant = &streamTerms{store: n.currentStore(), session: c.Watch(cred)}, visit.taken.grant
			return resp.Body.Close()
		}
		s.note(func() {
			if problem.Explain(err).Remedy == problem.NewLogin && visit.connected && !s.disconnecting && !s.mayReuse {
				s.broke(7, "%s took the person for signed out: %v", n, err)
			}
		})
		return err
	}, http.StatusForbidden)
	return terms, grant
}

// followUp sends the other nodes a request as soon as the old token is said to be out of use.
func (n *simNode) followUp(oldestGrant int) {
	s := n.sim
	s.oldestGrant = max(s.oldestGrant, oldestGrant)
	for _, other := range s.nodes[:simProbe] {
		if other != n && other.store != nil && other.stopped != faultCrash {
			other.start((*simNode).request)
		}
	}
}

// connect starts a login from a new browser, and has the provider approve it.
func (n *simNode) connect(startOver bool) (grant int) {
	s := n.sim
	s.note(func() { s.startedOver = s.startedOver || startOver })
	n.insist(func(c session.Connection) error {
		authorizeURL, err := c.BeginLogin(n.ctx, session.LoginOptions{Browser: rand.Text(), StartOver: startOver})
		if err == nil {
			state := assert.Must(url.Parse(authorizeURL)).Query().Get("state")
			s.note(func() {
				s.checkSaved(n, func(ses *session.Session) bool { return ses.Pending != nil && ses.Pending.State == state })
				grant, s.grants, s.started = len(s.grants), append(s.grants, simGrant{state: state}), append(s.started, state)
			})
		}
		return err
	}, http.StatusConflict)
	return grant
}

func (n *simNode) begin()     { n.connect(false) }
func (n *simNode) startOver() { n.connect(true) }

// login is a whole one.
func (n *simNode) login() {
	if grant := n.connect(true); grant != 0 {
		n.complete(grant)
	}
}

// callback completes the login that was pending when the run began.
func (n *simNode) callback() { n.complete(n.sim.pending) }

func (n *simNode) complete(grant int) {
	s := n.sim
	query := url.Values{"code": {strconv.Itoa(grant)}}
	s.note(func() { query.Set("state", s.grants[grant].state) })
	var outwaited bool
	status := n.insist(func(c session.Connection) error {
		_, err := c.CompleteLogin(n.ctx, query.Get("code"), verifyCallback(c, query, ""))
		outwaited = outwaited || errors.Is(err, record.ErrBusy)
		return err
	}, http.StatusBadRequest, http.StatusConflict)
	s.note(func() {
		// An attempt that outlasts its caller's wait goes on, and is the retry's rival.
		rivals := s.startedOver || s.disconnecting || s.callbacks > 1 || outwaited && s.grants[grant].redeemer == n
		if status == http.StatusOK {
			s.checkSaved(n, func(ses *session.Session) bool {
				return ses.Grant != nil && strings.HasPrefix(ses.Grant.Token().RefreshToken, query.Get("code")+".")
			})
			s.loggedIn = max(s.loggedIn, grant)
			n.followUp(grant)
		} else if !rivals && !n.faulted && !s.suffered(faultOutage, faultStall) {
			s.broke(3, "%s refused the only callback with %d", n, status)
		}
	})
}

// strayCallback has a wrong state.
func (n *simNode) strayCallback() {
	status := n.insist(func(c session.Connection) error {
		_, err := c.CompleteLogin(n.ctx, "1", verifyCallback(c, url.Values{"code": {"1"}, "state": {"demo.wrong"}}, ""))
		return err
	}, http.StatusBadRequest)
	if status == http.StatusOK {
		n.sim.note(func() { n.sim.broke(3, "%s took a wrong state", n) })
	}
}

func (n *simNode) disconnect() {
	s := n.sim
	var grants int
	s.note(func() { s.disconnecting, grants = true, len(s.grants) })
	begun := time.Now()
	status := n.insist(func(c session.Connection) error {
		_, err := c.Disconnect(n.ctx, "alice")
		return err
	})
	s.note(func() {
		if took := time.Since(begun); took > record.Freshness && !n.faulted && !s.suffered(faultOutage, faultStall) {
			s.broke(5, "the disconnect at %s took %s", n, took)
		}
		if status == http.StatusOK {
			s.disconnected = max(s.disconnected, grants)
			n.followUp(grants)
			if s.halfEnded && s.values[position{id: s.id}.recordKey()].data != nil {
				s.broke(5, "%s did not finish the earlier disconnect", n)
			}
		}
	})
}

// edit stands for all other changes to a record. It adds the node's name to a list.
func (n *simNode) edit() {
	status := n.insist(func(c session.Connection) error {
		_, err := session.Part.Change(n.ctx, n.currentStore(), c.ID, func(ses *session.Session) error {
			ses.Wanted = append(ses.Wanted, n.String())
			return nil
		})
		return err
	})
	if status == http.StatusOK {
		n.sim.note(func() {
			n.sim.checkSaved(n, func(ses *session.Session) bool { return slices.Contains(ses.Wanted, n.String()) })
			n.sim.edits = append(n.sim.edits, n.String())
		})
	}
}

// read must return a version that was current at some time while it ran.
func (n *simNode) read() {
	s := n.sim
	n.insist(func(c session.Connection) error {
		var from int
		s.note(func() { from = len(s.history) - 1 })
		ses, err := c.Read(n.ctx)
		s.note(func() {
			if err == nil && !slices.ContainsFunc(s.history[from:], func(v sealedRecord) bool { return reflect.DeepEqual(v.session(), ses) }) {
				s.broke(2, "%s read a version that was never current", n)
			}
		})
		return err
	})
}

// listen keeps a stream open, until it is closed or has outlasted any disconnect.
func (n *simNode) listen() {
	s := n.sim
	open, grant := n.visit(simToken{})
	for i := 0; open != nil && i < 3; i++ {
		var mustClose bool
		s.note(func() { mustClose = s.disconnected > grant })
		over, err := open.Revoked(context.Background(), time.Now())
		s.note(func() {
			if err == nil && (over && !s.disconnecting || !over && mustClose) {
				s.broke(5, "the stream at %s: closed is %t", n, over)
			}
		})
		if over || !task.Sleep(context.Background(), record.Freshness*2/3) {
			return
		}
	}
}

var simKeys = assert.Must(seal.Parse([]string{seal.NewKey()}))

func (v sealedRecord) session() session.Session {
	return assert.Must(session.Part.In(assert.Must(v.open(simKeys)).Record))
}

// token is zero if there is none.
func (v sealedRecord) token() (t simToken) {
	if g := v.session().Grant; g != nil {
		t = parseSimToken(g.Token().RefreshToken)
	}
	return t
}

// checkSave sees that a write to the current term replaces only what its writer knew.
func (s *simulation) checkSave(c *simCall) {
	if c.key != s.history[len(s.history)-1].at.recordKey() {
		return
	}
	if c.node.holdsToken = false; c.base != s.values[c.key].version {
		s.broke(2, "%s overwrote a record that it had not seen", c.node)
	}
}

// checkSaved sees that what a node has called a success was in the current record at some time.
func (s *simulation) checkSaved(n *simNode, shows func(*session.Session) bool) {
	for _, v := range slices.Backward(s.history) {
		if ses := v.session(); shows(&ses) {
			return
		}
	}
	s.broke(2, "%s took a save for good that came after its ownership had ended", n)
}

func (s *simulation) checkExchange(g *simGrant) {
	if g.redeemer != nil {
		s.broke(3, "a code was exchanged twice")
	}
	if l := s.current().session().Pending; l != nil && l.State == g.state {
		s.broke(3, "a code was exchanged while its login was pending")
	}
}

// checkOutcome compares the record that is left with what callers were told.
func (s *simulation) checkOutcome() {
	ses := s.current().session()
	stored, serial := s.current().token().grant, s.current().token().serial
	if stored != 0 && stored < s.oldestGrant {
		s.broke(5, "grant %d is back, though it was disconnected or replaced", stored)
	}
	for _, g := range s.grants[:s.disconnected] {
		if ses.Pending != nil && ses.Pending.State == g.state {
			s.broke(5, "a disconnected login is pending again")
		}
	}
	if g := s.grants[stored]; stored != 0 && serial != g.serial && !g.revoked && g.holder.stopped != faultCrash {
		s.broke(4, "the token %d.%d was issued and dropped", stored, g.serial)
	}
	if !s.disconnecting {
		s.checkNothingLost(&ses, stored)
	}
}

func (s *simulation) checkNothingLost(ses *session.Session, stored int) {
	for _, name := range s.edits {
		if !slices.Contains(ses.Wanted, name) {
			s.broke(2, "the edit by %s is lost", name)
		}
	}
	if stored == 0 && s.mayReuse {
		return
	}
	if stored < s.loggedIn || stored == 0 && s.connected {
		s.broke(2, "the login is lost: grant %d is stored", stored)
	}
	redeemed := slices.ContainsFunc(s.grants[s.pending:], func(g simGrant) bool { return g.redeemer != nil && g.redeemer.stopped != faultCrash })
	if redeemed && stored < s.pending {
		s.broke(4, "a login's tokens were issued and dropped")
	}
	if s.callbacks == 0 && !s.startedOver && len(s.started) > 1 {
		s.broke(1, "two browsers both started a login")
	}
	if s.callbacks == 0 && len(s.started) > 0 && !s.suffered(simLosses...) && (ses.Pending == nil || !slices.Contains(s.started, ses.Pending.State)) {
		s.broke(2, "the login that was started is lost")
	}
}

// simLosses are the faults after which a node cannot finish what it began.
var simLosses = []simFault{faultCrash, faultFail, faultLanded, faultLate, faultAbsent, faultBlip, faultOutage, faultStall, faultReload, faultHangUp, faultHang}

// checkLeftovers sees that nothing piles up unless something has failed.
func (s *simulation) checkLeftovers() {
	if now := s.current(); s.deadOwner && len(s.faults) == 0 && s.switches == 0 && !s.haunted && now.own() && now.at.term == 1 && s.values[now.at.inTerm(0).recordKey()].data != nil {
		s.broke(2, "the record of the term that was taken over is left behind")
	}
	if s.suffered(simLosses...) || s.deadOwner {
		return
	}
	gen := fmt.Sprintf("%s/g%d.", recordDir(s.id), s.current().at.gen)
	for key := range s.values {
		if strings.HasSuffix(key, ".record") && !strings.HasPrefix(key, gen) {
			s.broke(5, "%s outlives its disconnect", key)
		}
		if len(s.faults) == 0 && !s.noLock && !s.disconnecting && (strings.HasSuffix(key, ".lease") || strings.HasSuffix(key, ".claim")) {
			s.broke(6, "%s is left behind", key)
		}
	}
	for name := range s.locks {
		s.broke(6, "the lock %s is left behind", name)
	}
}

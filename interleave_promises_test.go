package mcpoauth

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal"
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

var simAlice = identity{Actor: "alice"}

func (n *simNode) connection() (c connection) {
	n.sim.note(func() { c = n.handler.connection(simAlice, target{server: n.handler.Servers[0]}) })
	return c
}

func (n *simNode) visit(c *connection, query string) *visit {
	r := &http.Request{Method: http.MethodGet, Header: http.Header{}}
	return &visit{Handler: c.Handler, w: httptest.NewRecorder(), r: r.WithContext(n.ctx), query: query, who: simAlice}
}

// insist tries again after a 503, as a client would, and returns the last
// status. Any but 200 and the given refusals breaks a promise.
func (n *simNode) insist(try func(*connection) error, refusals ...int) int {
	s := n.sim
	for {
		c, status := n.connection(), http.StatusOK
		err := try(&c)
		if err != nil {
			status = explain(err).status
		}
		s.note(func() {
			delays := len(s.faults)
			if s.noLock || delays > 0 { // a dead node's lock is passed over
				delays += s.switches // each may make all contenders lose
			}
			if s.deadOwner { // its takeover is a wait of its own
				delays++
			}
			switch hit := n.faulted || s.suffered(faultOutage); {
			case err == nil, slices.Contains(refusals, status), n.ctx.Err() != nil:
			case status == http.StatusGone && s.disconnecting:
			case errors.Is(err, errBusy):
				if !hit && delays < 2 {
					s.broke(6, "%s waited for much longer than a lease", n)
				}
			case errors.Is(err, errFenced):
				if len(s.faults) == 0 && !s.deadOwner {
					s.broke(1, "%s lost its lease for no reason", n)
				}
			case status != http.StatusServiceUnavailable || !hit:
				s.broke(7, "%s answered %d: %v", n, status, err)
			}
		})
		if status != http.StatusServiceUnavailable || !sleep(n.ctx, time.Second) {
			return status
		}
	}
}

// request asks for the token to forward with, which may take a refresh.
func (n *simNode) request() { n.forward(false) }

// rejected is a request whose token the server then rejects.
func (n *simNode) rejected() { n.forward(true) }

func (n *simNode) forward(rejected bool) {
	s := n.sim
	n.insist(func(c *connection) error {
		var oldest int
		s.note(func() { oldest = s.oldestGrant })
		cred, err := c.token(n.ctx)
		if err == nil && cred.header != nil && rejected {
			cred, err = c.renew(n.ctx, cred, true)
		}
		s.note(func() {
			if err == nil && cred.header != nil {
				if grant, _ := simToken(cred.header[0]); grant < oldest {
					s.broke(5, "a request at %s carried the old token %s", n, cred.header[0])
				}
			} else if (err == nil || explain(err).remedy == newLogin) && s.connected && !s.disconnecting && !s.mayReuse {
				s.broke(7, "%s took the person for signed out: %v", n, err)
			}
		})
		return err
	}, http.StatusForbidden)
}

// followUp sends the other nodes a request as soon as the old token is said to be out of use.
func (n *simNode) followUp(oldestGrant int) {
	s := n.sim
	s.oldestGrant = max(s.oldestGrant, oldestGrant)
	for _, other := range s.nodes[:simProbe] {
		if other != n && other.handler != nil && other.stopped != faultCrash {
			other.start((*simNode).request)
		}
	}
}

// connect starts a login from a new browser, and has the provider approve it.
func (n *simNode) connect(startOver bool) (grant int) {
	s := n.sim
	s.note(func() { s.startedOver = s.startedOver || startOver })
	n.insist(func(c *connection) error {
		v := n.visit(c, "")
		err := v.startLogin(c, loginOptions{startOver: startOver})
		if err == nil {
			state := must(url.Parse(v.w.Header().Get("Location"))).Query().Get("state")
			s.note(func() {
				s.checkSaved(n, func(ses *session) bool { return ses.Pending != nil && ses.Pending.State == state })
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
	status := n.insist(func(c *connection) error {
		err := n.visit(c, query.Encode()).callback(c.server)
		outwaited = outwaited || errors.Is(err, errBusy)
		return err
	}, http.StatusBadRequest, http.StatusConflict)
	s.note(func() {
		// An attempt that outlasts its caller's wait goes on, and is the retry's rival.
		rivals := s.startedOver || s.disconnecting || s.callbacks > 1 || outwaited && s.grants[grant].redeemer == n
		if status == http.StatusOK {
			s.checkSaved(n, func(ses *session) bool {
				return ses.Grant != nil && strings.HasPrefix(ses.Grant.Token().RefreshToken, query.Get("code")+".")
			})
			s.loggedIn = max(s.loggedIn, grant)
			n.followUp(grant)
		} else if !rivals && !n.faulted && !s.suffered(faultOutage) {
			s.broke(3, "%s refused the only callback with %d", n, status)
		}
	})
}

// strayCallback has a wrong state.
func (n *simNode) strayCallback() {
	status := n.insist(func(c *connection) error {
		return n.visit(c, "code=1&state=demo.wrong").callback(c.server)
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
	status := n.insist(func(c *connection) error {
		_, err := c.disconnect(n.ctx, "alice")
		return err
	})
	s.note(func() {
		if took := time.Since(begun); took > freshness && !n.faulted && !s.suffered(faultOutage) {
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
	status := n.insist(func(c *connection) error {
		_, err := c.store.change(n.ctx, c.id, c.editing(func(ses *session) error {
			ses.Wanted = append(ses.Wanted, n.String())
			return nil
		}))
		return err
	})
	if status == http.StatusOK {
		n.sim.note(func() {
			n.sim.checkSaved(n, func(ses *session) bool { return slices.Contains(ses.Wanted, n.String()) })
			n.sim.edits = append(n.sim.edits, n.String())
		})
	}
}

// read must return a version that was current at some time while it ran.
func (n *simNode) read() {
	s := n.sim
	n.insist(func(c *connection) error {
		var from int
		s.note(func() { from = len(s.history) - 1 })
		r, err := c.store.read(n.ctx, c.id)
		s.note(func() {
			if err == nil && !slices.ContainsFunc(s.history[from:], func(v sealedRecord) bool { return reflect.DeepEqual(v.opened().Session, r.Session) }) {
				s.broke(2, "%s read a version that was never current", n)
			}
		})
		return err
	})
}

// listen keeps a stream open, until it is closed or has outlasted any disconnect.
func (n *simNode) listen() {
	s := n.sim
	var open *stream
	var grant int
	n.insist(func(c *connection) error {
		cred, err := c.token(n.ctx)
		if err == nil && cred.header != nil {
			open = &stream{handler: c.Handler, session: lifeline{position{id: c.id, gen: cred.gen}, cred.mark, true}}
			grant, _ = simToken(cred.header[0])
		}
		return err
	}, http.StatusForbidden)
	for i := 0; open != nil && i < 3; i++ {
		var mustClose bool
		s.note(func() { mustClose = s.disconnected > grant })
		over, err := open.over(time.Now())
		s.note(func() {
			if err == nil && (over && !s.disconnecting || !over && mustClose) {
				s.broke(5, "the stream at %s: closed is %t", n, over)
			}
		})
		if over || !sleep(context.Background(), freshness*2/3) {
			return
		}
	}
}

var simKeys = must(seal.Parse([]string{seal.NewKey()}))

func (v sealedRecord) opened() (r record) {
	if v.box != nil {
		must(simKeys.Open(v.under.recordKey(), v.box, &r))
	}
	return r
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
func (s *simulation) checkSaved(n *simNode, shows func(*session) bool) {
	for _, v := range slices.Backward(s.history) {
		if r := v.opened(); shows(&r.Session) {
			return
		}
	}
	s.broke(2, "%s took a save for good that came after its ownership had ended", n)
}

func (s *simulation) checkExchange(g *simGrant) {
	if g.redeemer != nil {
		s.broke(3, "a code was exchanged twice")
	}
	if l := s.current().opened().Session.Pending; l != nil && l.State == g.state {
		s.broke(3, "a code was exchanged while its login was pending")
	}
}

// checkOutcome compares the record that is left with what callers were told.
func (s *simulation) checkOutcome() {
	ses := s.current().opened().Session
	var stored, serial int
	if ses.Grant != nil {
		stored, serial = simToken(ses.Grant.Token().RefreshToken)
	}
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

func (s *simulation) checkNothingLost(ses *session, stored int) {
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
var simLosses = []simFault{faultCrash, faultFail, faultLanded, faultLate, faultAbsent, faultBlip, faultOutage, faultReload, faultHangUp}

// checkLeftovers sees that nothing piles up unless something has failed.
func (s *simulation) checkLeftovers() {
	if s.suffered(simLosses...) || s.deadOwner {
		return
	}
	gen := fmt.Sprintf("%s/g%d.", s.id.dir(), s.current().at.gen)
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

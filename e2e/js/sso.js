// People who sign in through oauth2-proxy, and are interrupted on the way. sso_test.go starts the servers.
import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { chromium, request } from "playwright-core";

const { CHROMIUM, COMPANY, GATEWAY, SUITE, SCREENSHOTS } = process.env;
const home = `${GATEWAY}/oauth/mcp/`;

const browser = await chromium.launch({
  executablePath: CHROMIUM,
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const program = await request.newContext({ ignoreHTTPSErrors: true }); // has no person's cookies
after(() => browser.close());

let people = 0;

// Opens the connections page as a new person.
async function person(t) {
  const context = await browser.newContext({ ignoreHTTPSErrors: true });
  context.setDefaultTimeout(60_000);
  t.after(() => context.close());
  const page = await context.newPage();
  await page.goto(home);
  await page.fill("input[name=login]", `person${++people}`);
  await page.fill("input[name=password]", "any");
  while (page.url().startsWith(COMPANY)) await go(page.locator("button.login-submit"));
  await shows(page, `person${people}@example.com`);
  return page;
}

const go = (control) => Promise.all([control.page().waitForEvent("load"), control.click()]);
const press = (page, label) => go(page.locator("a, button").getByText(label, { exact: true }).filter({ visible: true }).first());
const habit = (page, value) => page.context().addCookies([{ name: "habit", value, url: GATEWAY }]);
const lapse = (page) => page.context().clearCookies({ name: /^_oauth2_proxy/ });
const status = (page, name = "linear") => page.getByRole("region", { name, exact: true }).locator(".status").textContent();

async function shows(page, text) {
  const body = await page.innerText("body");
  assert.ok(body.includes(text), `${text} is not at ${page.url()}: ${body}`);
  if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/sso-${text.replace(/\W+/g, "-")}.png` });
}

async function tab(page, url) {
  const other = await page.context().newPage();
  await other.goto(url);
  return other;
}

async function allow(page, user) {
  await page.fill("input[name=user]", user);
  await press(page, "Allow");
}

async function connect(page, user) {
  await press(page, "Connect");
  await allow(page, user);
}

// Returns the provider's user behind a call, or else its status.
async function whoami(caller, name, headers) {
  const reply = await caller.post(`${GATEWAY}/mcp/${name}`, {
    headers: { Accept: "application/json, text/event-stream", ...headers },
    data: { jsonrpc: "2.0", id: 1, method: "tools/call", params: { name: "whoami" } },
  });
  return (await reply.text()).match(/"text":"([^"]*)"/)?.[1] ?? reply.status();
}

// A client with one request, which redeems every code that it is sent.
async function client(t) {
  const code_verifier = randomBytes(32).toString("base64url");
  const c = { heard: [] };
  const server = createServer(async (req, res) => {
    const answer = new URL(req.url, GATEWAY).searchParams;
    if (answer.has("code")) {
      const form = { grant_type: "authorization_code", code: answer.get("code"), client_id, code_verifier };
      c.token = (await (await program.post(`${home}token`, { form })).json()).access_token;
    }
    if (answer.has("iss")) c.heard.push(answer.get("error") ?? "code");
    res.end("The client has its answer.");
  }).listen(0, "127.0.0.1");
  t.after(() => server.close().closeAllConnections());
  await once(server, "listening");
  const redirect_uri = `http://127.0.0.1:${server.address().port}/`;
  const { client_id } = await (await program.post(`${home}register`, { data: { client_name: "Editor", redirect_uris: [redirect_uri] } })).json();
  const code_challenge = createHash("sha256").update(code_verifier).digest("base64url");
  c.url = `${home}authorize?${new URLSearchParams({ client_id, redirect_uri, response_type: "code", code_challenge, code_challenge_method: "S256" })}`;
  c.expect = async (heard, user) => assert.deepEqual([c.heard, await whoami(program, "linear", { Authorization: `Bearer ${c.token}` })], [heard, user]);
  return c;
}

// Each story has a person on their connections page, and a client that has yet to ask.
const story = (name, run) => test(name, { timeout: 180_000 }, async (t) => run(await person(t), await client(t), t));
const suite = (name, stories) => name === SUITE && describe(name, stories);

suite("interrupted", () => {
  story("a denied client stays out when the server connects", async (page, c) => {
    await page.goto(c.url);
    await shows(page, "including any access that is added to it later");
    await press(page, "Approve");
    await page.goBack();
    await press(page, "Deny");
    await page.goto(home);
    await press(page, "Continue");
    await allow(page, "me");
    assert.equal(await status(page), "connected");
    await c.expect(["access_denied"], 401);
  });

  story("a double click gives one grant", async (page, c) => {
    await connect(page, "me");
    await page.goto(c.url);
    const watcher = await tab(page, c.url);
    await habit(page, "lose-reply");
    const { x, y } = await page.getByText("Approve", { exact: true }).boundingBox();
    await page.mouse.click(x + 5, y + 5);
    while (!(await watcher.innerText("body")).includes("already answered")) await watcher.reload();
    await page.mouse.click(x + 5, y + 5);
    await page.getByText("The client has its answer.").waitFor();
    await c.expect(["code"], "me");
  });

  story("Approve, Back, Deny ends the grant", async (page, c) => {
    await connect(page, "me");
    await page.goto(c.url);
    await press(page, "Approve");
    await c.expect(["code"], "me");
    await page.goBack();
    await shows(page, "You have approved");
    await press(page, "Deny after all");
    await c.expect(["code"], 401);
  });

  story("Approve in an old tab does not undo Deny", async (page, c) => {
    await page.goto(c.url);
    await press(await tab(page, c.url), "Deny");
    await press(page, "Approve");
    await shows(page, "You have denied");
    await c.expect(["access_denied"], 401);
  });

  story("Approve in an old tab does not undo Revoke", async (page, c) => {
    await connect(page, "me");
    const old = await tab(page, c.url);
    await press(await tab(page, c.url), "Approve");
    await page.reload();
    await press(page, "Revoke");
    await press(old, "Approve");
    await shows(old, "has since been revoked");
    await c.expect(["code"], 401);
  });

  story("the client hears back after Start over", async (page, c) => {
    await page.goto(c.url);
    await press(page, "Approve");
    await press(page, "Fail");
    await shows(page, "server_error");
    await shows(await tab(page, home), "still waiting");
    await press(page, "Start over");
    await allow(page, "me");
    await c.expect(["code"], "me");
  });

  story("two clients hear back", async (page, c, t) => {
    const other = await client(t);
    await lapse(page);
    const tabs = await Promise.all([tab(page, c.url), tab(page, other.url)]);
    for (const each of tabs) await press(each, "Approve");
    await allow(tabs[0], "me");
    await allow(tabs[1], "someone else");
    await c.expect(["code"], "me");
    await other.expect(["code"], "me");
  });

  story("the sign-in lapses before Approve, and at the provider", async (page, c) => {
    await lapse(page);
    await page.goto(c.url.replaceAll("%2F", "/")); // as some clients write it
    await lapse(page);
    await press(page, "Approve");
    await shows(page, "Approve this client?");
    await press(page, "Approve");
    await lapse(page);
    const urls = [];
    page.on("request", (r) => urls.push(decodeURIComponent(r.url())));
    await allow(page, "me");
    await c.expect(["code"], "me");
    const code = new URL(urls.find((url) => url.startsWith(`${home}callback/`))).searchParams.get("code");
    assert.ok(urls.some((url) => url.startsWith(COMPANY)));
    assert.equal(urls.filter((url) => url.includes(code)).length, 1);
  });

  story("the sign-in lapses before adding an account, and before Disconnect", async (page) => {
    await connect(page, "me");
    await page.getByText("Add another account").click();
    await page.fill("input[name=account]", "work");
    await lapse(page);
    await press(page, "Connect");
    await allow(page, "me at work");
    assert.deepEqual([await whoami(page.request, "linear"), await whoami(page.request, "linear@work")], ["me", "me at work"]);
    await lapse(page);
    await press(page, "Disconnect");
    await shows(page, "Disconnect linear?");
    await press(page, "Disconnect");
    assert.deepEqual([await status(page), await status(page, "linear@work")], ["disconnected", "connected"]);
  });

  story("Disconnect follows Reconnect", async (page) => {
    await connect(page, "reconnecting"); // sso_test.go asks the provider about this user's tokens
    await press(page, "Reconnect");
    await allow(page, "reconnecting");
    assert.equal(await whoami(page.request, "linear"), "reconnecting");
    await press(page, "Disconnect");
  });

  story("forms work on a site that sends no referrer", async (page, c) => {
    await habit(page, "no-referrer");
    const origins = [];
    page.on("request", (r) => r.method() === "POST" && r.url().startsWith(home) && origins.push(r.headerValue("Origin")));
    await page.goto(c.url);
    await press(page, "Approve");
    await allow(page, "me");
    await c.expect(["code"], "me");
    await page.goto(home);
    await press(page, "Disconnect");
    assert.equal(await status(page), "disconnected");
    assert.deepEqual(await Promise.all(origins), ["null", "null"]);
  });

  story("a callback without state shows the provider's error", async (page) => {
    await page.goto(`${home}callback/linear?error=invalid_scope`);
    await shows(page, "invalid_scope");
    assert.equal((await program.get(`${GATEWAY}/elsewhere`)).status(), 404);
  });
});

suite("renewed", () => {
  story("a cookie that oauth2-proxy renews reaches the browser", async (page) => {
    const counts = async () => (await program.post(`${COMPANY}/control/counts`)).json();
    while (((await counts()).refresh_token ?? 0) < 3) {
      await sleep(1000);
      await page.reload();
      assert.equal(await status(page), "disconnected");
    }
    assert.deepEqual({ ...(await counts()), refresh_token: 3 }, { authorization_code: 1, refresh_token: 3 }); // no error, and no second sign-in
  });
});

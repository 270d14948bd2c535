// The results page of `textdist serve`, in Chromium, with real receivers behind a real broker.
// It runs in an empty folder. Arguments: the program, the broker, a folder for screenshots, the corpus.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { get } from "node:http";
import { createInterface } from "node:readline";
import mqtt from "mqtt";
import { check } from "./check.mjs";
import { withChromium } from "./chromium.mjs";
import { serveOtherSite } from "./site.mjs";

const [textdist, broker, screenshots, corpus] = process.argv.slice(2);
const MARKUP = `<img src=x onerror="document.title='ran'"><script>document.title='ran'</script> & "quotes"`;
const SCRIPTS = "返回港口 · 귀항하라 · Вернуться в порт · عد إلى الميناء · बंदरगाह लौटें ⚓";

/** @type {import("node:child_process").ChildProcess[]} */
const children = [];

/**
 * Starts a command. `next` gives its next line, of output for `listen` and of the log otherwise.
 * @param {string[]} args
 * @returns {{ kill: () => Promise<unknown>, next: () => Promise<string> }}
 */
function start(...args) {
  const child = spawn(textdist, [...args, "--broker", broker]);
  children.push(child);
  const lines = createInterface(args[0] === "listen" ? child.stdout : child.stderr)[Symbol.asyncIterator]();
  const kill = () => (child.kill("SIGKILL"), once(child, "exit"));
  return { kill, next: async () => (await lines.next()).value ?? assert.fail(`${args[0]} has ended`) };
}

/**
 * @param {string} http
 * @param {string[]} more
 * @returns {Promise<{ kill: () => Promise<unknown>, url: string }>}
 */
async function serve(http, ...more) {
  const { kill, next } = start("serve", "--keys", "keys", "--state", "shore", "--http", http, ...more);
  for (;;) {
    const url = (await next()).match(/listening url=(\S+)/)?.[1];
    if (url) return { kill, url };
  }
}

/** @type {(user: string, ...more: string[]) => ReturnType<typeof start>} */
const listen = (user, ...more) =>
  start("listen", "--user", user, "--key", `keys/${user}.key`, "--state", user, "--json", ...more);

/** @type {(user: string) => void} */
const addKey = (user) => writeFileSync(`keys/${user}.key`, execFileSync(textdist, ["keygen"]));

/** @type {(language: string) => string} */
const passage = (language) => JSON.parse(readFileSync(`${corpus}/${language}.json`, "utf8"))[0];

/**
 * Relays between the sender and a user under the prefix `far`, flipping a bit in every envelope.
 * @param {string} user
 * @returns {Promise<import("mqtt").MqttClient>}
 */
async function noisyRelay(user) {
  const relay = await mqtt.connectAsync(broker);
  relay.on("message", (topic, payload) => {
    if (payload[0] === 0xa1) payload[20] ^= 1;
    relay.publish(topic.replace(/^\w+/, topic.startsWith("far") ? "textdist" : "far"), payload);
  });
  await relay.subscribeAsync([`textdist/user/${user}`, "far/login", "far/receipt/+"]);
  return relay;
}

/**
 * @param {import("playwright-core").Browser} browser
 * @returns {Promise<void>}
 */
async function checkPage(browser) {
  let sender = await serve("127.0.0.1:0");
  const { url } = sender;
  const page = await browser.newPage({ viewport: { width: 1280, height: 620 }, locale: "en-GB" });
  page.setDefaultTimeout(25_000);
  /** What the page has asked. It is told yes, unless the question is about sending. @type {string[]} */
  const questions = [];
  page.on("dialog", (dialog) => (questions.push(dialog.message()), dialog.message().startsWith("Send") ? dialog.dismiss() : dialog.accept()));
  /** @type {string[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  await page.goto(url);

  const user = (/** @type {string} */ name) => page.locator(`#users [data-key="${name}"]`);
  const presence = (/** @type {string} */ name, /** @type {string} */ word) => user(name).getByText(word).waitFor();
  const newest = page.locator("#messages tr").first();
  const newestIs = (/** @type {string} */ state) => newest.locator(".state", { hasText: state }).waitFor();
  const listed = () => JSON.parse(`[${execFileSync(textdist, ["status", "--server", url, "--json"]).toString().trim().split("\n")}]`);
  /** @type {(to: string[], text: string, type?: string) => Promise<void>} */
  const send = async (to, text, type = "text") => {
    for (const name of to) await user(name).getByRole("checkbox").check();
    await page.getByLabel("New text").fill(text);
    await page.getByLabel("Type").fill(type);
    const [response] = await Promise.all([page.waitForResponse(/api\/messages/), page.click("#send")]);
    await page.locator(`#messages [data-key="${(await response.json()).at(-1).id}"]`).waitFor();
  };

  const [ship, hanul] = [listen("ship-7"), listen("한울호")];
  listen("ship-9", "--prefix", "far");

  await check("results page: shows who is online, and follows a will", async () => {
    await presence("ship-7", "online");
    await presence("远洋3号", "offline");
    const brief = listen("远洋3号");
    await presence("远洋3号", "online");
    await brief.kill();
    await presence("远洋3号", "offline");
  });

  await check("results page: sends to several, and shows each delivery and its bytes saved", async () => {
    await send(["ship-7", "한울호"], passage("korean"), "notice");
    for (const receiver of [ship, hanul]) assert.equal(JSON.parse(await receiver.next()).text, passage("korean"));
    await page.getByRole("button", { name: "delivered 2" }).waitFor();
    const saved = 1745 - listed()[1].envelope_bytes;
    assert.ok(saved > 700);
    assert.equal(await newest.locator(".saved").textContent(), String(saved));
  });

  await check("results page: markup and every script stay text", async () => {
    for (const text of [MARKUP, SCRIPTS]) {
      await send(["ship-7"], text, text === MARKUP ? "<b>type</b>" : "order");
      assert.equal(JSON.parse(await ship.next()).text, text);
      assert.equal(await newest.locator(".preview").textContent(), text);
    }
    assert.equal(await page.locator("#messages :is(img, script, b)").count(), 0);
    assert.equal(await page.title(), "textdist");
  });

  await check("results page: a text for an absent user is offline, and can be cancelled", async () => {
    await send(["远洋3号"], "Proceed to berth 4 and wait for the pilot.", "order");
    await newestIs("offline");
    await newest.getByRole("button", { name: "Cancel" }).click();
    await newestIs("cancelled");
    await send(["远洋3号"], passage("chinese"), "notice");
    await page.getByRole("button", { name: "offline 1" }).click();
    await page.locator("#messages tr").nth(1).waitFor({ state: "detached" });
    await page.getByRole("button", { name: "all 6" }).click();
  });

  await check("results page: a damaged text shows as tampered", async () => {
    await presence("ship-9", "online");
    await send(["ship-9"], passage("english"), "notice");
    await newestIs("tampered");
  });

  await page.getByLabel("New text").fill("Gale warning for area 12. Report position by 1800 UTC.");
  await page.getByLabel("Type").fill("weather");
  await page.getByLabel("All", { exact: true }).check();
  await page.screenshot({ path: `${screenshots}/page.png`, fullPage: true });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.setViewportSize({ width: 420, height: 800 });
  await page.screenshot({ path: `${screenshots}/page-narrow-dark.png`, fullPage: true });

  await check("results page: keys come and go, and a refusal keeps the draft", async () => {
    addKey("ship-11");
    await presence("ship-11", "offline");
    rmSync("keys/ship-11.key");
    await user("ship-11").waitFor({ state: "detached" });
    await page.getByLabel("Type").fill("类".repeat(20));
    await page.click("#send");
    const refusal = await page.getByText("is not a type").boundingBox();
    assert.ok(refusal && refusal.y >= 0 && refusal.y < 800, "it is on the screen");
    assert.match(await page.getByLabel("New text").inputValue(), /^Gale warning/);
  });

  await check("results page: only Send sends, and a text goes to nobody who was chosen for the last", async () => {
    await page.getByLabel("All", { exact: true }).uncheck();
    const before = listed().length;
    await send(["ship-7"], "For the first alone.");
    await page.getByText("Stored as message").waitFor();
    await page.getByLabel("New text").fill("For the second alone.");
    await user("远洋3号").getByRole("checkbox").press("Enter");
    await user("远洋3号").getByRole("checkbox").check();
    for (const field of [user("远洋3号").getByRole("checkbox"), page.getByLabel("Type"), page.getByLabel("All", { exact: true })]) await field.press("Enter");
    assert.deepEqual(await page.locator("#chosen li").allTextContents(), ["远洋3号"]);
    await page.getByLabel("New text").fill("For the second alone, as amended.");
    await page.getByRole("button", { name: "Send to 远洋3号" }).press("Enter");
    await newest.getByText("as amended").waitFor();
    const sent = listed().slice(before).map((/** @type {{ to: string, preview: string }} */ { to, preview }) => [to, preview]);
    assert.deepEqual(sent, [["ship-7", "For the first alone."], ["远洋3号", "For the second alone, as amended."]]);
  });

  const fleet = Array.from({ length: 40 }, (_, index) => `trawler-${index + 10}`);

  await check("results page: no tick moves the list, and the chosen are named beside Send", async () => {
    fleet.forEach(addKey);
    await user("trawler-49").waitFor();
    for (const viewport of [{ width: 420, height: 800 }, { width: 1280, height: 620 }]) {
      await page.setViewportSize(viewport);
      await send(["远洋3号"], "A text that leaves a note on the page.");
      await page.getByText("Stored as message").waitFor();
      await page.locator("#send").scrollIntoViewIfNeeded();
      for (const box of [user("trawler-49").getByRole("checkbox"), user("trawler-48").getByRole("checkbox")].flatMap((box) => [box, box])) {
        await box.scrollIntoViewIfNeeded();
        const place = await box.boundingBox();
        await box.click();
        assert.deepEqual(await box.boundingBox(), place);
      }
    }
    for (const name of ["trawler-10", "trawler-49"]) await user(name).getByRole("checkbox").check();
    await page.getByLabel("New text").fill("For two who are far apart in the list.");
    await page.locator("#send").scrollIntoViewIfNeeded();
    assert.deepEqual(await page.locator("#chosen li").allTextContents(), ["trawler-10", "trawler-49"]);
    await page.screenshot({ path: `${screenshots}/page-chosen.png` });
  });

  await check("results page: asks before it sends to names that are off the screen", async () => {
    const before = listed().length;
    assert.deepEqual(questions.filter((question) => question.startsWith("Send")), []);
    await page.getByLabel("All", { exact: true }).check();
    await page.setViewportSize({ width: 1280, height: 200 });
    await page.click("#send");
    assert.deepEqual(fleet.filter((name) => !questions.at(-1)?.includes(name)), []);
    await page.setViewportSize({ width: 1280, height: 620 });
    assert.equal(listed().length, before);
    assert.match(await page.getByLabel("New text").inputValue(), /^For two/);
  });

  await check("results page: another site can neither read, send nor frame it", async () => {
    const other = await browser.newPage();
    try {
      await other.goto(await serveOtherSite());
      const before = listed().length;
      const outcomes = await other.evaluate(async (url) => {
        const post = { method: "POST", body: JSON.stringify({ all: true, text: "forged" }) };
        const settled = await Promise.allSettled([
          fetch(`${url}/api/status`),
          fetch(`${url}/api/messages`, { ...post, headers: { "content-type": "application/json" } }),
          fetch(`${url}/api/messages`, { ...post, mode: "no-cors" }),
        ]);
        const frame = Object.assign(document.createElement("iframe"), { src: url });
        await new Promise((resolve) => ((frame.onload = resolve), document.body.append(frame)));
        return settled.map(({ status }) => status);
      }, url);
      assert.deepEqual(outcomes, ["rejected", "rejected", "rejected"]);
      assert.equal(await other.frameLocator("iframe").locator("#compose").count(), 0);
      assert.equal(listed().length, before);
      const [rebound] = await once(get(`${url}/api/status`, { headers: { host: "rebound.example" } }), "response");
      assert.equal(rebound.resume().statusCode, 403);
    } finally {
      await other.close();
    }
  });

  await check("results page: outlasts a restart of the sender, and then asks for its token", async () => {
    await sender.kill();
    await page.getByText("The sender does not answer").waitFor();
    writeFileSync("token", "a-token-of-some-length\n");
    sender = await serve(new URL(url).host, "--token-file", "token");
    await page.getByLabel("Token").waitFor();
    await page.reload();
    for (const [token, sign] of [["wrong", "That is not the token."], ["a-token-of-some-length", "delivered 5"]]) {
      await page.getByLabel("Token").fill(token);
      await page.getByRole("button", { name: "Open" }).click();
      await page.getByText(sign).waitFor();
    }
  });

  await check("results page: throws nothing, and asks no other address", async () => assert.deepEqual(faults, []));
}

mkdirSync("keys");
["ship-7", "ship-9", "远洋3号", "한울호"].forEach(addKey);
const relay = await noisyRelay("ship-9");
try {
  await withChromium(checkPage);
} finally {
  children.forEach((child) => child.kill("SIGKILL"));
  await relay.endAsync(true);
}

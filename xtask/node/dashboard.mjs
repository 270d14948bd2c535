// The dashboard in Chromium: its sign-in, its states and its actions, with real clients, a real consumer and a real bridge.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { get } from "node:http";
import { text as bodyOf } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { check } from "./check.mjs";
import { binary, drive, HOSTILE, leaveSession, MARKUP } from "./dashboard_driver.mjs";
import { startCluster, startHoldfast } from "./holdfast.mjs";
import { serveOtherSite, serveSite } from "./site.mjs";

const TOKEN = "a-token-of-some-length";

/** What the consumer has acknowledged. While it is undefined, the consumer refuses everything. @type {string[] | undefined} */
let consumed;
const consumer = await serveSite(async (request, response) => {
  const body = await bodyOf(request);
  consumed?.push(body);
  response.end(JSON.stringify({ acknowledgement: consumed ? "ACK" : "NACK" }));
});

await drive("dashboard", async ({ context, page, rows, names, see, card, shoot, isTidy, open, rowsAre, act, onPhoneInTheDark }) => {
  writeFileSync("token", `${TOKEN}\n`);
  const shore = await startHoldfast(binary, "shore", "");
  const locked = `[http]\nadmin_token_file = "token"\n`;
  const outlets = `[[dispatcher]]\nname = ".."\nurl = "${consumer}"\nfilters = ["orders/#"]\nattempts = 1\ndead_letters = ["filed"]
    [[dead_letter]]\nname = "filed"\ndir = "letters"\ncount = 1000
    [[bridge]]\nname = "shore"\nurl = "${shore.tcp}"\nout = ["ship/#"]\n`;
  let broker = await startHoldfast(binary, "ship", locked + outlets);
  const url = broker.http;

  const backlogs = page.locator("#backlogs tbody tr");
  const troubles = page.locator("#troubles");
  /** @type {(route: string) => Promise<Record<string, unknown>[]>} */
  const listed = async (route) =>
    (await (await fetch(`${url}/api/v1/${route}`, { headers: { authorization: `Bearer ${TOKEN}` } })).json()).items;
  const signIn = async (token = TOKEN) => {
    await page.getByLabel("Token").fill(token);
    await page.keyboard.press("Enter");
  };

  await check("dashboard: asks for the token, and keeps it from scripts", async () => {
    await page.goto(url);
    await signIn("wrong");
    await see("That is not the token.");
    await shoot("sign-in");
    await signIn();
    await see(/^Ready$/);
    await page.reload();
    await see("No message is waiting.");
    assert.equal(await page.evaluate(() => document.cookie + localStorage.length + sessionStorage.length), "00");
  });

  const publisher = await broker.connect("publisher");

  await check("dashboard: tells a growing backlog from a larger one that is not, and charts the traffic", async () => {
    await Promise.all([leaveSession(broker, "stalled", "bulk"), leaveSession(broker, "falling-behind", "ship/fuel")]);
    await publisher.publishAsync("bulk", Buffer.alloc(1 << 20), { qos: 1 });
    const traffic = setInterval(() => publisher.publish("ship/fuel", "81", { qos: 1 }), 20);
    try {
      await backlogs.filter({ hasText: "falling-behind" }).getByText(/growing \d+\/s/).waitFor();
      assert.match(await backlogs.first().innerText(), /^stalled.*away.*\t1\t1 MiB/s);
      await page.getByLabel("Growing fastest").check();
      assert.match(page.url(), /order=growth/);
      assert.match(await backlogs.first().innerText(), /^falling-behind/);
      await see(/^In [1-9]/);
      await see(/^Sync p99 [\d.]+ m?s/);
      assert.match((await page.locator("#latency .line").first().getAttribute("d")) ?? "", /^M[\d. ]+h0/);
      await shoot("overview");
    } finally {
      clearInterval(traffic);
    }
    await page.getByRole("link", { name: "stalled" }).click();
    await card("Client stalled").getByText("never expires").waitFor();
    await card("Subscriptions").getByText("bulk").waitFor();
  });

  await check("dashboard: works out rates, percentiles and trends", async () => {
    const found = await page.evaluate(async (module) => {
      const { BacklogHistory, percentile, perSecond, StatsHistory } = await import(module);
      const stats = new StatsHistory();
      for (const [uptime_seconds, bytes_received, fast, all] of [[1, 10, 5, 5], [3, 50, 55, 105], [1, 0, 0, 0], [2, 7, 0, 0]]) {
        const sync = { count: all, buckets: [{ le: 1, count: fast }, { le: 3, count: all }] };
        stats.add(0, { uptime_seconds, bytes_received, sync });
      }
      const values = (/** @type {unknown} */ measure) => stats.series(measure).map((/** @type {{ value: number }} */ point) => point.value);
      const trends = [[0, 10, 20], [20, 10, 0], [0, 40, 2], [0, 1, 1, 1, 1, 1], [0, 9, 9, 9]].map((sizes) => {
        const backlogs = new BacklogHistory();
        return sizes.map((messages, step) => backlogs.add(step * 10_000, [{ backlog: { messages, inflight: 0 } }])).at(-1)[0].trend.perSecond;
      });
      const rates = values(perSecond((/** @type {{ bytes_received: number }} */ stats) => stats.bytes_received));
      return { rates, p75: values(percentile((/** @type {{ sync: unknown }} */ stats) => stats.sync, 0.75)), trends };
    }, `${url}/dashboard/readings.mjs`);
    assert.deepEqual(found, { rates: [null, 20, null, 7], p75: [null, 2, null, null], trends: [1, -1, 0, 0.02, 0] });
  });

  await check("dashboard: shows a bridge's link, and its backlog once that fails", async () => {
    await open("Bridges");
    await rows.filter({ hasText: /connected.*[1-9][\d.]* (Ki)?B on the link/ }).waitFor();
    await shore.kill();
    await rows.filter({ hasText: "connecting" }).waitFor();
    await publisher.publishAsync("ship/position", "54 N", { qos: 1 });
    await rows.locator('[data-heading="Oldest"]', { hasText: /\d s/ }).waitFor();
    await shoot("bridges");
  });

  await check("dashboard: a bridge that is down shows on every page, and is no client", async () => {
    await open("Clients");
    await rows.first().waitFor();
    assert.deepEqual(await names(), ["publisher"]);
    await troubles.getByText("Bridge shore is down").waitFor();
    assert.equal(await page.title(), "Needs attention · Holdfast");
    await open("Overview");
    await page.locator("#tiles .card", { hasText: /^Clients1and 2 away$/ }).waitFor();
    await troubles.getByRole("link").click();
    await card("Bridge shore").getByText("connecting").first().waitFor();
  });

  await check("dashboard: hostile client ids and topics stay text, and stay within the page", async () => {
    for (const { name } of HOSTILE) {
      const client = await broker.connect(name, { clean: false, username: name.slice(0, 80) });
      await client.subscribeAsync(name, { qos: 1 });
      await client.publishAsync(name, MARKUP, { qos: 1, retain: true });
    }
    for (const [section, tab] of [["Clients", "Connected"], ["Clients", "Sessions"], ["Topics", "Retained"]]) {
      await open(section, tab);
      await rows.first().waitFor();
      const shown = await names();
      assert.deepEqual(HOSTILE.filter((hostile) => !shown.includes(hostile.shown)), [], tab);
      await isTidy(tab);
      await shoot(tab.toLowerCase());
    }
  });

  for (const [section, tab, shows] of [["Clients", "Sessions", "online"], ["Topics", "Retained", MARKUP]]) {
    await check(`dashboard: each hostile name under ${tab} opens its own page`, async () => {
      await open(section, tab);
      for (const { shown } of HOSTILE) {
        await rows.locator("td.actions").first().waitFor();
        await rows.locator("td.name a").nth((await names()).indexOf(shown)).click();
        await page.locator(".details :is(dd, pre)", { hasText: shows }).first().waitFor();
        await isTidy(shown);
        await page.goBack();
      }
    });
  }

  await check("dashboard: fits a phone, in the dark", () =>
    onPhoneInTheDark(async () => {
      for (const [section, tab] of [["Overview"], ["Clients"], ["Clients", "Sessions"], ["Topics", "Retained"], ["Bridges"]]) {
        await open(section, tab);
        await (section === "Overview" ? backlogs : rows).first().waitFor();
        await isTidy(tab ?? section);
        await shoot(`phone-${(tab ?? section).toLowerCase()}`);
      }
    }),
  );

  await check("dashboard: an action reaches the very client id or topic, whatever it holds", async () => {
    for (const [section, tab, verb, route, field] of [
      ["Clients", "Connected", "Disconnect", "clients", "client_id"],
      ["Clients", "Sessions", "Drop", "sessions", "client_id"],
      ["Topics", "Retained", "Delete", "retained", "topic"],
    ]) {
      await open(section, tab);
      for (const { name, shown } of [HOSTILE[2], HOSTILE[3], ...HOSTILE.slice(-2)]) {
        const row = rows.filter({ has: page.locator("td.name").getByText(shown, { exact: true }) });
        const before = (await listed(route)).map((item) => item[field]);
        await act(row, verb);
        await row.waitFor({ state: "detached" });
        const after = (await listed(route)).map((item) => item[field]);
        assert.deepEqual(before.filter((own) => !after.includes(own)), [name]);
      }
    }
  });

  await check("dashboard: pages and filters by keyboard alone, and Escape changes nothing", async () => {
    const topics = Array.from({ length: 60 }, (_, index) => `hold/${index + 10}`);
    await Promise.all(topics.map((topic) => publisher.publishAsync(topic, Buffer.from([255]), { qos: 1, retain: true })));
    await page.getByRole("searchbox").pressSequentially("hold/");
    for (const number of [1, 2, 3]) {
      const expected = topics.slice(25 * (number - 1), 25 * number);
      await rows.last().filter({ hasText: expected.at(-1) }).waitFor();
      assert.deepEqual(await names(), expected);
      await page.getByRole("button", { name: "Next" }).press("Enter");
    }
    await page.keyboard.press("Shift+Tab");
    await page.keyboard.press("Shift+Tab");
    await publisher.publishAsync("hold/69", "refreshed under the focus", { qos: 1, retain: true });
    await see("refreshed under the focus");
    await page.keyboard.press("Enter");
    await page.getByRole("dialog").getByText("hold/69").waitFor();
    await shoot("question");
    await page.keyboard.press("Escape");
    await page.getByRole("button", { name: "Previous" }).press("Enter");
    await see("26 to 50 of 60");
    assert.equal((await listed("retained?prefix=hold/")).length, 60);
  });

  await check("dashboard: replays and purges dead letters, and shows them as they were sent", async () => {
    for (const id of ["18446744073709551615", "2", "3", "4"]) {
      await publisher.publishAsync("orders/<b>new</b>", `{"id":${id}, "price": 10.50}`, { qos: 1 });
    }
    await open("Dead letters");
    await rowsAre(4);
    await see('{"id":18446744073709551615, "price": 10.50}');
    await troubles.getByText("4 dead letters").waitFor();
    await troubles.getByText("Dispatcher .. has its messages refused").waitFor();
    await shoot("dead-letters");
    await rows.first().getByRole("link").click();
    await page.locator("pre", { hasText: '"price": 10.50' }).waitFor();
    await page.goBack();
    consumed = [];
    await act(rows.nth(1), "Purge");
    await rowsAre(3);
    await act(rows.nth(1), "Replay");
    await rowsAre(2);
    await open("Dispatchers");
    await rows.first().waitFor();
    await shoot("dispatchers");
    await act(rows, "Replay all");
    await see("Replayed 2: ..");
    await rows.locator('[data-heading="Delivered"]', { hasText: /^3/ }).waitFor();
    assert.deepEqual(consumed.map((body) => body.match(/"id":(\d+)/)?.[1]), ["3", "18446744073709551615", "4"]);
  });

  await check("dashboard: counts what is posted and dispatched", async () => {
    await open("Overview");
    const post = { method: "POST", headers: { "content-type": "application/json" }, body: '{"topic":{"name":"orders/posted"},"content":1}' };
    const counted = Promise.all(["in[\\d.]+/s[\\d.]+/s posted", "out[\\d.]+/s[\\d.]+/s dispatched"].map((text) => page.locator("#tiles .card", { hasText: new RegExp(text) }).waitFor()));
    const hasEnded = counted.then(() => true, () => true);
    while (!(await Promise.race([hasEnded, setTimeout(100, false)]))) await fetch(`${url}/messages`, post);
    await counted;
    await open("Dispatchers");
    await rows.locator('[data-heading="Waiting"]', { hasText: /^0$/ }).waitFor();
    while ((await listed("dispatchers"))[0].topics_behind) await setTimeout(20);
  });

  await check("dashboard: a replayed letter that is refused again is back in the list", async () => {
    consumed = undefined;
    await publisher.publishAsync("orders/stubborn", "no", { qos: 1 });
    await open("Dead letters");
    const first = await rows.getByRole("link").getAttribute("href");
    await act(rows, "Replay");
    await rows.locator(`a:not([href="${first}"])`).waitFor();
    await act(rows, "Purge");
    await rowsAre(0);
    await open("Dispatchers");
  });

  await check("dashboard: a replay or purge of all touches only the letters that its question counted", async () => {
    consumed = undefined;
    /** @type {(count: number, total: number) => Promise<void>} */
    const refuse = async (count, total) => {
      for (let sent = 0; sent < count; sent += 1) await publisher.publishAsync("orders/late", "1", { qos: 1 });
      await rows.locator('[data-heading="Dead letters"]', { hasText: new RegExp(`^${total}$`) }).waitFor();
    };
    await refuse(1, 1);
    await rows.getByRole("button", { name: "Purge all" }).click();
    await see("Purge 1 dead letter?");
    await refuse(12, 13);
    await page.getByRole("dialog").getByRole("button", { name: "Purge all" }).click();
    await see("Purged: ..");
    assert.equal((await listed("dead-letters")).length, 12);

    await rows.getByRole("button", { name: "Replay all" }).click();
    await see("Replay 12 dead letters?");
    await refuse(2, 14);
    consumed = [];
    await page.getByRole("dialog").getByRole("button", { name: "Replay all" }).click();
    await see("Replayed 12: ..");
    await rows.locator('[data-heading="Dead letters"]', { hasText: /^2$/ }).waitFor();
    await act(rows, "Purge all");
    await see("Purged 2: ..");
  });

  await check("dashboard: counts a group's messages with its last member, and spares a newer retained message", async () => {
    await leaveSession(broker, "last-hand", "$share/crew/chores");
    for (let sent = 0; sent < 40; sent += 1) await publisher.publishAsync("chores", "scrub", { qos: 1 });
    await open("Clients", "Groups");
    await rows.locator('[data-heading="Waiting"]', { hasText: "40" }).waitFor();
    await open("Clients", "Sessions");
    await rows.filter({ hasText: "last-hand" }).getByRole("button", { name: "Drop" }).click();
    await see("the 1 shared group whose last member it is, and 40 messages are lost");
    await shoot("last-member");
    await page.getByRole("dialog").getByRole("button", { name: "Drop" }).click();
    await see("Dropped: last-hand");

    await open("Topics", "Retained");
    await rows.filter({ hasText: "hold/10" }).getByRole("button", { name: "Delete" }).click();
    await see("Delete this retained message?");
    await publisher.publishAsync("hold/10", "newer", { qos: 1, retain: true });
    await page.getByRole("dialog").getByRole("button", { name: "Delete" }).click();
    await see("a newer message has replaced that one");
    assert.equal((await listed("retained?prefix=hold/10"))[0].preview, "newer");
  });

  await check("dashboard: another site can neither read, change nor frame it, even while signed in", async () => {
    const other = await context.newPage();
    await other.goto(await serveOtherSite());
    const answers = await other.evaluate(async (url) => {
      const credentials = /** @type {const} */ ("include");
      const post = { credentials, method: "POST", body: JSON.stringify({ client_id: "stalled" }) };
      const settled = await Promise.allSettled([
        fetch(`${url}/api/v1/clients`, { credentials }),
        fetch(`${url}/api/v1/sessions/drop`, { ...post, headers: { "content-type": "application/json" } }),
        fetch(`${url}/api/v1/sessions/drop`, { ...post, mode: "no-cors" }),
        fetch(`${url}/api/v1/sign-out`, { ...post, mode: "no-cors" }),
      ]);
      const frame = Object.assign(document.createElement("iframe"), { src: url });
      await new Promise((resolve) => ((frame.onload = resolve), document.body.append(frame)));
      return settled.filter((outcome) => outcome.status === "fulfilled" && outcome.value.type !== "opaque").length;
    }, url);
    assert.equal(answers, 0);
    assert.equal(await other.frameLocator("iframe").locator("#tabs").count(), 0);
    await other.close();
    assert.equal((await listed("sessions?client_id=stalled")).length, 1);
    assert.equal(await page.evaluate(async () => (await fetch("api/v1/stats")).status), 200);
    const [rebound] = await once(get(url, { headers: { host: "rebound.example" } }), "response");
    assert.equal(rebound.resume().statusCode, 403);
  });

  await check("dashboard: says when the broker is frozen, and recovers", async () => {
    await open("Overview");
    broker.signal("SIGSTOP");
    await see("What is shown is from");
    assert.equal(await page.title(), "Unreachable · Holdfast");
    await shoot("unreachable");
    broker.signal("SIGCONT");
    await see(/^Needs attention$/);
  });

  await check("dashboard: a sign-out ends the access, and leaves no name in the page", async () => {
    await page.getByRole("button", { name: "Sign out" }).click();
    await page.getByLabel("Token").waitFor();
    assert.doesNotMatch(await page.content(), /stalled|shore/);
    assert.equal(await page.evaluate(async () => (await fetch("api/v1/stats")).status), 401);
  });

  await check("dashboard: follows a restart without a token, and forgets a removed dispatcher, bridge and queue", async () => {
    await broker.kill();
    await see("The broker does not answer.");
    broker = await startHoldfast(binary, "ship", "", new URL(url).host);
    for (const tab of ["Dispatchers", "Bridges"]) {
      await open(tab);
      await act(rows.filter({ hasText: "removed" }), "Drop");
      await rowsAre(0);
    }
    await open("Dead letters", "Queues");
    await rows.filter({ hasText: /filed.*removed.*21/ }).waitFor();
    await shoot("letter-queues");
    await act(rows, "Purge all");
    await rowsAre(0);
    assert.ok(await page.getByRole("button", { name: "Sign out" }).isHidden());
  });

  await check("dashboard: says when storage is full, and dropping the largest backlog ends that", async () => {
    await broker.kill();
    broker = await startHoldfast(binary, "small", `[storage]\nmax_bytes = "4MiB"`, new URL(url).host);
    await leaveSession(broker, "hoarder", "bulk");
    const client = await broker.connect("filler", { protocolVersion: 5 });
    await assert.rejects(async () => {
      for (let sent = 0; sent < 1000; sent += 1) await client.publishAsync("bulk", Buffer.alloc(16_384), { qos: 1 });
    }, /Quota exceeded/);
    await open("Overview");
    await see("Storage is full");
    await page.getByRole("link", { name: "hoarder" }).waitFor();
    assert.equal(await page.title(), "Full · Holdfast");
    await shoot("full");
    await page.getByRole("link", { name: "hoarder" }).click();
    await act(card("Client hoarder"), "Drop");
    await see(/^Ready$/);
  });

  await check("dashboard: shows a cluster's nodes, the loss of one, and the loss of the majority", async () => {
    assert.ok(await page.locator("#cluster").isHidden());
    await broker.kill();
    const [first, ...others] = await startCluster(binary, new URL(url).host);
    const nodes = page.locator("#nodes tbody tr");
    await open("Overview");
    await nodes.filter({ hasText: "follower" }).nth(1).waitFor();
    await see(/^Ready$/);
    assert.match(await nodes.first().innerText(), /this one/);
    await others[0].kill();
    await see("Node 2 needs seeing to.");
    await shoot("degraded");
    await others[1].kill();
    await see("This node finds no leader");
    await nodes.filter({ hasText: "leaderless" }).waitFor();
    await shoot("leaderless");
    await first.kill();
    await page.locator("#cluster").waitFor({ state: "hidden" });
  });
});

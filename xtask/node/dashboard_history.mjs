// The dashboard in Chromium: reading the history, and looking into, skipping and rewinding a backlog.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { check } from "./check.mjs";
import { binary, drive, leaveSession, MARKUP } from "./dashboard_driver.mjs";
import { startHoldfast } from "./holdfast.mjs";
import { serveSite } from "./site.mjs";

/** The consumer of a dispatcher, and the remote broker of a bridge. It serves neither. */
const outOfOrder = await serveSite((_, response) => response.writeHead(503).end());

await drive("dashboard history", async ({ page, pollFaster, see, card, shoot, isTidy, open, rowsAre, act, onPhoneInTheDark }) => {
  await pollFaster();
  const settings = `[[history]]\nfilters = ["ship/#"]\nkeep = "1d"
    [[dispatcher]]\nname = "store"\nurl = "${outOfOrder}"\nfilters = ["jobs/#"]
    [[bridge]]\nname = "shore"\nurl = "${outOfOrder.replace("http", "tcp")}"\nout = ["jobs/#"]\n`;
  const broker = await startHoldfast(binary, "history", settings);
  const publisher = await broker.connect("ecu", { protocolVersion: 5 });
  /** @type {(topic: string, payload: string | Buffer, options?: import("mqtt").IClientPublishOptions) => Promise<unknown>} */
  const publish = (topic, payload, options) => publisher.publishAsync(topic, payload, { qos: 1, ...options });
  const [history, backlog] = [card(/^History$/), card(/^Backlog$/)];
  const [kept, waiting] = [history, backlog].map((list) => list.locator("td.payload"));
  const readout = page.locator(".readout");

  await check("dashboard: a topic's page charts and lists its history, follows it, and shows who sent what", async () => {
    await Promise.all(Array.from({ length: 1500 }, (_, index) => publish("ship/engine", `{"rpm":${index === 7 ? "9000.0" : index}}`)));
    await page.goto(`${broker.http}/#topics?topic=ship/engine`);
    await see("1,500 messages of the range");
    assert.match(await readout.innerText(), /^1499.*lowest 0, highest 9000.0/s);
    await publish("ship/engine", '{"rpm":10.50}', { properties: { userProperties: { sensor: MARKUP } } });
    await see("1,501 messages of the range");
    await card("Topic ship/engine").locator(".facts", { hasText: /Fromecu.*sensor<img/ }).waitFor();
    await kept.first().filter({ hasText: '{"rpm":10.50}' }).waitFor();
    await history.getByRole("button", { name: "Next" }).click();
    await kept.first().filter({ hasText: '{"rpm":1490}' }).waitFor();
    await page.reload();
    await kept.first().filter({ hasText: '{"rpm":1490}' }).waitFor();
    await history.getByLabel("Order").selectOption("Oldest first");
    await kept.first().filter({ hasText: '{"rpm":0}' }).waitFor();
    await isTidy("a topic with history");
    await shoot("topic");
    await onPhoneInTheDark(() => isTidy("a topic with history, on a phone"));
  });

  await check("dashboard: a time range is in the browser's time zone, and narrows the chart, the list and the export", async () => {
    const start = (Math.floor(Date.now() / 1000) + 1) * 1000;
    // The range is in whole seconds, so the message must fall in a later one than the others.
    while (Date.now() < start + 100) await setTimeout(20);
    await publish("ship/engine", '{"rpm":77}');
    await history.getByLabel("Time range").selectOption("Between…");
    await history.getByLabel("From", { exact: true }).fill(new Date(start + 9 * 3_600_000).toISOString().replace(/(:00)?\.000Z$/, ""));
    await see("1 message of the range");
    await rowsAre(1, kept);
    assert.equal(new URLSearchParams(page.url().split("?")[1]).get("from"), new Date(start).toISOString());
    const [download] = await Promise.all([page.waitForEvent("download"), history.getByRole("link", { name: "Export JSON" }).click()]);
    assert.deepEqual(readFileSync(await download.path(), "utf8").trim().split("\n").map((line) => JSON.parse(line).payload), [{ rpm: 77 }]);

    await history.getByLabel("Time range").selectOption("Last hour");
    await see("1,502 messages of the range");
    const plot = page.getByRole("img", { name: "Chart" });
    const width = (await plot.boundingBox())?.width ?? 0;
    await plot.dragTo(plot, { sourcePosition: { x: width / 2, y: 20 }, targetPosition: { x: width - 2, y: 20 } });
    await page.waitForURL(/from=\d{4}.*to=\d{4}/);
  });

  await check("dashboard: the history of a filter opens each message whole, at an address of its own", async () => {
    await publish(`ship/${MARKUP}`, `${MARKUP}${"x".repeat(5000)}end`);
    await open("Topics", "History");
    await card("What is kept").locator("tr", { hasText: /ship\/#.*recording.*1,503/ }).waitFor();
    await page.getByRole("searchbox").fill("jobs/#");
    await history.getByText(/no history/i).waitFor();
    await page.getByRole("searchbox").fill("ship/+/+");
    await rowsAre(1, kept);
    await kept.getByRole("button").press("Enter");
    await page.getByRole("dialog").locator("pre", { hasText: /^<img.*xend$/ }).waitFor();
    await page.getByRole("dialog").getByRole("link", { name: /^\d+$/ }).click();
    await page.waitForURL(/from=(\d+)&to=\1/);
    await page.reload();
    await rowsAre(1, kept);
    await isTidy("the history");
    await shoot("history");
    await onPhoneInTheDark(() => isTidy("the history, on a phone"));
  });

  await check("dashboard: rewinds a session into the history, and skips one of its messages", async () => {
    await publish("ship/log", "before it subscribed");
    await leaveSession(broker, "logger", "ship/log");
    await page.goto(`${broker.http}/#client?id=logger`);
    await backlog.getByRole("button", { name: "Rewind" }).click();
    await see("Send it 1 message from the history?");
    await page.getByRole("dialog").getByRole("button", { name: "Rewind" }).click();
    await rowsAre(1, waiting);
    for (const text of ["poison", "good"]) await publish("ship/log", text);
    await rowsAre(3, waiting);
    await shoot("backlog");
    await act(backlog.locator("tr", { hasText: "poison" }), "Skip");
    await rowsAre(2, waiting);
    assert.deepEqual(await waiting.allTextContents(), ["before it subscribed", "good"]);
    await onPhoneInTheDark(() => isTidy("a backlog on a phone"));
    await open("Dead letters");
    await page.locator("tr", { hasText: /poison.*skipped/ }).waitFor();
  });

  await check("dashboard: looks into the backlog of a group, a dispatcher and a bridge, and skips for one alone", async () => {
    await leaveSession(broker, "hand", "$share/crew/jobs/#");
    for (const text of ["scrub", "paint"]) await publish("jobs/deck", text);
    for (const [section, tab, name] of [["Clients", "Groups", "$share/crew/jobs/#"], ["Dispatchers", "", "store"], ["Bridges", "", "shore"]]) {
      await open(section, tab);
      await page.locator("#page").getByRole("link", { name }).click();
      await rowsAre(2, waiting);
      await act(backlog.locator("tr", { hasText: "paint" }), "Skip");
      await rowsAre(1, waiting);
      assert.deepEqual(await waiting.allTextContents(), ["scrub"], name);
      await shoot(`backlog-${section.toLowerCase()}`);
    }
    await page.locator("#troubles").getByText("Dispatcher store").waitFor();
  });
});

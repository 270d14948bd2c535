// The dashboard in Chromium: the topic tree, and a topic's values and chart where no history is set.

import assert from "node:assert/strict";
import { check } from "./check.mjs";
import { binary, drive, HOSTILE, MARKUP } from "./dashboard_driver.mjs";
import { startHoldfast } from "./holdfast.mjs";

const MANY = 10_000;

await drive("dashboard topics", async ({ page, pollFaster, see, card, shoot, isTidy, open, onPhoneInTheDark }) => {
  await pollFaster();
  const broker = await startHoldfast(binary, "topics", "");
  const publisher = await broker.connect("publisher", { protocolVersion: 5 });
  /** @type {(topic: string, payload: string | Buffer, options?: import("mqtt").IClientPublishOptions) => Promise<unknown>} */
  const publish = (topic, payload, options) => publisher.publishAsync(topic, payload, { qos: 1, ...options });
  const items = page.getByRole("treeitem");
  const item = (/** @type {string} */ name) => items.filter({ has: page.locator(".level").getByText(name, { exact: true }) });
  const payload = page.getByRole("group", { name: "Payload" }).first();
  const readout = page.locator(".readout");
  await page.goto(`${broker.http}/#topics`);

  await check("dashboard: the tree shows last values and rates with no history, and works by keyboard alone", async () => {
    await see("No message has been published yet.");
    await publish("ship/engine", '{"rpm":1400,"oil":{"bar":4.50}}');
    const traffic = setInterval(() => publish("ship/status", "under way"), 100);
    await item("ship").filter({ hasText: /2 topics.*[\d.]+\/s/ }).waitFor().finally(() => clearInterval(traffic));
    await page.getByRole("searchbox").press("ArrowDown");
    await page.keyboard.press("ArrowRight");
    await item("status").filter({ hasText: "under way" }).waitFor();
    await page.keyboard.press("ArrowDown");
    await publish("ship/status", "moored");
    await item("status").filter({ hasText: "moored" }).waitFor();
    await page.keyboard.press("Enter");
    await payload.getByText("4.50").waitFor();
    assert.match(page.url(), /#topics\?topic=ship\/engine/);
    await page.keyboard.press("ArrowLeft");
    await page.keyboard.press("ArrowLeft");
    assert.equal(await items.count(), 1);
  });

  await check("dashboard: charts any number live, keeps the choice in the address, and can be held still", async () => {
    await payload.getByText("4.50").click();
    await publish("ship/engine", '{"rpm":1500,"oil":{"bar":3.90}}');
    await readout.filter({ hasText: /^3.90.*lowest 3.90, highest 4.50/ }).waitFor();
    await page.getByRole("img", { name: "Chart" }).press("ArrowLeft");
    assert.match(await readout.innerText(), /^4.50/);
    await page.reload();
    await readout.filter({ hasText: /^3.90/ }).waitFor();
    assert.equal(await item("engine").getAttribute("aria-selected"), "true");
    await page.getByLabel("Number to chart").selectOption("rpm");
    await readout.filter({ hasText: /^1500/ }).waitFor();

    await page.getByRole("button", { name: "Pause" }).click();
    const nextPoll = () => page.waitForResponse(/api\/v1\/stats/);
    await publish("ship/engine", '{"rpm":1600}');
    await nextPoll().then(nextPoll);
    assert.match(await readout.innerText(), /^1500/);
    await page.getByRole("button", { name: "Pause" }).click();
    await readout.filter({ hasText: /^1600/ }).waitFor();
  });

  await check("dashboard: a chart's scale is round and finite, and thinning it keeps every spike", async () => {
    const found = await page.evaluate(async (module) => {
      const { thinned, ticks } = await import(module);
      const readings = [5, 9, 6, 1, 5, 5, 5].map((value, at) => ({ at, value }));
      const scales = [[1447, 1494], [0.1, 0.35], [7, 7], [0, 0], [-1.7e308, 1.7e308], [2 ** 63, 2 ** 63 + 2048]].map(([low, high]) => ticks(low, high));
      return { scales, kept: thinned(readings, () => 0).map((/** @type {{ at: number }} */ { at }) => at) };
    }, `${broker.http}/dashboard/parts/plot.mjs`);
    assert.deepEqual(found.scales.slice(0, 4), [[1440, 1460, 1480, 1500], [0.1, 0.2, 0.3, 0.4], [6, 7, 8], [-1, 0, 1]]);
    assert.ok(found.scales.flat().every(Number.isFinite));
    assert.deepEqual(found.kept, [1, 3, 6]);
  });

  await check("dashboard: publishes an edited copy of a topic's last payload", async () => {
    await page.getByRole("button", { name: "Fill in the last payload" }).click();
    const text = page.getByLabel("Payload to publish");
    await text.fill((await text.inputValue()).replace("1600", "0.10"));
    await text.press("Control+Enter");
    await readout.filter({ hasText: /^0.10/ }).waitFor();
  });

  await check("dashboard: a retained topic shows its properties, and all of a long payload", async () => {
    const properties = { contentType: MARKUP, userProperties: { unit: ["bar", "psi"] } };
    await publish("ship/engine", `${"x".repeat(70_000)}end`, { retain: true, properties });
    await card("Topic ship/engine").locator(".facts", { hasText: `Content type${MARKUP}unitbarunitpsi` }).waitFor();
    await see("70,003 bytes");
    await isTidy("properties");
    await publish("ship/engine", '{"rpm":0.10}');
    await card("Topic ship/engine").getByText("Content type").waitFor({ state: "detached" });
  });

  await check("dashboard: hostile topics stay text in the tree, and each opens its own page", async () => {
    for (const [index, { name }] of HOSTILE.entries()) await publish(`hostile/${name}`, JSON.stringify({ [MARKUP]: index }));
    await page.getByRole("searchbox").fill("hostile/#");
    await items.nth(HOSTILE.length - 1).waitFor();
    const opened = [];
    for (const row of await items.all()) {
      await row.click();
      await row.and(page.locator("[aria-selected=true]")).waitFor();
      opened.push(Number(await payload.locator(".number").textContent()));
      await isTidy(HOSTILE[opened[opened.length - 1]].shown);
    }
    assert.deepEqual(opened.sort((a, b) => a - b), [...HOSTILE.keys()]);
    await page.getByRole("searchbox").fill("");
    await item("__proto__").waitFor();
    await shoot("hostile-tree");
  });

  await check("dashboard: on a phone a topic takes the tree's place", () =>
    onPhoneInTheDark(async () => {
      await page.getByRole("link", { name: "All topics" }).click();
      await isTidy("the tree");
      await item("engine").click();
      await card("Topic ship/engine").getByText("0.10").waitFor();
      assert.equal(await items.count(), 0);
      await isTidy("a topic");
      await shoot("phone-topic");
    }),
  );

  await check("dashboard: draws only a page of 10,000 topics, and finds one among them", async () => {
    await open("Overview");
    for (let sent = 0; sent < MANY; sent += 1) publisher.publish(`meter/${sent}`, "1", { retain: true });
    await publish("x/meter/99", "1");
    await open("Topics");
    await item("meter").filter({ hasText: "10,000 topics" }).click();
    await items.filter({ hasText: "Show more" }).click();
    await items.filter({ hasText: "Show the previous page" }).waitFor();
    assert.equal(await item("0").count(), 0);
    assert.ok((await items.count()) < 110);
    await page.getByRole("searchbox").fill("eter/99");
    await see("112 topics");
    await page.getByRole("searchbox").fill("meter/99");
    await items.first().filter({ hasText: /^meter\/991R?$/ }).waitFor();
  });
});

// The dashboard in Chromium: finding, reading and publishing messages.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { check } from "./check.mjs";
import { binary, drive, MARKUP } from "./dashboard_driver.mjs";
import { startHoldfast } from "./holdfast.mjs";

await drive("dashboard messages", async ({ page, pollFaster, rows, names, see, shoot, isTidy, open, rowsAre, act }) => {
  await pollFaster();
  const broker = await startHoldfast(binary, "messages", "");
  const publisher = await broker.connect("publisher", { protocolVersion: 5 });
  /** @type {(topic: string, payload: string | Buffer) => Promise<unknown>} */
  const retain = (topic, payload) => publisher.publishAsync(topic, payload, { qos: 1, retain: true });
  const payload = page.getByRole("group", { name: "Payload" }).first();
  await page.goto(broker.http);

  await check("dashboard: a search lists the exact match first, finds parts and filters, counts, and stays in the address", async () => {
    const topics = [...Array.from({ length: 297 }, (_, index) => `sensor-${index}`), "a/sensor-1", "site/7/温度", "site/8"];
    await Promise.all(topics.map((topic) => retain(topic, "1")));
    await open("Topics", "Retained");
    await see("1 to 25 of 300");
    for (const [search, total, first] of [["217", "1 in all", "sensor-217"], ["site/#", "2 in all", "site/7/温度"], ["温度", "1 in all", "site/7/温度"], ["sensor-1", "1 to 25 of 112", "sensor-1"]]) {
      await page.getByRole("searchbox").fill(search);
      await see(total);
      assert.equal((await names())[0], first);
    }
    await page.getByRole("button", { name: "Next" }).click();
    await see("26 to 50 of 112");
    await page.reload();
    await see("26 to 50 of 112");
    await page.getByRole("button", { name: "Previous" }).click();
    await see("1 to 25 of 112");
    await page.getByRole("searchbox").fill("nothing");
    await rowsAre(0);
  });

  await check("dashboard: deletes the retained messages of a filter, and spares those that came after its question", async () => {
    await page.getByRole("searchbox").fill("site/#");
    await rowsAre(2);
    await page.getByRole("button", { name: "Delete all" }).click();
    await see("Delete 2 retained messages?");
    await retain("site/9", "1");
    await page.getByRole("dialog").getByRole("button", { name: "Delete all" }).click();
    await rowsAre(1);
    assert.deepEqual(await names(), ["site/9"]);
    await act(page.locator("#page"), "Delete all");
    await rowsAre(0);
  });

  await check("dashboard: indents JSON and finds its numbers, and changes no character of them", async () => {
    const json = '{"b":10.50,"a":[1e400,-0,{}],"b":"\\u00e9\\"{,","x y":{"id":18446744073709551615,"in":[[],["7.0"]]}}';
    const found = await page.evaluate(async ([module, json]) => {
      const { indented, numbers } = await import(module);
      return { text: Array.from(indented(json), ({ space, text }) => space + text).join(""), numbers: [json, "21.50 °C", " 7\n", "v1.2", ""].map((own) => [...numbers(own)].join(" ")) };
    }, [`${broker.http}/dashboard/json.mjs`, json]);
    const lines = ["{", '  "b": 10.50,', '  "a": [', "    1e400,", "    -0,", "    {}", "  ],", '  "b": "\\u00e9\\"{,",', '  "x y": {', '    "id": 18446744073709551615,'];
    assert.deepEqual(found.text.split("\n"), [...lines, '    "in": [', "      [],", "      [", '        "7.0"', "      ]", "    ]", "  }", "}"]);
    assert.deepEqual(found.numbers, ['.b,10.50 .a[1],-0 ."x y".id,18446744073709551615 ."x y".in[1][0],7.0', ".,21.50", ".,7", "", ""]);
  });

  await check("dashboard: shows a whole payload as JSON, text or hex, and saves its very bytes", async () => {
    const long = ` {"note":"${"x".repeat(300)}","price":10.50}\n`;
    await retain("whole", long);
    await page.getByRole("searchbox").fill("whole");
    await rows.getByRole("link", { name: "whole" }).click();
    await payload.getByText("10.50").waitFor();
    await page.getByRole("button", { name: "Text" }).click();
    assert.equal(await payload.textContent(), long);
    const binary = Buffer.from([0xff, 0, 0x41]);
    await retain("whole", binary);
    await payload.getByText(/^000000 +ff 00 41 +··A$/).waitFor();
    const [download] = await Promise.all([page.waitForEvent("download"), page.getByRole("button", { name: "Save" }).click()]);
    assert.deepEqual(readFileSync(await download.path()), binary);
  });

  await check("dashboard: a hostile payload stays text, and does not stall the page", async () => {
    await page.reload();
    for (const [sent, shown] of [
      [JSON.stringify({ [MARKUP]: "\u202eevil" }), '"U+202Eevil"'],
      [`${MARKUP}\x1b[2J\r`, `${MARKUP}U+001B[2JU+000D`],
      ["[".repeat(200_000) + "]".repeat(200_000), "[ [ ["],
      ["\0".repeat(1 << 20), "U+0000U+0000"],
      [`${"W".repeat(20_000)}end`, "WWW"],
    ]) {
      await retain("whole", sent);
      await payload.filter({ hasText: shown }).waitFor();
      await isTidy(shown);
    }
    await page.getByRole("button", { name: "Show more" }).click();
    await payload.filter({ hasText: "Wend" }).waitFor();
  });

  await check("dashboard: publishes text and bytes, says why it cannot, and asks before it deletes a retained message", async () => {
    const subscriber = await broker.connect("subscriber", { protocolVersion: 5 });
    await subscriber.subscribeAsync("valve/#", { qos: 2, rap: true });
    const next = () => new Promise((resolve) => subscriber.once("message", (topic, bytes, { qos, retain }) => resolve([topic, bytes.toString("hex"), qos, retain])));
    const [topic, text] = [page.getByRole("textbox", { name: "Topic" }), page.getByLabel("Payload to publish")];
    /** @type {(payload: string) => Promise<void>} */
    const publish = async (payload) => {
      await page.locator("button.primary:not([aria-disabled=true]):visible").waitFor();
      await text.fill(payload);
      await text.press("Control+Enter");
    };
    await open("Topics", "Publish");
    await topic.fill("valve/#");
    await publish("1");
    await see("wildcards");
    await topic.fill("valve/7");
    assert.deepEqual((await Promise.all([next(), publish("é\n")]))[0], ["valve/7", "c3a90a", 1, false]);
    await page.getByRole("combobox", { name: "Format" }).selectOption("Hex");
    await page.getByRole("combobox", { name: "QoS" }).selectOption("2");
    await page.getByLabel("Retain").check();
    await publish("f");
    await see("not pairs of hexadecimal digits");
    assert.deepEqual((await Promise.all([next(), publish("ff 00")]))[0], ["valve/7", "ff00", 2, true]);
    await see("and on disk");
    await shoot("publish");
    await publish("");
    assert.deepEqual((await Promise.all([next(), page.getByRole("dialog").getByRole("button", { name: "Publish" }).click()]))[0], ["valve/7", "", 2, true]);
  });
});

// The dashboard in Chromium: a ship's lanes, links and budget, and the fleet as the shore sees it.

import assert from "node:assert/strict";
import { check } from "./check.mjs";
import { binary, drive, MARKUP } from "./dashboard_driver.mjs";
import { startHoldfast } from "./holdfast.mjs";
import { serveSite } from "./site.mjs";

/** It speaks no MQTT. */
const outOfOrder = await serveSite((_, response) => response.end());

await drive("dashboard bridges", async ({ page, pollFaster, rows, names, see, card, shoot, isTidy, open, rowsAre, act, onPhoneInTheDark }) => {
  await pollFaster();
  const shore = await startHoldfast(binary, "shore", "");
  /** @type {(id: string) => string} The only link that carries the default lane is down, so its messages wait. */
  const settings = (id) => `[[bridge]]\nname = "shore"\nclient_id = ${JSON.stringify(id)}\nout = ["ship/#"]\nreport_interval = "1s"
    [[bridge.lane]]\nname = "alarms"\nout = ["ship/alarm/#"]
    [[bridge.link]]\nname = "harbour"\nurl = "${outOfOrder.replace("http", "tcp")}"
    [[bridge.link]]\nname = "satellite"\nurl = "${shore.tcp}"\nlanes = ["alarms"]\nbudget = { bytes = "5MiB", per = "day" }\n`;
  let ship = await startHoldfast(binary, "aurora", settings("aurora"));
  const other = await startHoldfast(binary, "other", settings(MARKUP));
  const publisher = await ship.connect("ecu");

  await check("dashboard: shows a bridge's lanes, links and budget, and counts no lane as a client", async () => {
    for (const topic of ["ship/engine", "ship/engine", "ship/alarm/fire"]) await publisher.publishAsync(topic, "1", { qos: 1 });
    await page.goto(ship.http);
    await page.locator("#tiles .card", { hasText: /^Clients1and 0 away$/ }).waitFor();
    await open("Bridges");
    await rows.getByRole("link", { name: "shore" }).click();
    await card("Lanes").locator("tr", { hasText: "alarms" }).locator('[data-heading="Sent"]', { hasText: "1" }).waitFor();
    await card("Links").locator("tr", { hasText: /satellite.*in use.*of 5 MiB a day/ }).waitFor();
    await rowsAre(2, card("Backlog of the lane default").locator("td.payload"));
    await shoot("bridge");
    await onPhoneInTheDark(() => isTidy("a bridge on a phone"));
    await card("Lanes").getByRole("link", { name: "alarms" }).click();
    await card("Backlog of the lane alarms").getByText("No stored message waits").waitFor();
  });

  await check("dashboard: the shore lists each site's lanes and budget, and which has gone silent", async () => {
    await page.goto(`${shore.http}/#sites`);
    await see("2 of 2 sites connected");
    await rows.filter({ hasText: /aurora.*satellite.*alarms0default2oldest.*of 5 MiB a day/ }).waitFor();
    assert.deepEqual(await names(), [MARKUP, "aurora"]);
    await ship.kill();
    await card("Sites").getByLabel("Order").selectOption("Silent longest");
    await rows.first().filter({ hasText: /aurora.*away.*last heard/ }).waitFor();
    await isTidy("the sites");
    await shoot("sites");
    await onPhoneInTheDark(() => isTidy("the sites on a phone"));
    await other.kill();
  });

  await check("dashboard: drops a removed bridge lane by lane", async () => {
    ship = await startHoldfast(binary, "aurora", "");
    await page.goto(`${ship.http}/#bridge?name=shore`);
    await act(card("Lanes").locator("tr", { hasText: "alarms" }), "Drop");
    await card("Bridge shore").getByRole("button", { name: "Drop" }).click();
    await see("2 messages are lost");
    await page.getByRole("dialog").getByRole("button", { name: "Drop" }).click();
    await see("There is no such bridge.");
  });
});

// The dashboard in Chromium: finding the readers that are behind, and looking into a client.

import assert from "node:assert/strict";
import { check } from "./check.mjs";
import { binary, drive, leaveSession, MARKUP } from "./dashboard_driver.mjs";
import { startHoldfast } from "./holdfast.mjs";

await drive("dashboard clients", async ({ page, pollFaster, rows, card, shoot, isTidy, open, rowsAre, onPhoneInTheDark }) => {
  await pollFaster();
  const broker = await startHoldfast(binary, "clients", "");
  const publisher = await broker.connect("publisher");
  const backlogs = page.locator("#backlogs tbody tr");
  await page.goto(broker.http);

  await check("dashboard: lists a subscriber that acknowledges nothing", async () => {
    const stuck = await broker.connect("stuck");
    await stuck.subscribeAsync("jobs", { qos: 1 });
    stuck.handleMessage = () => {};
    await Promise.all(Array.from({ length: 100 }, () => publisher.publishAsync("jobs", "1", { qos: 1 })));
    await backlogs.filter({ hasText: /^stuck.*online.*100 in flight/ }).waitFor();
  });

  await check("dashboard: the backlog that grows fastest is first, however many are larger", async () => {
    await Promise.all(Array.from({ length: 25 }, (_, index) => leaveSession(broker, `idle-${index}`, "bulk")));
    await leaveSession(broker, "small", "trickle");
    await publisher.publishAsync("bulk", Buffer.alloc(1 << 20), { qos: 1 });
    await backlogs.nth(7).waitFor();
    const traffic = setInterval(() => publisher.publish("trickle", "1", { qos: 1 }), 100);
    try {
      await page.getByLabel("Growing fastest").check();
      await backlogs.first().filter({ hasText: /^small/ }).waitFor();
    } finally {
      clearInterval(traffic);
    }
  });

  await check("dashboard: every subscription of a session can be read", async () => {
    const filters = Array.from({ length: 30 }, (_, index) => `deck/${index}`);
    await leaveSession(broker, "pump-7", ...filters);
    await open("Clients", "Sessions");
    await page.getByRole("searchbox").fill("deck/29");
    await rowsAre(1);
    await rows.getByRole("link", { name: "and 27 more" }).click();
    const listed = card("Subscriptions").locator("td.name");
    await rowsAre(25, listed);
    const first = await listed.allTextContents();
    await card("Subscriptions").getByRole("button", { name: "Next" }).click();
    await rowsAre(5, listed);
    assert.deepEqual([...first, ...(await listed.allTextContents())].sort(), filters.sort());
  });

  await check("dashboard: a client's page has its events, and traces its packets as text", async () => {
    const trace = page.getByRole("list", { name: "Packets" });
    await card("Trace").getByRole("button", { name: "Start" }).click();
    await trace.getByText("The trace has started.").waitFor();
    const pump = await broker.connect("pump-7", { clean: false });
    await pump.publishAsync("pump/flow", MARKUP, { qos: 1 });
    await trace.locator(".in", { hasText: /PUBLISH.*pump\/flow.*<img/ }).waitFor();
    await trace.locator(".out", { hasText: "PUBACK" }).waitFor();
    await card("Recent events").locator("tr", { hasText: /connected.*resuming its session/ }).waitFor();
    await card("Client pump-7").getByRole("button", { name: "Disconnect" }).click();
    await page.getByRole("dialog").getByRole("button", { name: "Disconnect" }).click();
    await card("Recent events").locator("tbody tr").first().filter({ hasText: /disconnected.*administrator/ }).waitFor();
    await isTidy("a client");
    await shoot("client");
    await onPhoneInTheDark(() => isTidy("a client on a phone"));
    await open("Clients", "Events");
    await rows.first().filter({ hasText: /pump-7.*disconnected/ }).waitFor();
  });
});

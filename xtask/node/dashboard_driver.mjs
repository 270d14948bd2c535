// What the dashboard's checks share: a page that notes its own faults, and the steps that a user takes on it.

import assert from "node:assert/strict";
import { check } from "./check.mjs";
import { withChromium } from "./chromium.mjs";
import { killAll } from "./holdfast.mjs";

/** @import { Browser, Locator } from "playwright-core" */
/** @typedef {Awaited<ReturnType<typeof newDriver>>} Driver */

/** Each script runs in an empty folder. Its arguments are the broker, and a folder for screenshots. */
export const [binary, screenshots] = process.argv.slice(2);

export const MARKUP = `<img src=x onerror="document.title='ran'"><script>document.title='ran'</script>`;

/** Each is used as a client id and as a topic. Beside it is how the page shows it, if that differs. */
export const HOSTILE = [
  [MARKUP],
  ["javascript:document.title='ran'"],
  [".."],
  ["../../sign-out?a=%2F&b"],
  ["/"],
  [" two  spaces "],
  ["__proto__"],
  ["سفينة/7/وقود"],
  [`z${"\u0301\u0316".repeat(30)}`],
  ["ship-\u202e7-knat", "ship-U+202E7-knat"],
  ["line\u2028break\u200b", "lineU+2028breakU+200B"],
  [`${"⚓".repeat(100)}${"W".repeat(60_000)}🚢`, `${"⚓".repeat(60)}…${"W".repeat(19)}🚢`],
].map(([name, shown = name]) => ({ name, shown }));

/** @param {Browser} browser */
async function newDriver(browser) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 900 }, locale: "en-GB", timezoneId: "Asia/Seoul" });
  context.setDefaultTimeout(25_000);
  const page = await context.newPage();
  /** @type {string[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
  page.on("console", (message) => /Content.Security.Policy|Trusted/i.test(message.text()) && faults.push(message.text()));
  /** The brokers whose pages the checks have opened. */
  const origins = new Set();
  page.on("request", (request) => {
    if (request.isNavigationRequest()) origins.add(new URL(request.url()).origin);
    else if (!origins.has(new URL(request.url()).origin)) faults.push(request.url());
  });
  const rows = page.locator("#page tbody tr");

  return {
    context,
    page,
    faults,
    rows,
    /** @type {() => Promise<string[]>} */
    names: () => rows.locator("td.name").allTextContents(),
    /** @type {(words: string | RegExp) => Promise<void>} */
    see: (words) => page.getByText(words).filter({ visible: true }).first().waitFor(),
    /** @type {(title: string | RegExp) => Locator} */
    card: (title) => page.locator("section.card").filter({ has: page.getByRole("heading", { name: title }) }),
    /** @type {(name: string) => Promise<unknown>} */
    shoot: (name) => page.screenshot({ path: `${screenshots}/${name}.png`, fullPage: true }),
    /** Nothing sticks out of the page, and no user's text has become markup. @type {(what: string) => Promise<void>} */
    async isTidy(what) {
      assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${what} fits`);
      assert.equal(await page.locator("main :is(img, script, a[href^=javascript])").count(), 0, what);
      assert.match(await page.title(), /Holdfast$/, what);
    },
    /** @type {(section: string, tab?: string) => Promise<void>} */
    async open(section, tab) {
      for (const [bar, name] of [["#tabs", section], ["#subtabs", tab]]) {
        if (!bar || !name) continue;
        const link = page.locator(bar).getByRole("link", { name, exact: true });
        const target = await link.getAttribute("href");
        await Promise.all([page.evaluate((target) => location.hash === target || new Promise((resolve) => addEventListener("hashchange", () => resolve(true))), target), link.click()]);
      }
    },
    /** @type {(count: number, among?: Locator) => Promise<void>} */
    async rowsAre(count, among = rows) {
      await (count ? among.nth(count - 1) : page.locator("#page .empty:visible").first()).waitFor();
      await among.nth(count).waitFor({ state: "detached" });
    },
    /** Presses a button, and confirms its question. @type {(within: Locator, name: string) => Promise<void>} */
    async act(within, name) {
      await within.getByRole("button", { name, exact: true }).click();
      await page.getByRole("dialog").getByRole("button", { name }).click();
    },
    /** Shortens the pause between the page's readings, which is where a check spends most of its time. @type {() => Promise<unknown>} */
    pollFaster: () =>
      page.addInitScript(() => {
        const usual = window.setTimeout;
        Object.assign(window, { setTimeout: (/** @type {() => void} */ step, ms = 0) => usual(step, ms === 1000 ? 250 : ms) });
      }),
    /** @type {(steps: () => Promise<void>) => Promise<void>} */
    async onPhoneInTheDark(steps) {
      await page.emulateMedia({ colorScheme: "dark" });
      await page.setViewportSize({ width: 360, height: 740 });
      try {
        await steps();
      } finally {
        await page.emulateMedia({ colorScheme: "light" });
        await page.setViewportSize({ width: 1280, height: 900 });
      }
    },
  };
}

/** @type {(broker: import("./holdfast.mjs").Holdfast, id: string, ...filters: string[]) => Promise<void>} */
export async function leaveSession(broker, id, ...filters) {
  const client = await broker.connect(id, { clean: false });
  await client.subscribeAsync(filters, { qos: 1 });
  await client.endAsync();
}

/** @type {(subject: string, checks: (driver: Driver) => Promise<void>) => Promise<void>} */
export async function drive(subject, checks) {
  try {
    await withChromium(async (browser) => {
      const driver = await newDriver(browser);
      await checks(driver);
      await check(`${subject}: throws nothing, breaks no policy, and asks no other address`, async () => assert.deepEqual(driver.faults, []));
    });
  } finally {
    killAll();
  }
}

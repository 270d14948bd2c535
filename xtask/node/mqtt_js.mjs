// Checks a broker with MQTT.js in Chromium. Usage: node mqtt_js.mjs ws://HOST:PORT/PATH

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { check } from "./check.mjs";
import { withChromium } from "./chromium.mjs";
import { serveSite } from "./site.mjs";

/** @typedef {typeof import("./mqtt_js_page.mjs")} Actions */

const url = process.argv[2];
const texts = ["first", "温度 21 °C", "last"];

/** @type {(path: string) => [string, Buffer]} */
const script = (path) => ["text/javascript", readFileSync(new URL(path, import.meta.url))];

/** @type {Record<string, [string, Buffer | string]>} */
const files = {
  "/": ["text/html", `<script type="importmap">{"imports": {"mqtt": "/mqtt.js"}}</script>`],
  "/mqtt.js": script("node_modules/mqtt/dist/mqtt.esm.js"),
  "/actions.js": script("mqtt_js_page.mjs"),
};

const site = await serveSite((request, response) => {
  const file = files[request.url ?? ""];
  response.writeHead(file ? 200 : 404, { "content-type": file?.[0] ?? "text/plain" }).end(file?.[1]);
});

await withChromium(async (browser) => {
  /**
   * Runs one export of `mqtt_js_page.mjs` in a page of its own.
   * @template {keyof Actions} Name
   * @param {Name} name
   * @param {Parameters<Actions[Name]>} args
   * @returns {Promise<Awaited<ReturnType<Actions[Name]>>>}
   */
  async function inPage(name, ...args) {
    const page = await browser.newPage();
    try {
      await page.goto(site);
      const call = { module: "/actions.js", name: String(name), args: /** @type {unknown[]} */ (args) };
      return await page.evaluate(
        async ({ module, name, args }) => (await import(module))[name](...args),
        call,
      );
    } finally {
      await page.close();
    }
  }

  for (const protocolVersion of /** @type {const} */ ([4, 5])) {
    /** @type {(name: string, body: (setup: Parameters<Actions["relay"]>[0]) => Promise<void>) => Promise<void>} */
    const at = (name, body) =>
      check(`MQTT.js ${protocolVersion === 5 ? "5" : "3.1.1"} in Chromium: ${name}`, () =>
        body({ url, protocolVersion, topic: `browser/${crypto.randomUUID()}` }),
      );
    /** @type {(topic: string, texts: string[], qos: number, retain?: boolean) => object[]} */
    const messages = (topic, texts, qos, retain = false) =>
      texts.map((text) => ({ topic, text, qos, retain }));

    for (const qos of /** @type {const} */ ([0, 1, 2])) {
      await at(`QoS ${qos} arrives in order`, async (setup) => {
        assert.deepEqual(await inPage("relay", setup, qos, texts), messages(setup.topic, texts, qos));
      });
    }
    await at("a message of 1 MiB arrives whole", async (setup) => {
      const text = "0123456789abcdef".repeat(65_536);
      const [received] = await inPage("relay", setup, 1, [text]);
      assert.ok(received.text === text, `got ${received.text.length} different characters`);
    });
    await at("a late subscriber gets the retained message", async (setup) => {
      assert.deepEqual(await inPage("retain", setup, "on"), messages(setup.topic, ["on"], 1, true));
    });
    await at("a closed socket sends the will", async (setup) => {
      assert.deepEqual(await inPage("dieWithWill", setup, "gone"), messages(setup.topic, ["gone"], 1));
    });
    await at("a resumed session gets what it missed", async (setup) => {
      const expected = { present: [false, true], queued: messages(setup.topic, texts, 1) };
      assert.deepEqual(await inPage("resume", setup, texts), expected);
    });
    if (protocolVersion === 5) {
      await at("properties are passed on", async (setup) => {
        const properties = {
          contentType: "application/json",
          payloadFormatIndicator: true,
          responseTopic: "browser/replies",
          userProperties: { unit: "°C", site: ["7", "9"] },
        };
        assert.deepEqual(await inPage("relayProperties", setup, properties), properties);
      });
    }
  }
});

// A broker of the script's own, with its files in the working folder.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { createInterface } from "node:readline";
import mqtt from "mqtt";

/**
 * @typedef {object} Holdfast
 * @property {string} http
 * @property {string} tcp
 * @property {(clientId: string, options?: import("mqtt").IClientOptions) => Promise<import("mqtt").MqttClient>} connect
 * @property {(signal: NodeJS.Signals) => void} signal
 * @property {() => Promise<unknown>} kill
 */

/** @type {import("node:child_process").ChildProcess[]} */
const children = [];

/** Their clients then end too, since none connects again. @type {() => void} */
export const killAll = () => children.forEach((child) => child.kill("SIGKILL"));

/**
 * @param {string} binary
 * @param {string} name Of its data folder, and of its file of settings.
 * @param {string} settings
 * @param {string} [address] Of its HTTP port.
 * @returns {Promise<Holdfast>}
 */
export async function startHoldfast(binary, name, settings, address = "127.0.0.1:0") {
  writeFileSync(`${name}.toml`, settings);
  const flags = ["--config", `${name}.toml`, "--data-dir", name, "--listen", "tcp://127.0.0.1:0", "--http", address];
  const child = spawn(binary, flags, { env: { ...process.env, RUST_LOG: "info" } });
  children.push(child);
  /** @type {Record<string, string>} */
  const urls = {};
  let log = "";
  await new Promise((resolve) => {
    createInterface(child.stderr).on("close", resolve).on("line", (line) => {
      const [, url, scheme] = line.match(/listening url=((\w+):\S+)/) ?? [];
      if (url) urls[scheme] = url;
      if (urls.http && urls.tcp) resolve(undefined);
      else log += `${line}\n`;
    });
  });
  assert.ok(urls.http && urls.tcp, `the broker did not start:\n${log}`);
  return {
    http: urls.http,
    tcp: urls.tcp,
    async connect(clientId, options) {
      const client = await mqtt.connectAsync(urls.tcp, { clientId, reconnectPeriod: 0, ...options }, false);
      return client.on("error", () => {});
    },
    signal: (signal) => void child.kill(signal),
    kill: () => (child.kill("SIGKILL"), once(child, "exit")),
  };
}

/**
 * Nodes 1 to 3.
 * @param {string} binary
 * @param {string} address Of the first one's HTTP port.
 * @returns {Promise<Holdfast[]>}
 */
export async function startCluster(binary, address) {
  const ids = [1, 2, 3];
  const holders = ids.map(() => createServer((caller) => caller.destroy()).listen(0, "127.0.0.1"));
  await Promise.all(holders.map((holder) => once(holder, "listening")));
  const ports = holders.map((holder) => /** @type {import("node:net").AddressInfo} */ (holder.address()).port);
  const peers = ports.map((port, index) => `${ids[index]} = "127.0.0.1:${port}"`).join(", ");
  writeFileSync("secret", "0123456789abcdef".repeat(2));
  const nodes = [];
  for (const id of ids) {
    await once(holders[id - 1].close(), "close");
    const settings = `[cluster]\nnode = ${id}\npeers = { ${peers} }\nsecret_file = "secret"\n`;
    nodes.push(await startHoldfast(binary, `node-${id}`, settings, id === 1 ? address : undefined));
  }
  return nodes;
}

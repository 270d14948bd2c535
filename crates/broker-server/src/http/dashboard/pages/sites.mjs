// The fleet: each other Holdfast whose bridge reports to this broker, as of its last report.

import { clientAddress, parameter, remember } from "../address.mjs";
import { readAll } from "../api.mjs";
import { card, html, link, note, select, stacked, state, textBox, untrusted, untrustedIfAny, update } from "../dom.mjs";
import { bytes, count, counted, duration } from "../format.mjs";
import { budgetUse, gauge } from "../parts/cells.mjs";
import { Pager } from "../parts/pager.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Page } from "../navigation.mjs" */
/** @import { Source } from "../parts/pager.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Site } from "../types.mjs" */

/** @type {(site: Site) => number} */
const diskShare = ({ disk }) => (disk ? disk.used_bytes / (disk.used_bytes + disk.room_bytes || 1) : 0);

/** Each order puts the highest score first. @type {Map<string, [words: string, score: (site: Site) => number]>} */
const ORDERS = new Map([
  ["name", ["By name", () => 0]],
  ["heard", ["Silent longest", (site) => (site.connected ? 0 : site.last_heard_seconds_ago)]],
  ["age", ["Oldest backlog", (site) => site.backlog.oldest_age_seconds ?? 0]],
  ["disk", ["Fullest disk", diskShare]],
  ["budget", ["Most of its budget used", ({ budget }) => (budget ? budget.used_bytes / budget.bytes : 0)]],
]);

/** @type {(site: Site) => Content} */
const lanes = (site) =>
  html("div", { class: "lanes" }, ...site.lanes.flatMap(({ name, backlog: { messages, oldest_age_seconds } }) => [
    untrusted(name, 40),
    html("span", { class: messages ? "number" : "number idle" }, count(messages)),
    note(messages ? `oldest ${duration(oldest_age_seconds)}` : ""),
  ]));

/** @type {Layout<Site>} */
const SITES = {
  empty: "No other Holdfast has reported to this broker. One that bridges to it does so by itself.",
  key: ({ client_id, user }) => JSON.stringify([client_id, user]),
  columns: [
    ["Site", "name", ({ client_id, user }) => stacked(link(clientAddress(client_id, user), untrusted(client_id)), untrustedIfAny(user, 40))],
    ["State", "text", (site) => stacked(site.connected ? state("good", "connected") : state("warn", "away"), html("span", { class: "brief" }, `last heard ${duration(site.last_heard_seconds_ago)} ago`))],
    ["Link", "text", (site) => untrusted(site.link, 40)],
    ["Waiting in each lane", "text", lanes],
    ["Disk", "text", (site) => (site.disk ? stacked(gauge(diskShare(site), "Share of the store in use"), `${bytes(site.disk.room_bytes)} free`) : note("no limit"))],
    ["Budget", "text", ({ budget }) => budgetUse(budget) ?? note("none")],
  ],
};

/** @type {Page} */
export function sitesPage(root, signal) {
  const box = textBox("Search by client id or user", parameter("search"), "search");
  const [order, summary] = [select("Order", Array.from(ORDERS, ([value, [words]]) => [value, words]), parameter("order")), note()];
  /** @type {Source<Site, { items: Site[], next: number | null, total: number, all: Site[] }>} */
  const source = {
    async read(from, limit) {
      /** @type {Site[]} */
      const all = await readAll("sites");
      const [text, score] = [box.value.toLowerCase(), ORDERS.get(order.value)?.[1] ?? (() => 0)];
      const isExact = (/** @type {Site} */ site) => Number(site.client_id === box.value);
      const found = all.filter(({ client_id, user }) => [client_id, user].some((name) => name?.toLowerCase().includes(text)));
      const [start, end] = [Number(from), Number(from) + limit];
      return { all, items: found.sort((a, b) => isExact(b) - isExact(a) || score(b) - score(a)).slice(start, end), next: end < found.length ? end : null, total: found.length };
    },
    seen: ([{ all }]) => update(summary, all.length ? `${count(all.filter((site) => site.connected).length)} of ${counted(all.length, "site")} connected. Each one's figures are from its last report.` : ""),
    empty: () => (box.value ? "Nothing matches." : undefined),
  };
  const pager = new Pager(root.appendChild(card("Sites", [order, box], html("p", {}, summary))), SITES, source, signal);
  for (const control of [box, order]) {
    control.addEventListener("input", () => {
      remember({ search: box.value || null, order: order.value });
      pager.restart();
    });
  }
}

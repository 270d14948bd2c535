// The first page: how the broker is doing, and who is falling behind.

import { explain, needsSignIn, read, waiting } from "./api.mjs";
import { Chart, sparkline } from "./chart.mjs";
import { find, html, note, untrusted, update } from "./dom.mjs";
import { bytes, capitalised, count, counted, duration, eachSecond, latency, rate } from "./format.mjs";
import { BacklogHistory, percentile, perSecond, readerKey, StatsHistory } from "./history.mjs";
import { address, bridgeState, dispatcherState, stacked, untrustedIfAny, waitingCount } from "./lists.mjs";
import { Table } from "./table.mjs";

/** @import { Backlog, Bridge, Dispatcher, Page, Reader, Stats } from "./api.mjs" */
/** @import { Content } from "./dom.mjs" */
/** @import { Trend } from "./history.mjs" */
/** @import { Layout } from "./table.mjs" */

/**
 * @typedef {Reader & { trend: Trend }} Traced
 * @typedef {{ route: string, name: string, state: HTMLElement, backlog: Backlog, detail: string }} Connector
 * @typedef {{ what: string, total: number, perSecond: number | null }} Loss
 */

/** The broker lists more backlogs. All are tracked, so that sorting by growth can find a smaller one. */
const BACKLOGS_SHOWN = 8;
const CONNECTORS_SHOWN = 8;
/** The broker's log starts to warn at the same percentage. */
export const NEARLY_FULL_PERCENT = 80;

const received = perSecond((stats) => stats.publishes_received + stats.posts_stored);
const sent = perSecond((stats) => stats.publishes_sent);

/** @type {(reader: Traced) => HTMLElement} Until the page has enough readings, it uses the broker's `growing`. */
function trend({ backlog, trend: { perSecond, points } }) {
  const direction = perSecond ?? Number(backlog.growing);
  const [tone, words] = direction > 0 ? ["warn", "▲ growing"] : direction < 0 ? ["good", "▼ draining"] : ["idle", "not growing"];
  return html("span", { class: `trend ${tone}` }, sparkline(points), perSecond ? `${words} ${rate(Math.abs(perSecond))}/s` : words);
}

/** @type {(reader: Reader) => Content[]} */
function readerLink({ kind, name, topic }) {
  const href = kind === "session" ? address("sessions", name) : `#${kind}s`;
  return stacked(html("a", { href }, untrusted(name)), untrustedIfAny(topic));
}

/** @type {Layout<Traced>} */
const BACKLOGS = {
  key: readerKey,
  empty: "No message is waiting.",
  columns: [
    ["Reader", "name", readerLink],
    ["Kind", "text", ({ kind, online }) => (online === null ? kind : [`${kind}, `, html("span", { class: online ? "good" : "idle" }, online ? "online" : "away")])],
    ["Last minute", "text", trend],
    ["Messages", "number", ({ backlog }) => count(waiting(backlog))],
    ["Size", "number", ({ backlog }) => bytes(backlog.bytes)],
    ["Oldest", "number", ({ backlog }) => duration(backlog.oldest_age_seconds)],
  ],
};

/** @type {Layout<Connector>} */
const CONNECTORS = {
  key: ({ route, name }) => `${route} ${name}`,
  empty: "There are none.",
  columns: [
    ["Name", "name", ({ route, name }) => html("a", { href: `#${route}` }, untrusted(name))],
    ["State", "text", (connector) => connector.state],
    ["Sent", "number", (connector) => connector.detail],
    ["Waiting", "number", (connector) => waitingCount(connector.backlog)],
  ],
};

/** @type {Layout<Loss>} */
const LOSSES = {
  key: (loss) => loss.what,
  empty: "Nothing, since the broker started.",
  columns: [
    ["Cause", "name", (loss) => loss.what],
    ["Now", "number", ({ perSecond }) => (perSecond ? html("span", { class: "bad" }, `${rate(perSecond)}/s`) : note("none"))],
    ["Since the start", "number", (loss) => count(loss.total)],
  ],
};

/** @type {(stats: Stats) => Map<string, number>} */
function losses({ dropped, refused, corrupt_records }) {
  /** @type {(verb: string, causes: Record<string, number>) => [string, number][]} */
  const named = (verb, causes) => Object.entries(causes).map(([cause, total]) => [`${verb}: ${cause.replaceAll("_", " ")}`, total]);
  return new Map([...named("dropped", dropped), ...named("refused", refused), ["damaged records", corrupt_records]]);
}

/** @type {(id: string, reading: Promise<void>) => Promise<void>} */
async function reporting(id, reading) {
  const fault = await reading.then(() => "", (error) => (needsSignIn(error) ? "" : `Not up to date: ${explain(error)}.`));
  update(find(id, HTMLElement), ...(fault ? [fault] : []));
}

export class Overview {
  #stats = new StatsHistory();
  #backlogs = new BacklogHistory();
  /** @type {Traced[]} */
  #readers = [];
  #isReading = false;
  #rates = new Chart(find("rates", HTMLElement), rate, 2);
  #latency = new Chart(find("latency", HTMLElement), latency, 0.001);
  #backlogTable = new Table(find("backlogs", HTMLElement), BACKLOGS);
  #connectorTable = new Table(find("connectors", HTMLElement), CONNECTORS);
  #lossTable = new Table(find("losses", HTMLElement), LOSSES);

  constructor() {
    find("order", HTMLElement).addEventListener("change", () => this.#showBacklogs());
  }

  /** @type {(stats: Stats) => void} */
  record(stats) {
    const history = this.#stats;
    history.add(Date.now(), stats);
    this.#showTiles(stats);
    this.#rates.draw([
      { name: "In", points: history.series(received) },
      { name: "Out", points: history.series(sent) },
    ]);
    this.#latency.draw([
      { name: "Sync p50", points: history.series(percentile((stats) => stats.sync_seconds, 0.5)) },
      { name: "Sync p99", points: history.series(percentile((stats) => stats.sync_seconds, 0.99)) },
      { name: "Ack p99", points: history.series(percentile((stats) => stats.acknowledgement_seconds, 0.99)) },
    ]);
    const seen = [...losses(stats)].filter(([, total]) => total > 0);
    const rateOf = (/** @type {string} */ what) => history.latest(perSecond((stats) => losses(stats).get(what) ?? 0));
    this.#lossTable.show(seen.map(([what, total]) => ({ what: capitalised(what), total, perSecond: rateOf(what) })));
  }

  /** No line is drawn across the time that the broker did not answer. @type {() => void} */
  recordGap() {
    this.#stats.add(Date.now(), null);
  }

  /**
   * Reads the tables. One that is slow, or fails, says so in its own card and holds up nothing else.
   * @param {boolean} isShown Whether the overview is visible. Backlogs are tracked either way.
   * @returns {Promise<void>}
   */
  async refresh(isShown) {
    if (this.#isReading) return;
    this.#isReading = true;
    await Promise.all([reporting("backlogs-fault", this.#readBacklogs()), isShown && reporting("connectors-fault", this.#readConnectors())]);
    this.#isReading = false;
  }

  /** @type {() => Promise<void>} */
  async #readBacklogs() {
    /** @type {{ items: Reader[] }} */
    const { items } = await read("backlogs");
    this.#readers = this.#backlogs.add(Date.now(), items);
    this.#showBacklogs();
  }

  /** Reads the bridges and dispatchers, and lists failing ones first. @type {() => Promise<void>} */
  async #readConnectors() {
    /** @type {[Page<Bridge>, Page<Dispatcher>]} */
    const [bridges, dispatchers] = [await read("bridges"), await read("dispatchers")];
    /** @type {Connector[]} */
    const connectors = [
      ...bridges.items.map((bridge) => ({
        route: "bridges",
        name: bridge.name,
        state: bridgeState(bridge),
        backlog: bridge.backlog,
        detail: `${count(bridge.messages_sent)} in ${bytes(bridge.link_bytes_sent)}`,
      })),
      ...dispatchers.items.map((dispatcher) => ({
        route: "dispatchers",
        name: dispatcher.name,
        state: dispatcherState(dispatcher),
        backlog: dispatcher.backlog,
        detail: count(dispatcher.acknowledged),
      })),
    ];
    const trouble = (/** @type {Connector} */ connector) => Number(connector.state.classList.contains("bad"));
    this.#connectorTable.show(connectors.sort((a, b) => trouble(b) - trouble(a)).slice(0, CONNECTORS_SHOWN));
  }

  /** Clears every name from the page, for a sign-out. @type {() => void} */
  forget() {
    this.#readers = this.#backlogs.add(Date.now(), []);
    this.#showBacklogs();
    this.#connectorTable.show([]);
    this.recordGap();
  }

  /** @type {() => void} */
  #showBacklogs() {
    const growth = (/** @type {Traced} */ reader) => reader.trend.perSecond ?? 0;
    const isByGrowth = find("by-growth", HTMLInputElement).checked;
    const readers = isByGrowth ? this.#readers.toSorted((a, b) => growth(b) - growth(a)) : this.#readers;
    this.#backlogTable.show(readers.slice(0, BACKLOGS_SHOWN));
  }

  /** @type {(stats: Stats) => void} */
  #showTiles(stats) {
    const { backlog, disk } = stats;
    const flow = (/** @type {(stats: Stats) => number} */ counter) => eachSecond(bytes)(this.#stats.latest(perSecond(counter)));
    const scale = { max: 100, low: NEARLY_FULL_PERCENT, high: 95, optimum: 0, "aria-label": "Share of the store in use" };
    const meter = html("meter", { ...scale, value: disk?.full ? 100 : (disk?.used_percent ?? 0) });
    /** @type {[label: string, value: string, ...detail: Content[]][]} */
    const tiles = [
      ["Clients", count(stats.clients_connected), `and ${count(stats.clients_disconnected)} away`],
      ["Messages in", eachSecond(rate)(this.#stats.latest(received)), flow((stats) => stats.bytes_received)],
      ["Messages out", eachSecond(rate)(this.#stats.latest(sent)), flow((stats) => stats.bytes_sent)],
      ["Waiting", count(waiting(backlog)), `${bytes(backlog.bytes)} for ${counted(stats.readers_behind, "reader")}`],
      ["Dead letters", count(stats.dead_letters), stats.dead_letters ? html("a", { href: "#dead-letters" }, "Replay or purge") : "None given up"],
      disk ? ["Disk", bytes(disk.used_bytes), meter, disk.full ? "full" : `${bytes(disk.room_bytes)} free`] : ["Disk", "none", "Nothing survives a restart"],
    ];
    const holder = find("tiles", HTMLElement);
    tiles.forEach(([label, value, ...detail], index) => {
      const tile = holder.children[index] ?? holder.appendChild(html("div", { class: "card" }));
      update(tile, html("dt", {}, label), html("dd", { class: "figure" }, value), html("dd", { class: "note" }, ...detail));
    });
  }
}

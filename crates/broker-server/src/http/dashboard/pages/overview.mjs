// The first page: how the broker is doing, and who is falling behind.

import { address, parameter, remember } from "../address.mjs";
import { read, waiting } from "../api.mjs";
import { find, html, link, note, stacked, untrusted, untrustedIfAny, update } from "../dom.mjs";
import { bytes, capitalised, count, duration, eachSecond, latency, rate } from "../format.mjs";
import { backlogDetail, bridgeState, dispatcherState, gauge, readerAddress, waitingCount } from "../parts/cells.mjs";
import { Chart, sparkline } from "../parts/chart.mjs";
import { Table } from "../parts/table.mjs";
import { poll } from "../poll.mjs";
import { BacklogHistory, percentile, perSecond, readerKey, StatsHistory } from "../readings.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Connectors } from "../health.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Trend } from "../readings.mjs" */
/** @import { Backlog, Page, Reader, Stats } from "../types.mjs" */

/**
 * @typedef {Reader & { trend: Trend }} Traced
 * @typedef {{ kind: string, name: string, state: HTMLElement, backlog: Backlog, detail: string }} Connector
 * @typedef {{ what: string, total: number, perSecond: number | null }} Loss
 */

const BACKLOGS_SHOWN = 8;
const CONNECTORS_SHOWN = 8;

const received = perSecond((stats) => stats.publishes_received + stats.posts_stored);
const sent = perSecond((stats) => stats.publishes_sent + stats.messages_dispatched);

/** @type {(reader: Traced) => HTMLElement} Until the page has enough readings, it uses the broker's `growing`. */
function trend({ backlog, trend: { perSecond, points } }) {
  const direction = perSecond ?? Number(backlog.growing);
  const [tone, words] = direction > 0 ? ["warn", "▲ growing"] : direction < 0 ? ["good", "▼ draining"] : ["idle", "not growing"];
  return html("span", { class: `trend ${tone}` }, sparkline(points), perSecond ? `${words} ${rate(Math.abs(perSecond))}/s` : words);
}

/** @type {Layout<Traced>} */
const BACKLOGS = {
  key: readerKey,
  empty: "No message is waiting.",
  columns: [
    ["Reader", "name", (reader) => stacked(link(readerAddress(reader), untrusted(reader.name)), untrustedIfAny(reader.topic))],
    ["Kind", "text", ({ kind, online }) => (online === null ? kind : [`${kind}, `, html("span", { class: online ? "good" : "idle" }, online ? "online" : "away")])],
    ["Last minute", "text", trend],
    ["Messages", "number", ({ backlog }) => stacked(count(waiting(backlog)), backlog.inflight ? `${count(backlog.inflight)} in flight` : null)],
    ["Size", "number", ({ backlog }) => bytes(backlog.messages ? backlog.bytes : null)],
    ["Oldest", "number", ({ backlog }) => duration(backlog.oldest_age_seconds)],
  ],
};

/** @type {Layout<Connector>} */
const CONNECTORS = {
  key: ({ kind, name }) => `${kind} ${name}`,
  empty: "There are none.",
  columns: [
    ["Name", "name", (connector) => link(readerAddress(connector), untrusted(connector.name))],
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

/** @type {() => Promise<Reader[]>} The largest backlogs in order, and then the other fastest growing. */
async function readBacklogs() {
  /** @type {Page<Reader>[]} */
  const pages = [await read("backlogs"), await read("backlogs", { order: "growth" })];
  return [...new Map(pages.flatMap(({ items }) => items).map((reader) => [readerKey(reader), reader])).values()];
}

export class Overview {
  #stats = new StatsHistory();
  #backlogs = new BacklogHistory();
  /** @type {Traced[]} */
  #readers = [];
  #reading = new AbortController();
  #rates = new Chart(find("rates", HTMLElement), rate, 2);
  #latency = new Chart(find("latency", HTMLElement), latency, 0.001);
  #backlogTable = new Table(find("backlogs", HTMLElement), BACKLOGS);
  #connectorTable = new Table(find("connectors", HTMLElement), CONNECTORS);
  #lossTable = new Table(find("losses", HTMLElement), LOSSES);

  constructor() {
    const [bySize, byGrowth] = ["by-size", "by-growth"].map((id) => find(id, HTMLInputElement));
    const followAddress = () => {
      (parameter("order") === "growth" ? byGrowth : bySize).checked = true;
      this.#showBacklogs();
    };
    find("order", HTMLElement).addEventListener("change", () => {
      remember({ order: byGrowth.checked ? "growth" : null });
      this.#showBacklogs();
    });
    addEventListener("hashchange", followAddress);
    followAddress();
  }

  /** Tracks the backlogs from now on, whichever page is shown. @type {() => void} */
  start() {
    this.#reading = new AbortController();
    poll({ signal: this.#reading.signal, fault: find("backlogs-fault", HTMLElement) }, readBacklogs, (readers) => {
      this.#readers = this.#backlogs.add(Date.now(), readers);
      this.#showBacklogs();
    });
  }

  /** @type {(stats: Stats, connectors: Connectors) => void} */
  record(stats, connectors) {
    const history = this.#stats;
    history.add(Date.now(), stats);
    this.#showTiles(stats, connectors);
    this.#showConnectors(connectors);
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

  /** Lists the failing ones first. @type {(connectors: Connectors) => void} */
  #showConnectors({ bridges, dispatchers }) {
    /** @type {Connector[]} */
    const connectors = [
      ...bridges.map((bridge) => ({
        kind: "bridge",
        name: bridge.name,
        state: bridgeState(bridge),
        backlog: bridge.backlog,
        detail: `${count(bridge.messages_sent)} in ${bytes(bridge.link_bytes_sent)}`,
      })),
      ...dispatchers.map((dispatcher) => ({
        kind: "dispatcher",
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
    this.#reading.abort();
    this.#readers = this.#backlogs.add(Date.now(), []);
    this.#showBacklogs();
    this.#connectorTable.show([]);
    this.recordGap();
  }

  /** @type {() => void} */
  #showBacklogs() {
    const growth = (/** @type {Traced} */ reader) => reader.trend.perSecond || (reader.backlog.growing ? Number.MIN_VALUE : 0);
    const isByGrowth = find("by-growth", HTMLInputElement).checked;
    const readers = isByGrowth ? this.#readers.toSorted((a, b) => growth(b) - growth(a)) : this.#readers;
    this.#backlogTable.show(readers.slice(0, BACKLOGS_SHOWN));
  }

  /** @type {(stats: Stats, connectors: Connectors) => void} */
  #showTiles(stats, { bridges }) {
    const { backlog, disk } = stats;
    const latest = (/** @type {(stats: Stats) => number} */ counter) => this.#stats.latest(perSecond(counter));
    /** @type {(mqttBytes: number | null, others: number | null, verb: string) => string} */
    const flow = (mqttBytes, others, verb) => (others ? `${rate(others)}/s ${verb}` : eachSecond(bytes)(mqttBytes));
    // The broker counts each lane of a bridge as a client, even while its link is down.
    const lanes = (/** @type {boolean} */ isRemoved) => bridges.filter(({ state }) => (state === "removed") === isRemoved).flatMap(({ lanes }) => lanes).length;
    const [online, away] = [stats.clients_connected - lanes(false), stats.clients_disconnected - lanes(true)];
    const meter = gauge(disk?.full ? 1 : (disk?.used_percent ?? 0) / 100, "Share of the store in use");
    /** @type {[label: string, value: string, ...detail: Content[]][]} */
    const tiles = [
      ["Clients", count(Math.max(0, online)), `and ${count(Math.max(0, away))} away`],
      ["Messages in", eachSecond(rate)(this.#stats.latest(received)), flow(latest((stats) => stats.bytes_received), latest((stats) => stats.posts_stored), "posted")],
      ["Messages out", eachSecond(rate)(this.#stats.latest(sent)), flow(latest((stats) => stats.bytes_sent), latest((stats) => stats.messages_dispatched), "dispatched")],
      ["Waiting", count(waiting(backlog)), backlogDetail(backlog) ?? "No reader is behind"],
      ["Dead letters", count(stats.dead_letters), stats.dead_letters ? link(address("dead-letters"), "Replay or purge") : "None given up"],
      disk ? ["Disk", bytes(disk.used_bytes), meter, disk.full ? "full" : `${bytes(disk.room_bytes)} free`] : ["Disk", "none", "Nothing survives a restart"],
    ];
    const holder = find("tiles", HTMLElement);
    tiles.forEach(([label, value, ...detail], index) => {
      const tile = holder.children[index] ?? holder.appendChild(html("div", { class: "card" }));
      update(tile, html("dt", {}, label), html("dd", { class: "figure" }, value), html("dd", { class: "note" }, ...detail));
    });
  }
}

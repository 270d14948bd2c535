// One topic: its last message, a chart of its numbers, its earlier messages, and a form to publish on it.
// Where no history keeps the topic, the chart and the list are made from what this page sees.

import { address } from "../address.mjs";
import { ask, read, shortened, unlessAbsent } from "../api.mjs";
import { card, faultLine, html, link, note, stacked } from "../dom.mjs";
import { count, counted, duration, eachSecond, moment, rate } from "../format.mjs";
import { readNewest, readSeries } from "../kept.mjs";
import { detailsCard } from "../parts/details.mjs";
import { HistoryCard } from "../parts/history.mjs";
import { payloadButton, propertyFacts, sender } from "../parts/message.mjs";
import { NumberChart } from "../parts/numbers.mjs";
import { PayloadView } from "../parts/payload.mjs";
import { Table } from "../parts/table.mjs";
import { poll } from "../poll.mjs";
import { publishForm } from "./publish.mjs";

/** @import { Series } from "../kept.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { Shown } from "../parts/message.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { LastMessage, Message, TopicStatus, WholeRetained } from "../types.mjs" */

/**
 * @typedef {LastMessage & { topic: string, at: number, number: number }} Seen
 * @typedef {{ status: TopicStatus | null, kept: Message | undefined, last: Shown | undefined }} Latest `kept` is the newest in the histories.
 */

/** What the page has seen is forgotten past this many values, or this many characters of them. */
const [MOST_SEEN, MOST_SEEN_CHARACTERS] = [3600, 16 << 20];
const SEEN_LISTED = 10;

/** @type {Layout<Seen>} */
const SEEN = {
  empty: "None yet.",
  key: ({ at, number }) => `${at} ${number}`,
  columns: [
    ["Time", "time", ({ at }) => moment(at)],
    ["Payload", "payload", (message) => payloadButton(message)],
  ],
};

/** @type {(topic: string) => Promise<TopicStatus | null>} */
async function readStatus(topic) {
  if (shortened(topic) === topic) return read("topics/value", { topic }).catch(unlessAbsent);
  /** @type {{ items: TopicStatus[] }} */
  const { items } = await read("topics", { search: shortened(topic) });
  return items.find((status) => status.topic === topic) ?? null;
}

/**
 * The broker notes only the start of a last message's payload. Its properties, its sender and the rest come from a stored copy, if there is one.
 * @type {(topic: string, before: Latest | undefined) => Promise<Latest | null>}
 */
async function readLatest(topic, before) {
  const status = await readStatus(topic);
  const kept = shortened(topic) === topic ? await readNewest(topic, before?.kept) : undefined;
  if (!status?.last) return status || kept ? { status, kept, last: kept } : null;
  const noted = status.last;
  const isNoted = (/** @type {Shown} */ { payload, payload_bytes }) => payload_bytes === noted.payload_bytes && payload.startsWith(noted.payload.slice(0, noted.cut ? -4 : undefined));
  // On a busy topic the two readings are of different messages, and either will do.
  const isBusy = before !== undefined && kept !== before.kept;
  if (kept && (isBusy || isNoted(kept) || (kept.time ?? "") > (noted.time ?? ""))) return { status, kept, last: kept };
  /** @type {WholeRetained | null} */
  const retained = status.retained ? await ask("retained/read", { topic }).catch(unlessAbsent) : null;
  return { status, kept, last: { topic, ...noted, ...(retained && isNoted(retained) && retained) } };
}

/** @type {Details<Latest>["facts"]} */
function facts({ status, last }) {
  const age = (/** @type {string} */ time) => `${duration(Math.max(0, Date.now() - Date.parse(time)) / 1000)} ago${status?.last?.sampled ? ", or later" : ""}`;
  return [
    ["Last message", last?.time ? stacked(moment(last.time), age(last.time)) : note("at an unknown time")],
    ["From", last ? sender(last) : null],
    ["Rate", eachSecond(rate)(status ? status.messages_per_second : 0)],
    ["Messages seen", count(status?.messages ?? 0)],
    ["QoS", count(last?.qos)],
    ["Retained", status?.retained ? link(address("retained-message", { topic: status.topic }), "yes") : "no"],
    ...propertyFacts(last?.properties),
  ];
}

/** The values that the page has seen, for a topic that no history keeps. */
class Recorder {
  /** @type {Seen[]} */
  seen = [];
  element = card("Recent values", [], html("p", {}, note("As this page has seen them, once a second. To keep every message, add a [[history]] to the settings.")));
  #table = new Table(this.element, SEEN);

  /** @type {(status: TopicStatus | null | undefined) => void} */
  add(status) {
    const [at, previous] = [Date.parse(status?.last?.time ?? ""), this.seen.at(-1)];
    if (status?.last && !Number.isNaN(at) && previous?.number !== status.messages) this.seen.push({ ...status.last, topic: status.topic, at, number: status.messages });
    while (this.seen.length > MOST_SEEN || this.seen.reduce((sum, { payload }) => sum + payload.length, 0) > MOST_SEEN_CHARACTERS) this.seen.shift();
    this.#table.show(this.seen.slice(-SEEN_LISTED).reverse());
  }
}

/** @type {(pane: HTMLElement, topic: string, signal: AbortSignal) => void} */
export function showTopic(pane, topic, signal) {
  const [chart, recorder] = [new NumberChart(), new Recorder()];
  const view = new PayloadView((path) => chart.choose(path));
  /** @type {Latest | undefined} */
  let latest;
  /** Whether a history keeps the topic, once that is known. @type {boolean | undefined} */
  let isKept;
  /** @type {Series | undefined} */
  let series;

  /** @type {() => void} */
  function showSeen() {
    const whole = recorder.seen.filter(({ encoding, cut }) => encoding !== "base64" && !cut);
    if (isKept === false) chart.show(whole, "Live, from when this page was opened.");
  }

  /** @type {(kept: boolean) => void} */
  function setKept(kept) {
    if (kept === isKept) return;
    [isKept, series] = [kept, undefined];
    [history.element.hidden, recorder.element.hidden] = [!kept, kept];
    chart.plot.zoom = kept ? (start, end) => history.range.zoomTo(start, end) : undefined;
    showSeen();
    void readChart();
  }

  /** @type {() => void} */
  function moved() {
    series = undefined;
    void readChart();
  }

  const history = new HistoryCard({ filter: topic, seen: setKept, moved }, signal);
  history.element.hidden = recorder.element.hidden = true;
  const fault = chart.element.appendChild(faultLine());
  const readChart = poll({ signal, fault }, async () => (isKept ? readSeries(topic, history.range, series) : undefined), (found) => {
    if (!found) return;
    // A range that moves with the clock is measured from its newest message, since this browser's clock may be wrong.
    const start = (found.samples.at(-1)?.at ?? 0) - history.range.lengthMs();
    series = { samples: found.samples.filter(({ at }) => at >= start), isCut: found.isCut && !(found.samples[0]?.at < start) };
    chart.show(series.samples, `${series.isCut ? "Only the newest " : ""}${counted(series.samples.length, "message")} of the range below. Drag across the chart to zoom in.`);
  });
  if (shortened(topic) !== topic) setKept(false);

  /** @type {Details<Latest>} */
  const details = {
    kind: "Topic",
    name: topic,
    absent: "No message has been seen on it since the broker started, and none is stored.",
    read: () => readLatest(topic, latest),
    facts,
    more: [view.element],
    inBackground: true,
    seen(found) {
      latest = found ?? undefined;
      if (found?.last) view.show(found.last);
      recorder.add(found?.status);
      showSeen();
    },
  };
  const form = card("Publish on this topic", [], publishForm(topic, () => latest?.last));
  pane.append(detailsCard(details, signal), chart.element, history.element, recorder.element, form);
}

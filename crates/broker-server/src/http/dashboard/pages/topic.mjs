// One topic: its last message, a chart of its numbers, its earlier messages, and a form to publish on it.

import { address } from "../address.mjs";
import { read, shortened, unlessAbsent } from "../api.mjs";
import { card, html, link, note, stacked } from "../dom.mjs";
import { count, duration, eachSecond, moment, rate } from "../format.mjs";
import { detailsCard } from "../parts/details.mjs";
import { payloadButton } from "../parts/message.mjs";
import { NumberChart } from "../parts/numbers.mjs";
import { PayloadView } from "../parts/payload.mjs";
import { Table } from "../parts/table.mjs";
import { publishForm } from "./publish.mjs";

/** @import { Details } from "../parts/details.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { LastMessage, TopicStatus } from "../types.mjs" */

/** @typedef {LastMessage & { topic: string, at: number, number: number }} Seen */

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

/** @type {(status: TopicStatus) => ReturnType<Details<TopicStatus>["facts"]>} */
function facts({ topic, last, messages, messages_per_second, retained }) {
  const age = (/** @type {string} */ time) => `${duration(Math.max(0, Date.now() - Date.parse(time)) / 1000)} ago${last?.sampled ? ", or later" : ""}`;
  return [
    ["Last message", last?.time ? stacked(moment(last.time), age(last.time)) : note("before the broker started")],
    ["Rate", eachSecond(rate)(messages_per_second)],
    ["Messages seen", count(messages)],
    ["QoS", count(last?.qos)],
    ["Retained", retained ? link(address("retained-message", { topic }), "yes") : "no"],
  ];
}

/** @type {(topic: string) => Promise<TopicStatus | null>} */
async function readStatus(topic) {
  if (shortened(topic) === topic) return read("topics/value", { topic }).catch(unlessAbsent);
  /** @type {{ items: TopicStatus[] }} */
  const { items } = await read("topics", { search: shortened(topic) });
  return items.find((status) => status.topic === topic) ?? null;
}

/** @type {(pane: HTMLElement, topic: string, signal: AbortSignal) => void} */
export function showTopic(pane, topic, signal) {
  const chart = new NumberChart();
  const view = new PayloadView((path) => chart.choose(path));
  const recent = card("Recent values", [], html("p", {}, note("As this page has seen them, once a second. To keep every message, add a [[history]] to the settings.")));
  const table = new Table(recent, SEEN);
  /** @type {Seen[]} */
  const seen = [];
  /** @type {LastMessage | undefined} */
  let last;

  /** @type {(status: TopicStatus | null) => void} */
  function record(status) {
    if (!status?.last) return table.show([]);
    view.show((last = status.last));
    const [at, number] = [Date.parse(status.last.time ?? ""), status.messages];
    if (Number.isNaN(at) || (seen.at(-1)?.at === at && seen.at(-1)?.number === number)) return table.show(seen.slice(-SEEN_LISTED).reverse());
    seen.push({ ...status.last, topic, at, number });
    while (seen.length > MOST_SEEN || seen.reduce((sum, { payload }) => sum + payload.length, 0) > MOST_SEEN_CHARACTERS) seen.shift();
    table.show(seen.slice(-SEEN_LISTED).reverse());
    chart.show(seen.filter(({ encoding, cut }) => encoding !== "base64" && !cut), "Live, from when this page was opened.");
  }

  /** @type {Details<TopicStatus>} */
  const details = {
    kind: "Topic",
    name: topic,
    absent: "No message has been seen on it since the broker started, and none is retained.",
    read: () => readStatus(topic),
    facts,
    more: [view.element],
    seen: record,
    inBackground: true,
  };
  pane.append(detailsCard(details, signal), chart.element, recent, card("Publish on this topic", [], publishForm(topic, () => last)));
}

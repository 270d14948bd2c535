// What the histories keep: the messages of any filter, and the state of each history.

import { address, parameter, remember } from "../address.mjs";
import { read } from "../api.mjs";
import { card, html, link, note, stacked, state, textBox, untrusted } from "../dom.mjs";
import { bytes, count, duration, moment } from "../format.mjs";
import { HistoryCard } from "../parts/history.mjs";
import { Pager } from "../parts/pager.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { History } from "../types.mjs" */

/** @type {Layout<History>} */
const HISTORIES = {
  empty: "There are none. Add a [[history]] to the settings to keep messages, and to read them here.",
  key: ({ filters }) => JSON.stringify(filters),
  columns: [
    ["Filters", "name", ({ filters }) => filters.map((filter) => html("div", {}, link(address("history", { filter }), untrusted(filter))))],
    ["State", "text", ({ configured }) => (configured ? state("good", "recording") : state("idle", "removed"))],
    ["Keeps", "text", ({ keep_seconds, max_bytes }) => stacked(keep_seconds === null ? "any age" : duration(keep_seconds), max_bytes === null ? null : `${bytes(max_bytes)} at most`)],
    ["Messages", "number", (history) => count(history.messages)],
    ["Size", "number", (history) => bytes(history.bytes)],
    ["Oldest", "number", ({ oldest }) => (oldest ? moment(oldest) : note("none"))],
  ],
};

/** @type {Page} */
export function historyPage(root, signal) {
  const filter = textBox("Topic or filter, such as site/#", parameter("filter"), "search");
  const [messages, histories] = [new HistoryCard({ filter }, signal), card("What is kept", [])];
  filter.addEventListener("input", () => {
    remember({ filter: filter.value || null });
    messages.restart();
  });
  root.append(messages.element, histories);
  new Pager(histories, HISTORIES, { read: () => read("histories"), name: "histories" }, signal);
}

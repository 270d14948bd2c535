// The card that lists what the histories keep of a filter, within a range of time, and exports it.

import { address, parameter, remember, topicAddress } from "../address.mjs";
import { read, url } from "../api.mjs";
import { card, html, link, note, select, untrusted, update } from "../dom.mjs";
import { capitalised, coverageNote, moment } from "../format.mjs";
import { readWhole } from "../kept.mjs";
import { payloadButton, PREVIEW_BYTES, sender } from "./message.mjs";
import { Pager } from "./pager.mjs";
import { Range } from "./range.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Message, MessagePage } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/** @type {(withTopic: boolean) => Layout<Message>} */
function layout(withTopic) {
  /** @type {Layout<Message>["columns"]} */
  const topic = [["Topic", "name", ({ topic }) => link(topicAddress(topic), untrusted(topic))]];
  const href = (/** @type {Message} */ { topic, offset }) => address("history", { filter: topic, from: offset, to: offset });
  return {
    empty: "No message is kept from that time.",
    key: ({ offset }) => String(offset),
    columns: [
      ["Time", "time", ({ time }) => (time ? moment(time) : "")],
      ...(withTopic ? topic : []),
      ["Payload", "payload", (message) => payloadButton(message, { readWhole: () => readWhole(message), href: href(message) })],
      ["From", "time", (message) => sender(message)?.[0] ?? ""],
    ],
  };
}

export class HistoryCard {
  #filter;
  #order = select("Order", [["newest", "Newest first"], ["oldest", "Oldest first"]], parameter("order"));
  #remark = note();
  #exports = html("span", { class: "controls", hidden: "" });
  #pager;

  /**
   * @param {object} options
   * @param {string | HTMLInputElement} options.filter One topic, or the box that a filter is typed in.
   * @param {(isKept: boolean) => void} [options.seen] Is told whether any history keeps the filter.
   * @param {() => void} [options.moved] Is told when the range changes.
   * @param {AbortSignal} signal
   */
  constructor({ filter, seen, moved }, signal) {
    const isOneTopic = typeof filter === "string";
    this.#filter = () => (isOneTopic ? filter : filter.value || "#");
    this.range = new Range(() => {
      this.restart();
      moved?.();
    });
    const choices = html("div", { class: "controls query" }, ...(isOneTopic ? [] : [filter]), this.range.element, this.#order);
    this.element = card("History", [this.#exports], choices, html("p", {}, this.#remark));
    /** @type {(cursor: string | null, limit: number) => Promise<MessagePage>} */
    const readPage = (cursor, limit) => read("messages", { ...this.#query(), order: this.#order.value, cursor, limit, max_payload_bytes: PREVIEW_BYTES });
    /** @type {(pages: MessagePage[]) => void} */
    const showCoverage = (pages) => {
      const { coverage } = pages[0];
      const gaps = pages.flatMap(({ gap }) => (gap ? [`${capitalised(gap)}.`] : []));
      update(this.#remark, [coverageNote(coverage), ...gaps].join(" "));
      this.#exports.hidden = coverage.kind === "nothing";
      seen?.(coverage.kind !== "nothing");
    };
    this.#pager = new Pager(this.element, layout(!isOneTopic), { read: readPage, seen: showCoverage, name: "page", pageItems: isOneTopic ? 10 : 25 }, signal);
    this.#order.addEventListener("change", () => {
      remember({ order: this.#order.value });
      this.restart();
    });
    this.#showExports();
  }

  /** Starts the list again, after its filter has changed. @type {() => void} */
  restart() {
    this.#showExports();
    this.#pager.restart();
  }

  /** @type {() => { filter: string, from: string, to: string | null }} */
  #query() {
    return { filter: this.#filter(), from: this.range.from, to: this.range.to };
  }

  /** @type {() => void} */
  #showExports() {
    /** @type {(format: string, words: string) => Content} */
    const download = (format, words) => html("a", { class: "button", href: url("messages/export", { ...this.#query(), format }), download: "" }, words);
    update(this.#exports, download("csv", "Export CSV"), download("jsonl", "Export JSON"));
  }
}

// Shows a list a page at a time, and keeps that page up to date and in the address.

import { parameter, remember } from "../address.mjs";
import { button, faultLine, html, note, update } from "../dom.mjs";
import { count } from "../format.mjs";
import { poll } from "../poll.mjs";
import { Table } from "./table.mjs";

/** @import { Page } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/**
 * @template Item
 * @template {Page<Item>} [Reply=Page<Item>]
 * @typedef {object} Source
 * @property {(from: string | null, limit: number) => Promise<Reply>} read If a reply has a `total`, `from` counts the items before it.
 * @property {(replies: Reply[]) => void} [seen] Is given the replies that make up the page that is shown.
 * @property {string} [name] Of the address's parameter for the page, where a view has several lists.
 * @property {number} [pageItems]
 * @property {() => string | undefined} [empty] Replaces the layout's text for an empty list.
 */

const PAGE_ITEMS = 25;
/** A reply may be short before the end of its list. After this many requests, a short page is shown. */
const MAX_REQUESTS = 20;

/**
 * @template Item
 * @template {Page<Item>} Reply
 */
export class Pager {
  #source;
  #name;
  #pageItems;
  #table;
  #place = note();
  #previous = button("Previous", () => this.#turnBack());
  #nextButton = button("Next", () => this.#turnOn());
  #paging = html("nav", { class: "paging", "aria-label": "Paging", hidden: "" }, this.#place, this.#previous, this.#nextButton);
  /** Where the earlier pages start, as far as they were seen. @type {(string | null)[]} */
  #earlier = [];
  /** @type {string | null} */
  #from;
  /** @type {string | null} */
  #next = null;
  #isCounted = false;

  /**
   * @param {HTMLElement} parent
   * @param {Layout<Item>} layout
   * @param {Source<Item, Reply>} source
   * @param {AbortSignal} signal
   */
  constructor(parent, layout, source, signal) {
    this.#source = source;
    this.#name = source.name ?? "from";
    this.#pageItems = source.pageItems ?? PAGE_ITEMS;
    this.#from = parameter(this.#name);
    const fault = parent.appendChild(faultLine());
    /** Reads the page at once. */
    this.refresh = poll({ signal, fault }, () => this.#gather(), (replies) => this.#show(replies));
    this.#table = new Table(parent, layout, this.refresh);
    parent.append(this.#paging);
  }

  /** Goes to the first page, as after a new search. @type {() => void} */
  restart() {
    this.#earlier = [];
    this.#turnTo(null);
  }

  /** @type {() => void} */
  #turnOn() {
    if (this.#next === null) return;
    this.#earlier.push(this.#from);
    this.#turnTo(this.#next);
  }

  /** @type {() => void} */
  #turnBack() {
    if (this.#from === null) return;
    const before = Number(this.#from) - this.#pageItems;
    this.#turnTo(this.#earlier.pop() ?? (this.#isCounted && before > 0 ? String(before) : null));
  }

  /** @type {(from: string | null) => void} */
  #turnTo(from) {
    [this.#from, this.#next] = [from, null];
    remember({ [this.#name]: from });
    void this.refresh();
  }

  /** @type {() => Promise<Reply[]>} */
  async #gather() {
    /** @type {Reply[]} */
    const replies = [];
    let [from, wanted] = [this.#from, this.#pageItems];
    do {
      const reply = await this.#source.read(from, wanted);
      replies.push(reply);
      [from, wanted] = [reply.next === null ? null : String(reply.next), wanted - reply.items.length];
    } while (from !== null && wanted > 0 && replies.length < MAX_REQUESTS);
    return replies;
  }

  /** @type {(replies: Reply[]) => void} */
  #show(replies) {
    const [items, { next, total }] = [replies.flatMap(({ items }) => items), replies[replies.length - 1]];
    this.#source.seen?.(replies);
    if (items.length === 0 && next === null && this.#from !== null) return this.#turnTo(this.#earlier.pop() ?? null);
    [this.#next, this.#isCounted] = [next === null ? null : String(next), total !== undefined];
    this.#table.show(items, next === null ? this.#source.empty?.() : "Nothing so far. The next page looks further.");
    const [before, isWhole] = [Number(this.#from), this.#from === null && next === null];
    const range = isWhole ? `${count(total)} in all` : `${count(before + 1)} to ${count(before + items.length)} of ${count(total)}`;
    update(this.#place, ...(total ? [range] : []));
    // Not `disabled`, which would take the focus from the button that was just pressed.
    this.#previous.ariaDisabled = String(this.#from === null);
    this.#nextButton.ariaDisabled = String(next === null);
    this.#previous.hidden = this.#nextButton.hidden = isWhole;
    this.#paging.hidden = isWhole && !total;
  }
}

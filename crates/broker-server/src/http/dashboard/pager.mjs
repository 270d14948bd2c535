// Shows one of the lists, a page at a time.

import { explain, needsSignIn, read } from "./api.mjs";
import { perform } from "./dialog.mjs";
import { find, update } from "./dom.mjs";
import { capitalised } from "./format.mjs";
import { Table } from "./table.mjs";

/** @import { Page, Stats } from "./api.mjs" */
/** @import { List } from "./lists.mjs" */

const PAGE_ITEMS = 25;
/** A prefix search may find few items in each reply. After this many requests, a short page is shown. */
const MAX_REQUESTS = 20;

const [title, fault, container] = ["list-title", "list-fault", "list-table"].map((id) => find(id, HTMLElement));
const [previous, next] = ["previous", "next"].map((id) => find(id, HTMLButtonElement));
const paging = find("paging", HTMLElement);
const filter = find("filter", HTMLInputElement);

export class Pager {
  #list;
  #table;
  /** Where each page starts, from the second to the one that is shown. @type {string[]} */
  #starts = [];
  /** @type {string | null} */
  #next = null;
  /** @type {number | undefined} */
  #revision;
  /** Counts loads, so that a slow answer never replaces a later one. */
  #loads = 0;
  #isLoading = false;
  #listeners = new AbortController();

  /**
   * @param {List<unknown>} list
   * @param {string} prefix
   */
  constructor(list, prefix) {
    this.#list = list;
    this.#table = new Table(container, list, async (action) => {
      if (!(await perform(action))) return;
      await this.#load();
      // The row that had the focus may be gone.
      if (document.activeElement === document.body) title.focus({ preventScroll: true });
    });
    update(title, list.title);
    paging.hidden = true;
    filter.hidden = !list.prefixOf;
    filter.ariaLabel = filter.placeholder = `${list.prefixOf} starts with`;
    filter.value = list.prefixOf ? prefix : "";

    const { signal } = this.#listeners;
    filter.addEventListener("input", () => this.#turnTo([]), { signal });
    previous.addEventListener("click", () => this.#turnTo(this.#starts.slice(0, -1)), { signal });
    next.addEventListener("click", () => this.#next === null || this.#turnTo([...this.#starts, this.#next]), { signal });
    void this.#load();
  }

  /** @type {(stats: Stats) => void} */
  refresh(stats) {
    const revision = this.#list.revision?.(stats);
    if (this.#isLoading || (revision !== undefined && revision === this.#revision)) return;
    this.#revision = revision;
    void this.#load();
  }

  /** @type {() => void} */
  close() {
    this.#loads += 1;
    this.#listeners.abort();
    update(container);
    update(fault);
  }

  /** @type {(starts: string[]) => void} */
  #turnTo(starts) {
    [this.#starts, this.#next] = [starts, null];
    void this.#load();
  }

  /** @type {() => Promise<void>} */
  async #load() {
    if (this.#listeners.signal.aborted) return;
    const load = (this.#loads += 1);
    this.#isLoading = true;
    try {
      const page = await this.#gather();
      if (load === this.#loads) this.#show(page);
    } catch (error) {
      this.#revision = undefined;
      if (load === this.#loads && !needsSignIn(error)) update(fault, `${capitalised(explain(error))}.`);
    } finally {
      if (load === this.#loads) this.#isLoading = false;
    }
  }

  /** @type {() => Promise<{ items: unknown[], next: string | null }>} */
  async #gather() {
    const prefix = filter.value;
    /** @type {unknown[]} */
    const items = [];
    let from = this.#starts.at(-1) ?? null;
    for (let requests = 0; requests < MAX_REQUESTS && items.length < PAGE_ITEMS; requests += 1) {
      const query = { limit: String(PAGE_ITEMS - items.length), ...(from !== null && { from }), ...(prefix && { prefix }) };
      /** @type {Page<unknown>} */
      const page = await read(this.#list.route, query);
      items.push(...page.items);
      from = page.next === null ? null : String(page.next);
      if (from === null) break;
    }
    return { items, next: from };
  }

  /** @type {(page: { items: unknown[], next: string | null }) => void} */
  #show(page) {
    if (page.items.length === 0 && page.next === null && this.#starts.length > 0) {
      return this.#turnTo(this.#starts.slice(0, -1));
    }
    this.#next = page.next;
    const unmatched = page.next === null ? "Nothing starts with that." : "Nothing so far. The next page searches on.";
    this.#table.show(page.items, filter.value ? unmatched : undefined);
    update(fault);
    update(find("page-number", HTMLElement), `Page ${this.#starts.length + 1}`);
    // Not `disabled`, which would take the focus from the button that was just pressed.
    previous.ariaDisabled = String(this.#starts.length === 0);
    next.ariaDisabled = String(page.next === null);
    paging.hidden = this.#starts.length === 0 && page.next === null;
  }
}

// A table that is refreshed in place: a row keeps its elements for as long as its item is listed.

import { html, update } from "../dom.mjs";
import { showActions } from "./dialog.mjs";

/** @import { Action } from "./dialog.mjs" */
/** @import { Content } from "../dom.mjs" */

/**
 * @template Item
 * @typedef {object} Layout
 * @property {(item: Item) => string} key
 * @property {[heading: string, style: "name" | "text" | "payload" | "number" | "time", cell: (item: Item) => Content | Content[]][]} columns
 * @property {(item: Item) => Action[]} [actions]
 * @property {string} empty The text to show when there are no rows.
 */

/** @template Item */
export class Table {
  #layout;
  #changed;
  #body = html("tbody");
  #table;
  #empty = html("p", { class: "empty", hidden: "" });
  /** @type {Map<string, { row: HTMLElement, item: Item }>} */
  #rows = new Map();

  /**
   * @param {HTMLElement} parent
   * @param {Layout<Item>} layout
   * @param {() => unknown} [changed] Is called after an action.
   */
  constructor(parent, layout, changed = () => {}) {
    this.#layout = layout;
    this.#changed = changed;
    const headings = layout.columns.map(([heading, style]) => html("th", { scope: "col", class: style }, heading));
    if (layout.actions) headings.push(html("th", { scope: "col", "aria-label": "Actions" }));
    this.#table = html("table", { hidden: "" }, html("thead", {}, html("tr", {}, ...headings)), this.#body);
    parent.append(this.#table, this.#empty);
  }

  /** @type {(items: Item[], empty?: string) => void} */
  show(items, empty = this.#layout.empty) {
    /** Items may be alike in everything, as two events in one millisecond are. @type {Map<string, number>} */
    const repeats = new Map();
    const rows = new Map(
      items.map((item) => {
        const name = this.#layout.key(item);
        const key = `${repeats.set(name, (repeats.get(name) ?? 0) + 1).get(name)} ${name}`;
        return [key, { item, row: this.#rows.get(key)?.row ?? this.#newRow() }];
      }),
    );
    for (const [key, { row }] of this.#rows) if (!rows.has(key)) row.remove();
    this.#rows = rows;
    for (const [index, { row, item }] of [...rows.values()].entries()) {
      this.#fill(row, item);
      // Moving a row takes the focus from it, so only one that is out of place is moved.
      if (this.#body.children[index] !== row) this.#body.insertBefore(row, this.#body.children[index] ?? null);
    }
    this.#table.hidden = rows.size === 0;
    this.#empty.hidden = rows.size > 0;
    update(this.#empty, empty);
  }

  /** @type {() => HTMLElement} */
  #newRow() {
    const cells = this.#layout.columns.map(([heading, style]) => html("td", { class: style, "data-heading": heading }));
    return html("tr", {}, ...cells, ...(this.#layout.actions ? [html("td", { class: "actions" })] : []));
  }

  /** @type {(row: HTMLElement, item: Item) => void} */
  #fill(row, item) {
    const { columns, actions } = this.#layout;
    columns.forEach(([, , cell], index) => update(row.children[index], ...[cell(item)].flat()));
    if (actions) showActions(row.children[columns.length], actions(item), this.#changed);
  }
}

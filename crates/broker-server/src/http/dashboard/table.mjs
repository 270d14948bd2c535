// A table that is refreshed in place: a row keeps its elements for as long as its item is listed.

import { html, update } from "./dom.mjs";

/** @import { Action } from "./dialog.mjs" */
/** @import { Content } from "./dom.mjs" */

/**
 * @template Item
 * @typedef {object} Layout
 * @property {(item: Item) => string} key
 * @property {[heading: string, style: "name" | "text" | "number", cell: (item: Item) => Content | Content[]][]} columns
 * @property {(item: Item) => Action[]} [actions]
 * @property {string} empty The text to show when there are no rows.
 */

/** @template Item */
export class Table {
  #layout;
  #perform;
  #body = html("tbody");
  #table;
  #empty = html("p", { class: "empty", hidden: "" });
  /** @type {Map<string, { row: HTMLElement, item: Item }>} */
  #rows = new Map();

  /**
   * @param {HTMLElement} parent
   * @param {Layout<Item>} layout
   * @param {(action: Action) => void} [perform]
   */
  constructor(parent, layout, perform) {
    this.#layout = layout;
    this.#perform = perform;
    const headings = layout.columns.map(([heading, style]) => html("th", { scope: "col", class: style }, heading));
    if (layout.actions) headings.push(html("th", { scope: "col", "aria-label": "Actions" }));
    this.#table = html("table", { hidden: "" }, html("thead", {}, html("tr", {}, ...headings)), this.#body);
    parent.append(this.#table, this.#empty);
  }

  /** @type {(items: Item[], empty?: string) => void} */
  show(items, empty = this.#layout.empty) {
    const rows = new Map(
      items.map((item) => {
        const key = this.#layout.key(item);
        return [key, { item, row: this.#rows.get(key)?.row ?? this.#newRow() }];
      }),
    );
    for (const [key, { row }] of this.#rows) if (!rows.has(key)) row.remove();
    this.#rows = rows;
    for (const [index, [key, { row, item }]] of [...rows].entries()) {
      this.#fill(row, key, item);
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

  /** @type {(row: HTMLElement, key: string, item: Item) => void} */
  #fill(row, key, item) {
    const { columns, actions } = this.#layout;
    columns.forEach(([, , cell], index) => update(row.children[index], ...[cell(item)].flat()));
    if (!actions) return;
    const buttons = actions(item).map(({ verb }) => {
      const button = html("button", {}, verb);
      button.addEventListener("click", () => {
        // The button outlives refreshes, so look up the item's latest figures.
        const latest = this.#rows.get(key);
        const action = latest && actions(latest.item).find((action) => action.verb === verb);
        if (action) this.#perform?.(action);
      });
      return button;
    });
    update(row.children[columns.length], ...buttons);
  }
}

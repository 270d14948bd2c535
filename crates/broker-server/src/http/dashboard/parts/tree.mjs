// The topic tree. The broker sums each branch, and only the open levels that are on screen are read again, a page of each.
// So the cost here does not grow with the number of topics.

import { address, parameter } from "../address.mjs";
import { Refusal } from "../api.mjs";
import { faultLine, html, note, untrusted, update } from "../dom.mjs";
import { count, counted, eachSecond, rate } from "../format.mjs";
import { poll } from "../poll.mjs";
import { announce } from "./dialog.mjs";
import { preview } from "./payload.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Branch } from "../types.mjs" */

/**
 * @typedef {{ items: Branch[], next: string | null }} Children
 * @typedef {(parent: string | null, from: string | null) => Promise<Children>} Source The root is null.
 * @typedef {{ parent: string | null, starts: string[], children?: Children }} Level `starts` has the cursor of each page after the first.
 * @typedef {{ key: string, level: Level, depth: number } & ({ branch: Branch } | { turn: "back" | "on" })} Row
 */

/** Deeper levels are indented no further, so that their names still fit. */
const DEEPEST_INDENT = 12;

/** @type {(branch: Branch) => Content[]} */
function cells({ name, topic, topics, has_children, messages_per_second }) {
  const value = topic?.last ? [preview(topic.last, 100)] : [];
  return [
    html("span", { class: "twisty", "aria-hidden": "true" }),
    html("span", { class: "level" }, name === "" ? html("mark", {}, "empty") : untrusted(name, 60)),
    html("span", { class: "value" }, ...(has_children ? [note(counted(topics, "topic"))] : []), ...value),
    ...(topic?.retained ? [html("abbr", { title: "Retained" }, "R")] : []),
    html("span", { class: "rate note" }, messages_per_second ? eachSecond(rate)(messages_per_second) : ""),
  ];
}

export class Tree {
  #source;
  #list = html("div", { role: "tree", "aria-label": "Topics" });
  #empty = html("p", { class: "empty", hidden: "" });
  #fault = faultLine();
  /** The open levels, by their parent's path. @type {Map<string | null, Level>} */
  #levels = new Map();
  /** @type {Map<string, { row: Row, element: HTMLElement }>} */
  #rows = new Map();
  /** @type {string | null} */
  #selected = null;
  #refresh;
  element = html("div", { class: "tree" }, this.#fault, this.#list, this.#empty);

  /**
   * @param {Source} source
   * @param {AbortSignal} signal
   */
  constructor(source, signal) {
    this.#source = source;
    this.#open(null);
    this.#refresh = poll({ signal, fault: this.#fault }, () => this.#read(), (pages) => this.#show(pages));
    this.#list.addEventListener("keydown", (event) => this.#onKey(event));
    this.#list.addEventListener("focusin", ({ target }) => this.#setTabStop(target));
  }

  /** Reads the root afresh, as after a new search. @type {(empty: string) => void} */
  restart(empty) {
    this.#levels.set(null, { parent: null, starts: [] });
    update(this.#empty, empty);
    void this.#refresh();
  }

  /** Marks a topic, and opens the branches above it. @type {(topic: string | null) => void} */
  select(topic) {
    this.#selected = topic;
    topic?.split("/").forEach((_, depth, levels) => depth > 0 && this.#open(levels.slice(0, depth).join("/")));
    void this.#refresh();
  }

  /** @type {() => void} */
  focus() {
    /** @type {HTMLElement | null} */ (this.#list.querySelector("[tabindex='0']"))?.focus();
  }

  /** @type {(parent: string | null) => void} */
  #open(parent) {
    if (!this.#levels.has(parent)) this.#levels.set(parent, { parent, starts: [] });
  }

  /** Reads the levels that are on screen, and those below them that are open and not read yet. @type {() => Promise<Map<Level, Children>>} */
  async #read() {
    const onScreen = new Set();
    for (const { row, element } of this.#rows.values()) {
      const { top, bottom } = element.getBoundingClientRect();
      if (bottom > 0 && top < innerHeight) onScreen.add(row.level);
    }
    /** @type {Map<Level, Children>} */
    const pages = new Map();
    /** @type {(parent: string | null) => Promise<void>} */
    const visit = async (parent) => {
      const level = this.#levels.get(parent);
      if (!level) return;
      let { children } = level;
      if (!children || children.items.length === 0 || onScreen.has(level)) pages.set(level, (children = await this.#readLevel(level)));
      for (const { path, has_children } of children.items) if (has_children) await visit(path);
    };
    await visit(null);
    return pages;
  }

  /** A branch whose path is too long to ask for is closed, so that the rest of the tree goes on. @type {(level: Level) => Promise<Children>} */
  async #readLevel({ parent, starts }) {
    try {
      return await this.#source(parent, starts.at(-1) ?? null);
    } catch (error) {
      if (parent === null || !(error instanceof Refusal && error.status === 414)) throw error;
      this.#levels.delete(parent);
      announce("bad", "This branch has too long a name to be opened. Search for its topics: ", untrusted(parent));
      return { items: [], next: null };
    }
  }

  /** @type {(pages: Map<Level, Children>) => void} */
  #show(pages) {
    for (const [level, children] of pages) level.children = children;
    this.#draw();
  }

  /** @type {(parent: string | null, depth: number) => Generator<Row>} */
  *#visible(parent, depth) {
    const level = this.#levels.get(parent);
    if (!level?.children) return;
    if (level.starts.length > 0) yield { key: `back ${parent === null}${parent}`, level, depth, turn: "back" };
    for (const branch of level.children.items) {
      yield { key: `branch ${branch.path}`, level, depth, branch };
      if (branch.has_children) yield* this.#visible(branch.path, depth + 1);
    }
    if (level.children.next !== null) yield { key: `on ${parent === null}${parent}`, level, depth, turn: "on" };
  }

  /** @type {() => void} */
  #draw() {
    const [before, focused] = [this.#rows, [...this.#list.children].findIndex((element) => element === document.activeElement)];
    this.#rows = new Map(Array.from(this.#visible(null, 0), (row) => [row.key, { row, element: before.get(row.key)?.element ?? this.#newRow(row.key) }]));
    for (const [key, { element }] of before) if (!this.#rows.has(key)) element.remove();
    let place = this.#list.firstElementChild;
    for (const [key, { row, element }] of this.#rows) {
      this.#fill(element, row, before.get(key)?.row);
      // Moving a row takes the focus from it, so only one that is out of place is moved.
      if (element === place) place = element.nextElementSibling;
      else this.#list.insertBefore(element, place);
    }
    this.#empty.hidden = this.#rows.size > 0 || !this.#levels.get(null)?.children;
    const elements = this.#elements();
    if (focused >= 0 && !this.#list.contains(document.activeElement)) (elements[focused] ?? elements.at(-1))?.focus();
    if (!elements.some((element) => element.tabIndex === 0)) this.#setTabStop(elements.find((element) => element.ariaSelected === "true") ?? elements[0]);
  }

  /** @type {(key: string) => HTMLElement} */
  #newRow(key) {
    const element = html("a", { role: "treeitem", tabindex: -1 });
    element.addEventListener("click", (event) => {
      const row = this.#rows.get(key)?.row;
      if (!row) return;
      if ("turn" in row) return this.#turn(row.level, row.turn);
      const { path, topic, has_children } = row.branch;
      const isOnTwisty = event.target instanceof Element && event.target.classList.contains("twisty");
      if (!has_children) return;
      if (isOnTwisty) event.preventDefault();
      this.#setOpen(path, !this.#levels.has(path) || (topic !== null && !isOnTwisty));
    });
    return element;
  }

  /** @type {(element: HTMLElement, row: Row, before: Row | undefined) => void} */
  #fill(element, row, before) {
    element.ariaLevel = String(row.depth + 1);
    element.style.setProperty("--depth", String(Math.min(row.depth, DEEPEST_INDENT)));
    if ("turn" in row) {
      const words = row.turn === "back" ? "Show the previous page" : `Show more, after these ${count(row.level.children?.items.length)}`;
      return update(element, html("span", { class: "twisty" }), html("span", { class: "turn" }, words));
    }
    const { path, topic, has_children } = row.branch;
    element.ariaExpanded = has_children ? String(this.#levels.has(path)) : null;
    element.ariaSelected = String(path === this.#selected);
    const was = before && "branch" in before ? before.branch : undefined;
    if (was === row.branch) return;
    if (topic) element.setAttribute("href", address("topics", { search: parameter("search"), topic: path }));
    else element.removeAttribute("href");
    update(element, ...cells(row.branch));
    if (was && was.topic?.messages !== topic?.messages) element.querySelector("code")?.classList.add("fresh");
  }

  /** @type {(path: string, isOpen: boolean) => void} */
  #setOpen(path, isOpen) {
    if (isOpen) this.#open(path);
    else this.#levels.delete(path);
    this.#draw();
    void this.#refresh();
  }

  /** @type {(level: Level, turn: "back" | "on") => void} */
  #turn({ parent, starts, children }, turn) {
    const next = children?.next ?? null;
    this.#levels.set(parent, { parent, starts: turn === "back" || next === null ? starts.slice(0, -1) : [...starts, next] });
    void this.#refresh().then(() => [...this.#rows.values()].find(({ row }) => row.level.parent === parent && "branch" in row)?.element.focus());
  }

  /** @type {() => HTMLElement[]} */
  #elements() {
    return Array.from(this.#rows.values(), ({ element }) => element);
  }

  /** The tree is one stop for the Tab key. @type {(target: EventTarget | null | undefined) => void} */
  #setTabStop(target) {
    for (const element of this.#elements()) element.tabIndex = element === target ? 0 : -1;
  }

  /** @type {(event: KeyboardEvent) => void} */
  #onKey(event) {
    const rows = [...this.#rows.values()];
    const index = rows.findIndex(({ element }) => element === event.target);
    if (index < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    const { row, element } = rows[index];
    const [path, isOpen] = ["branch" in row && row.branch.has_children ? row.branch.path : null, element.ariaExpanded === "true"];
    const focus = (/** @type {number} */ index) => rows[index]?.element.focus();
    const step = new Map([
      ["ArrowDown", () => focus(index + 1)],
      ["ArrowUp", () => focus(index - 1)],
      ["Home", () => focus(0)],
      ["End", () => focus(rows.length - 1)],
      ["ArrowRight", () => path !== null && (isOpen ? focus(index + 1) : this.#setOpen(path, true))],
      ["ArrowLeft", () => (path !== null && isOpen ? this.#setOpen(path, false) : focus(rows.findLastIndex((above, at) => at < index && above.row.depth < row.depth)))],
      ["Enter", () => element.click()],
      [" ", () => element.click()],
    ]).get(event.key);
    if (step) event.preventDefault();
    step?.();
  }
}

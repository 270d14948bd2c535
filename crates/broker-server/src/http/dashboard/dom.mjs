// Builds elements. Text only ever enters the page as a text node or an attribute's value.

/** @typedef {Node | string} Content */

/** Characters that show nothing, or that reorder their neighbours. */
const INVISIBLE = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u;

/**
 * An element of `index.html`.
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${kind.name} #${id}`);
}

/**
 * @template {Element} Kind
 * @param {Kind} element
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 * @returns {Kind}
 */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, attributes?: Record<string, string | number>, ...children: Content[]) => HTMLElementTagNameMap[Tag]} */
export const html = (tag, attributes = {}, ...children) => furnish(document.createElement(tag), attributes, children);

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Record<string, string | number>, ...children: Content[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(...content: Content[]) => HTMLElement} */
export const note = (...content) => html("span", { class: "note" }, ...content);

/** @type {(tone: "good" | "warn" | "bad" | "idle", words: string) => HTMLElement} */
export const state = (tone, words) => html("span", { class: `state ${tone}` }, words);

/** @type {(first: Content, second: Content | null) => Content[]} */
export const stacked = (first, second) => (second === null ? [first] : [first, html("div", { class: "note" }, second)]);

/** @type {(href: string, ...content: Content[]) => HTMLElement} */
export const link = (href, ...content) => html("a", { href }, ...content);

/** @type {(words: string, press: () => unknown) => HTMLButtonElement} */
export function button(words, press) {
  const made = html("button", { type: "button" }, words);
  made.addEventListener("click", press);
  return made;
}

/** @type {() => HTMLElement} Where a part of the page says why it is not up to date. */
export const faultLine = () => html("p", { class: "fault", role: "alert" });

/** @type {(title: Content, controls: Content[], ...content: Content[]) => HTMLElement} */
export const card = (title, controls, ...content) =>
  html("section", { class: "card" }, html("div", { class: "heading" }, html("h2", { tabindex: -1 }, title), html("div", { class: "controls" }, ...controls)), ...content);

/**
 * Fills a `dl` of class `facts`. Each is updated alone, so that a link keeps the focus while a figure beside it changes.
 * @param {HTMLElement} list
 * @param {[name: Content, value: Content | Content[] | null][]} facts One that is null is left out.
 * @returns {void}
 */
export function showFacts(list, facts) {
  const shown = facts.filter(([, value]) => value !== null);
  while (list.children.length > shown.length) list.lastElementChild?.remove();
  shown.forEach(([name, value], index) => {
    update(list.children[index] ?? list.appendChild(html("div")), html("dt", {}, name), html("dd", {}, ...[value ?? []].flat()));
  });
}

/** @type {(label: string, options: [value: string, words: string][], chosen: string | null) => HTMLSelectElement} */
export const select = (label, options, chosen) =>
  html("select", { "aria-label": label }, ...options.map(([value, words]) => html("option", { value, ...(value === chosen && { selected: "" }) }, words)));

/** @type {(label: string, value: string | null, type?: string) => HTMLInputElement} A box for a name, which no browser should correct. */
export const textBox = (label, value, type = "text") =>
  html("input", { type, value: value ?? "", "aria-label": label, placeholder: label, autocomplete: "off", autocapitalize: "off", spellcheck: "false" });

/**
 * Replaces what `parent` holds, unless it would look the same. So a selection or the focus outlasts a refresh.
 * @param {Element} parent
 * @param {Content[]} content
 * @returns {void}
 */
export function update(parent, ...content) {
  const fresh = /** @type {Element} */ (parent.cloneNode());
  fresh.append(...content);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

/**
 * Shows untrusted text, such as a client id, so that it cannot imitate other text or disturb the layout:
 * invisible characters are spelled out, and past `limit` characters its middle is left out.
 * @param {string} text
 * @param {number} [limit]
 * @returns {HTMLElement}
 */
export function untrusted(text, limit = 80) {
  const spell = (/** @type {string[]} */ characters) => spelled(characters.join(""));
  // A character is at most two UTF-16 units, so this slice shows whether the text is over the limit.
  const start = Array.from(text.slice(0, 2 * limit + 1));
  const content =
    start.length <= limit
      ? spell(start)
      : [...spell(start.slice(0, limit * 0.75)), html("mark", {}, "…"), ...spell(Array.from(text.slice(-limit)).slice(-limit / 4))];
  return html("bdi", { dir: "ltr" }, ...content);
}

/** @type {(text: string | null, limit?: number) => HTMLElement | null} */
export const untrustedIfAny = (text, limit) => (text === null ? null : untrusted(text, limit));

/**
 * `text`, with each invisible character replaced by its code point.
 * @param {string} text
 * @param {string} [kept] Those that are left as they are.
 * @returns {Content[]}
 */
export const spelled = (text, kept = "") =>
  text.split(INVISIBLE).map((part, index) => (index % 2 && !kept.includes(part) ? html("mark", {}, codePoint(part)) : part)).filter((part) => part !== "");

/** @type {(character: string) => string} */
const codePoint = (character) => `U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}`;

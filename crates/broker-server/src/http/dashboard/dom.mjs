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

/** @type {(tag: keyof HTMLElementTagNameMap, attributes?: Record<string, string | number>, ...children: Content[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => furnish(document.createElement(tag), attributes, children);

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Record<string, string | number>, ...children: Content[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(...content: Content[]) => HTMLElement} */
export const note = (...content) => html("span", { class: "note" }, ...content);

/** @type {(tone: "good" | "warn" | "bad" | "idle", words: string) => HTMLElement} */
export const state = (tone, words) => html("span", { class: `state ${tone}` }, words);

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
  const mark = (/** @type {string} */ words) => html("mark", {}, words);
  const spell = (/** @type {string[]} */ characters) =>
    characters.join("").split(INVISIBLE).map((part, index) => (index % 2 ? mark(codePoint(part)) : part));
  // A character is at most two UTF-16 units, so this slice shows whether the text is over the limit.
  const start = Array.from(text.slice(0, 2 * limit + 1));
  const content =
    start.length <= limit
      ? spell(start)
      : [...spell(start.slice(0, limit * 0.75)), mark("…"), ...spell(Array.from(text.slice(-limit)).slice(-limit / 4))];
  return html("bdi", { dir: "ltr" }, ...content.filter((part) => part !== ""));
}

/** @type {(character: string) => string} */
const codePoint = (character) => `U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}`;

// A card about one thing, such as a client: its name, its facts, and what can be done to it.

import { card, faultLine, html, showFacts, untrusted } from "../dom.mjs";
import { poll } from "../poll.mjs";
import { showActions } from "./dialog.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Action } from "./dialog.mjs" */

/**
 * @template Item
 * @typedef {object} Details
 * @property {string} kind
 * @property {string} name
 * @property {() => Promise<Item | null>} read Gives null if there is no such thing.
 * @property {string} absent What to say then.
 * @property {(item: Item) => Parameters<typeof showFacts>[1]} facts
 * @property {(item: Item) => Action[]} [actions]
 * @property {Content[]} [more] Goes below the facts, and is hidden with them.
 * @property {(item: Item | null) => void} [seen] Is told of each reading.
 * @property {boolean} [inBackground] Goes on reading while the tab is hidden.
 */

/**
 * @template Item
 * @param {Details<Item>} details
 * @param {AbortSignal} signal
 * @returns {HTMLElement}
 */
export function detailsCard({ kind, name, read, absent, facts, actions, more = [], seen, inBackground }, signal) {
  const [buttons, list, fault] = [html("span", { class: "controls" }), html("dl", { class: "facts" }), faultLine()];
  const [body, missing] = [html("div", { hidden: "" }, list, ...more), html("p", { class: "empty", hidden: "" }, absent)];
  const refresh = poll({ signal, fault, inBackground }, read, (item) => {
    [body.hidden, missing.hidden] = [item === null, item !== null];
    showFacts(list, item === null ? [] : facts(item));
    showActions(buttons, (item !== null && actions?.(item)) || [], refresh);
    seen?.(item);
  });
  const made = card(html("span", {}, html("span", { class: "kind" }, kind), " ", untrusted(name, 400)), [buttons], fault, body, missing);
  made.classList.add("details");
  return made;
}

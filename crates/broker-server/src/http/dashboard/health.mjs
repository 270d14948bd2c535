// The broker's condition, which every page shows: in the header, in the tab's title, and as a list of what needs attention.

import { address } from "./address.mjs";
import { readAll, waiting } from "./api.mjs";
import { find, html, link, untrusted, update } from "./dom.mjs";
import { count, counted } from "./format.mjs";
import { DISPATCHER_TROUBLES, NEARLY_FULL_PERCENT } from "./parts/cells.mjs";

/** @import { Content } from "./dom.mjs" */
/** @import { Bridge, ClusterNode, Dispatcher, Stats } from "./types.mjs" */

/**
 * @typedef {{ bridges: Bridge[], dispatchers: Dispatcher[] }} Connectors
 * @typedef {{ isSevere: boolean, href: string, words: Content[] }} Trouble
 */

const TROUBLES_SHOWN = 4;

/** @type {() => Promise<Connectors>} */
export const readConnectors = async () => ({ bridges: await readAll("bridges"), dispatchers: await readAll("dispatchers") });

/** @type {(kind: "Bridge" | "Dispatcher", name: string, isSevere: boolean, words: string) => Trouble[]} */
const about = (kind, name, isSevere, words) => [{ isSevere, href: address(kind.toLowerCase(), { name }), words: [`${kind} `, untrusted(name, 40), ` ${words}`] }];

/** @type {(bridge: Bridge) => Trouble[]} */
function bridgeTroubles({ name, state, backlog }) {
  if (state === "removed") return waiting(backlog) ? about("Bridge", name, false, "was removed, and still collects messages") : [];
  if (state === "over-budget") return about("Bridge", name, false, "has spent its budget");
  return state === "connected" ? [] : about("Bridge", name, true, state === "far-end-full" ? "finds the remote broker full" : "is down");
}

/** @type {(dispatcher: Dispatcher) => Trouble[]} */
function dispatcherTroubles({ name, running, state, backlog }) {
  if (!running) return waiting(backlog) ? about("Dispatcher", name, false, "was removed, and still collects messages") : [];
  const words = DISPATCHER_TROUBLES[state];
  return words ? about("Dispatcher", name, true, words) : [];
}

/** @type {(stats: Stats, connectors: Connectors) => Trouble[]} The severe ones come first. */
function troublesOf({ dead_letters, corrupt_records }, { bridges, dispatchers }) {
  const letters = { isSevere: false, href: address("dead-letters"), words: [`${counted(dead_letters, "dead letter")} to replay or purge`] };
  const damage = { isSevere: true, href: address("overview"), words: [`${counted(corrupt_records, "damaged record")} in the store`] };
  const all = [...(corrupt_records ? [damage] : []), ...(dead_letters ? [letters] : []), ...bridges.flatMap(bridgeTroubles), ...dispatchers.flatMap(dispatcherTroubles)];
  return all.sort((a, b) => Number(b.isSevere) - Number(a.isSevere));
}

/**
 * @param {"good" | "warn" | "bad" | "idle"} tone
 * @param {string} condition
 * @param {[headline: string, advice: string]} [warning]
 * @param {Trouble[]} [troubles]
 * @returns {void}
 */
export function showCondition(tone, condition, warning, troubles = []) {
  const badge = find("condition", HTMLElement);
  badge.className = `state ${tone}`;
  update(badge, condition);
  document.title = tone === "good" ? "Holdfast" : `${condition} · Holdfast`;
  update(find("alarm", HTMLElement), ...(warning ? [html("p", { class: tone }, html("b", {}, warning[0]), " ", warning[1])] : []));
  const items = troubles.slice(0, TROUBLES_SHOWN).map(({ isSevere, href, words }) => html("li", { class: `state ${isSevere ? "bad" : "warn"}` }, link(href, ...words)));
  const more = troubles.length - items.length;
  update(find("troubles", HTMLElement), ...items, ...(more ? [html("li", { class: "idle" }, `and ${count(more)} more`)] : []));
}

/** @type {(stats: Stats, connectors: Connectors, unhealthy: ClusterNode[]) => void} */
export function showHealth(stats, connectors, [unhealthy]) {
  const advice = "Let the largest backlog drain, drop its session, or make room on the disk.";
  const troubles = troublesOf(stats, connectors);
  if (stats.disk?.full) {
    const refused = stats.disk.used_percent < 100 ? "messages for the largest backlog" : "new messages";
    showCondition("bad", "Full", [`Storage is full, so ${refused} are refused.`, `${advice} Publishing then resumes by itself.`], troubles);
  } else if (!stats.ready) {
    showCondition("bad", "Not ready", ["The broker cannot acknowledge messages.", "Its log says why."], troubles);
  } else if (unhealthy) {
    showCondition("warn", "Degraded", [`Node ${unhealthy.id} needs seeing to.`, "The cluster is serving, but can bear one failure less."], troubles);
  } else if (stats.disk && stats.disk.used_percent >= NEARLY_FULL_PERCENT) {
    showCondition("warn", "Nearly full", [`Storage is ${stats.disk.used_percent}% full.`, advice], troubles);
  } else if (troubles.length > 0) {
    showCondition(troubles[0].isSevere ? "bad" : "warn", "Needs attention", undefined, troubles);
  } else {
    showCondition("good", "Ready");
  }
}

// How a backlog, a state or a reader's name looks, wherever it is shown.

import { address, clientAddress } from "../address.mjs";
import { waiting } from "../api.mjs";
import { html, link, stacked, state, untrusted } from "../dom.mjs";
import { bytes, count, duration, eachSecond, rate } from "../format.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Backlog, Bridge, Budget, Dispatcher, Reader, Session } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/** The broker's log starts to warn at the same percentage. */
export const NEARLY_FULL_PERCENT = 80;
export const DEFAULT_LANE = "default";
const LANE_INFIX = ":lane:";

/** @type {(backlog: Backlog) => Content} */
export const waitingCount = (backlog) =>
  backlog.growing ? html("span", { class: "warn", title: "Growing" }, `▲ ${count(waiting(backlog))}`) : count(waiting(backlog));

/** @type {(backlog: Backlog) => string | null} */
export const backlogDetail = ({ messages, bytes: size, inflight }) =>
  [messages && bytes(size), inflight && `${count(inflight)} in flight`].filter(Boolean).join(", ") || null;

/** @type {Layout<{ backlog: Backlog }>["columns"]} */
export const BACKLOG_COLUMNS = [
  ["Waiting", "number", ({ backlog }) => stacked(waitingCount(backlog), backlogDetail(backlog))],
  ["Oldest", "number", ({ backlog }) => duration(backlog.oldest_age_seconds)],
];

/** @type {(backlog: Backlog) => [name: string, value: Content | Content[]][]} */
export const backlogFacts = (backlog) => BACKLOG_COLUMNS.map(([name, , cell]) => [name, cell({ backlog })]);

/** @type {(kind: "dispatcher" | "bridge", name: string, letters: number) => Content} */
export const letterCount = (kind, name, letters) => (letters ? link(address("dead-letters", { [kind]: name }), count(letters)) : "0");

/** @type {(bridge: string, lane: string) => string} Each lane is a reader, with this name. */
export const laneReader = (bridge, lane) => (lane === DEFAULT_LANE ? bridge : `${bridge}${LANE_INFIX}${lane}`);

/** @type {(reader: Pick<Reader, "kind" | "name"> & Partial<Reader>) => string} */
export function readerAddress({ kind, name, user, topic }) {
  if (kind === "session") return clientAddress(name, user ?? null);
  const [owner, lane] = kind === "bridge" ? name.split(LANE_INFIX) : [name];
  return address(kind, { name: owner, lane, topic });
}

/** @type {(share: number, label: string) => HTMLElement} `share` is from 0 to 1. */
export const gauge = (share, label) => html("meter", { max: 100, low: NEARLY_FULL_PERCENT, high: 95, optimum: 0, value: Math.round(100 * share), "aria-label": label });

/** @type {(budget: Budget | null) => Content[] | null} */
export function budgetUse(budget) {
  if (!budget) return null;
  const use = html("span", { title: `Renews in ${duration(budget.renews_in_seconds)}` }, budget.spent ? `spent, renews in ${duration(budget.renews_in_seconds)}` : `${bytes(budget.used_bytes)} of ${bytes(budget.bytes)} a ${budget.per}`);
  return stacked(gauge(budget.spent ? 1 : budget.used_bytes / budget.bytes, "Share of the budget used"), use);
}

/** @type {(session: Session) => HTMLElement} */
export const sessionState = ({ connected, away_seconds }) => (connected ? state("good", "online") : state("idle", `away ${duration(away_seconds)}`));

/** @type {(session: Session) => string} */
export function lifetime({ connected, persistent, expires_in_seconds }) {
  if (expires_in_seconds !== null) return `expires in ${duration(expires_in_seconds)}`;
  return !persistent ? "clean" : connected ? "persistent" : "never expires";
}

/** What is said of a dispatcher in each state that needs attention. @type {Partial<Record<Dispatcher["state"], string>>} */
export const DISPATCHER_TROUBLES = { paused: "was told to wait", down: "is down", retrying: "is retrying", refusing: "has its messages refused" };

/** @type {(dispatcher: Dispatcher) => HTMLElement} */
export function dispatcherState(dispatcher) {
  if (!dispatcher.running) return state("idle", "removed");
  return state(DISPATCHER_TROUBLES[dispatcher.state] ? "bad" : dispatcher.state === "stopped" ? "idle" : "good", dispatcher.state);
}

/** @type {(dispatcher: Dispatcher) => Content[]} */
export const delivered = ({ acknowledged, messages_per_second }) => stacked(count(acknowledged), messages_per_second ? eachSecond(rate)(messages_per_second) : null);

/** @type {(bridge: Bridge) => HTMLElement} */
export function bridgeState(bridge) {
  const tone = bridge.state === "connected" ? "good" : bridge.state === "removed" ? "idle" : bridge.state === "over-budget" ? "warn" : "bad";
  return state(tone, bridge.state.replaceAll("-", " "));
}

/** @type {(bridge: Bridge) => Content} */
export function bridgeStory({ state, state_seconds, last_failure }) {
  const cause = state === "connected" || last_failure === null ? [] : [": ", untrusted(last_failure, 200)];
  return html("span", {}, `for ${duration(state_seconds)}`, ...cause);
}

// The pages that list something: their columns, and what can be done to a row.

import { deleteRetained, disconnect, dropCheckpoints, dropSession, onAllLetters, onLetter } from "./actions.mjs";
import { waiting } from "./api.mjs";
import { html, note, state, untrusted } from "./dom.mjs";
import { bytes, count, counted, duration } from "./format.mjs";

/** @import { Backlog, Bridge, Client, DeadLetter, DeadLetterQueue, Dispatcher, Group, Retained, Session, Stats } from "./api.mjs" */
/** @import { Content } from "./dom.mjs" */
/** @import { Layout } from "./table.mjs" */

/**
 * @template Item
 * @typedef {Layout<Item> & ListParts} List
 */

/**
 * @typedef {object} ListParts
 * @property {string} route Under `api/v1`, and also the page's name in the address.
 * @property {string} title
 * @property {string} [prefixOf] What the filter matches the start of, if the route has one.
 * @property {(stats: Stats) => number} [revision] For a list that is expensive to read: it is read again only when this changes.
 */

const FILTERS_SHOWN = 3;
/** A link's prefix is long enough to tell names apart, and short enough for a URL. */
const PREFIX_CHARACTERS = 200;

/** @type {(route: string, name: string) => string} The URL of a list, filtered to the items that start with `name`. */
export const address = (route, name) =>
  `#${route}?${new URLSearchParams({ prefix: Array.from(name.slice(0, 2 * PREFIX_CHARACTERS)).slice(0, PREFIX_CHARACTERS).join("") })}`;

/** @type {(first: Content, second: Content | null) => Content[]} */
export const stacked = (first, second) => (second === null ? [first] : [first, html("div", { class: "note" }, second)]);

/** @type {(text: string | null, limit?: number) => HTMLElement | null} */
export const untrustedIfAny = (text, limit) => (text === null ? null : untrusted(text, limit));

/** @type {(backlog: Backlog) => Content} */
export const waitingCount = (backlog) =>
  backlog.growing ? html("span", { class: "warn", title: "Growing" }, `▲ ${count(waiting(backlog))}`) : count(waiting(backlog));

/** @type {Layout<{ backlog: Backlog }>["columns"]} */
const BACKLOG = [
  ["Waiting", "number", ({ backlog }) => stacked(waitingCount(backlog), backlog.messages ? bytes(backlog.bytes) : null)],
  ["Oldest", "number", ({ backlog }) => duration(backlog.oldest_age_seconds)],
];

/** @type {(dispatcher: Dispatcher) => HTMLElement} */
export function dispatcherState({ running, topics_failing }) {
  if (!running) return state("idle", "removed");
  return topics_failing ? state("bad", "failing") : state("good", "running");
}

/** @type {(bridge: Bridge) => HTMLElement} */
export function bridgeState(bridge) {
  const tone = bridge.state === "connected" ? "good" : bridge.state === "removed" ? "idle" : "bad";
  return state(tone, bridge.state.replaceAll("-", " "));
}

/** @type {List<Client>} */
const clients = {
  route: "clients",
  title: "Connected clients",
  prefixOf: "Client id",
  empty: "No client is connected.",
  key: (client) => JSON.stringify([client.client_id, client.user]),
  columns: [
    ["Client id", "name", (client) => html("a", { href: address("sessions", client.client_id) }, untrusted(client.client_id))],
    ["User", "text", (client) => untrustedIfAny(client.user, 40) ?? note("none")],
    ["From", "text", (client) => stacked(client.address ?? "this process", `MQTT ${client.protocol}`)],
    ["Connected", "number", (client) => duration(client.connected_seconds)],
    ["Filters", "number", (client) => count(client.subscriptions)],
    ["In flight", "number", (client) => stacked(count(client.backlog.inflight), client.pending_bytes ? `${bytes(client.pending_bytes)} unsent` : null)],
    ["Dropped", "number", (client) => count(client.dropped)],
    ...BACKLOG,
  ],
  actions: (client) => [disconnect(client.client_id, client.user ?? "")],
};

/** @type {(session: Session) => string} */
function lifetime({ connected, persistent, expires_in_seconds }) {
  if (expires_in_seconds !== null) return `expires in ${duration(expires_in_seconds)}`;
  return !persistent ? "clean" : connected ? "persistent" : "never expires";
}

/** @type {(session: Session) => Content[]} */
function filters({ filters, subscriptions }) {
  const shown = filters.slice(0, FILTERS_SHOWN).map(({ filter }) => html("div", {}, untrusted(filter, 60)));
  const more = subscriptions - shown.length;
  return subscriptions ? [...shown, ...(more ? [note(`and ${count(more)} more`)] : [])] : [note("none")];
}

/** @type {List<Session>} */
const sessions = {
  route: "sessions",
  title: "Sessions",
  prefixOf: "Client id",
  empty: "There are no sessions.",
  key: (session) => JSON.stringify([session.client_id, session.user]),
  columns: [
    ["Client id", "name", (session) => untrusted(session.client_id)],
    ["User", "text", (session) => untrustedIfAny(session.user, 40) ?? note("none")],
    ["State", "text", (session) => stacked(session.connected ? state("good", "online") : state("idle", `away ${duration(session.away_seconds)}`), lifetime(session))],
    ["Filters", "text", filters],
    ...BACKLOG,
  ],
  actions: (session) => [dropSession(session.client_id, session.user ?? "")],
};

/** @type {List<Group>} */
const groups = {
  route: "groups",
  title: "Shared groups",
  empty: "There are no shared subscriptions.",
  key: (group) => group.filter,
  columns: [
    ["Filter", "name", (group) => untrusted(group.filter)],
    ["Members online", "number", (group) => count(group.members_connected)],
    ...BACKLOG,
  ],
};

/** @type {List<Retained>} */
const retained = {
  route: "retained",
  title: "Retained messages",
  prefixOf: "Topic",
  empty: "No message is retained.",
  key: (message) => message.topic,
  columns: [
    ["Topic", "name", (message) => untrusted(message.topic)],
    ["Payload starts", "text", ({ preview, encoding }) => stacked(html("code", {}, untrusted(preview, 256)), encoding === "base64" ? "binary, in Base64" : null)],
    ["Size", "number", (message) => bytes(message.payload_bytes)],
    ["QoS", "number", (message) => count(message.qos)],
    ["Expires in", "number", (message) => duration(message.expires_in_seconds)],
  ],
  actions: (message) => [deleteRetained(message)],
};

/** @type {List<Dispatcher>} */
const dispatchers = {
  route: "dispatchers",
  title: "Dispatchers",
  empty: "There are no dispatchers.",
  key: (dispatcher) => dispatcher.name,
  columns: [
    ["Name", "name", (dispatcher) => untrusted(dispatcher.name)],
    ["State", "text", (dispatcher) => stacked(dispatcherState(dispatcher), dispatcher.topics_failing ? untrustedIfAny(dispatcher.last_failure, 200) : null)],
    ["Topics", "number", ({ topics, topics_suspended }) => stacked(count(topics), topics_suspended ? `${count(topics_suspended)} suspended` : null)],
    ["Delivered", "number", (dispatcher) => count(dispatcher.acknowledged)],
    ...BACKLOG,
    ["Dead letters", "number", (dispatcher) => count(dispatcher.dead_letters)],
  ],
  actions: (dispatcher) => [
    ...onAllLetters("dispatcher", dispatcher.name, dispatcher.dead_letters),
    ...(dispatcher.topics_suspended || !dispatcher.running ? [dropCheckpoints(dispatcher.name)] : []),
  ],
};

/** @type {List<DeadLetter>} */
const deadLetters = {
  route: "dead-letters",
  title: "Dead letters",
  empty: "There are no dead letters.",
  revision: (stats) => stats.dead_letters,
  key: (letter) => String(letter.id),
  columns: [
    ["Topic", "name", ({ id, message }) => html("a", { href: `api/v1/dead-letters/${id}` }, untrusted(message.topic.name))],
    ["Content", "text", ({ message }) => html("code", {}, untrusted(JSON.stringify(message.content), 160))],
    ["For", "text", (letter) => untrusted(letter.dispatcher)],
    ["Cause", "text", (letter) => stacked(untrusted(letter.cause, 200), counted(letter.attempts, "attempt"))],
    ["Given up", "number", (letter) => new Date(letter.time).toLocaleString()],
  ],
  actions: onLetter,
};

/** @type {List<DeadLetterQueue>} */
const letterQueues = {
  route: "dead-letter-queues",
  title: "Dead-letter queues",
  empty: "There are no dead-letter queues.",
  key: (queue) => queue.name,
  columns: [
    ["Name", "name", ({ name }) => html("a", { href: `api/v1/dead-letters?${new URLSearchParams({ queue: name })}` }, untrusted(name))],
    ["State", "text", (queue) => (queue.running ? state("good", "running") : state("warn", "removed"))],
    ["Letters waiting", "number", (queue) => count(queue.dead_letters)],
  ],
  actions: ({ name, running, dead_letters }) => (running ? [] : onAllLetters("queue", name, dead_letters)),
};

/** @type {(bridge: Bridge) => Content} */
function bridgeStory({ state, state_seconds, last_failure }) {
  const cause = state === "connected" || last_failure === null ? [] : [": ", untrusted(last_failure, 200)];
  return html("span", {}, `for ${duration(state_seconds)}`, ...cause);
}

/** @type {List<Bridge>} */
const bridges = {
  route: "bridges",
  title: "Bridges",
  empty: "There are no bridges.",
  key: (bridge) => bridge.name,
  columns: [
    ["Name", "name", (bridge) => stacked(untrusted(bridge.name), untrustedIfAny(bridge.url))],
    ["State", "text", (bridge) => stacked(bridgeState(bridge), bridgeStory(bridge))],
    ...BACKLOG,
    ["Sent", "number", (bridge) => stacked(count(bridge.messages_sent), `${bytes(bridge.link_bytes_sent)} on the link`)],
    ["Received", "number", (bridge) => stacked(count(bridge.messages_received), `${bytes(bridge.link_bytes_received)} on the link`)],
    ["Dead letters", "number", (bridge) => count(bridge.dead_letters)],
  ],
  actions: ({ name, state, dead_letters }) => [
    ...onAllLetters("bridge", name, dead_letters),
    ...(state === "removed" ? [dropSession(`$bridge/${name}`, "")] : []),
  ],
};

/** The cast is safe: each list is given only the items of its own route. */
export const LISTS = /** @type {List<unknown>[]} */ (/** @type {unknown} */ ([clients, sessions, groups, retained, dispatchers, deadLetters, letterQueues, bridges]));

// The pages that list something: their columns, and what can be done to a row.

import { deleteAllRetained, deleteRetained, disconnect, dropSession, onAllLetters, onBridge, onDispatcher, onLetter } from "../actions.mjs";
import { address, clientAddress, parameter, remember } from "../address.mjs";
import { read } from "../api.mjs";
import { card, html, link, note, stacked, state, textBox, untrusted, untrustedIfAny } from "../dom.mjs";
import { bytes, count, counted, duration, moment } from "../format.mjs";
import { BACKLOG_COLUMNS, bridgeState, bridgeStory, delivered, DISPATCHER_TROUBLES, dispatcherState, letterCount, lifetime, sessionState } from "../parts/cells.mjs";
import { showActions } from "../parts/dialog.mjs";
import { eventLayout } from "../parts/events.mjs";
import { Pager } from "../parts/pager.mjs";
import { preview } from "../parts/payload.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Page } from "../navigation.mjs" */
/** @import { Action } from "../parts/dialog.mjs" */
/** @import { Source } from "../parts/pager.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Bridge, Client, DeadLetter, DeadLetterQueue, Dispatcher, Group, Retained, Session } from "../types.mjs" */

const FILTERS_SHOWN = 3;

/**
 * @template Item
 * @param {{ route: string, title: string, searchBy?: string, onAll?: (search: string) => Action[] }} list
 * `searchBy` is the label of the search box, if the route has a search. `onAll` gives what can be done to all that a search finds.
 * @param {Layout<Item>} layout
 * @returns {Page}
 */
const listPage = ({ route, title, searchBy, onAll }, layout) => (root, signal) => {
  const [box, buttons] = [searchBy === undefined ? undefined : textBox(searchBy, parameter("search"), "search"), html("span", { class: "controls" })];
  /** @type {Source<Item>} */
  const source = {
    read: (from, limit) => read(route, { search: box?.value, from, limit }),
    empty: () => (box?.value ? "Nothing matches." : undefined),
    seen: ([{ total }]) => showActions(buttons, (total && box && onAll?.(box.value)) || [], pager.refresh),
  };
  const pager = new Pager(root.appendChild(card(title, box ? [buttons, box] : [])), layout, source, signal);
  box?.addEventListener("input", () => {
    remember({ search: box.value || null });
    pager.restart();
  });
};

/** @type {Layout<Client | Session>["columns"]} */
const CLIENT_COLUMNS = [
  ["Client id", "name", ({ client_id, user }) => link(clientAddress(client_id, user), untrusted(client_id))],
  ["User", "text", ({ user }) => untrustedIfAny(user, 40) ?? note("none")],
];

/** @type {(client: Client | Session) => string} */
const clientKey = ({ client_id, user }) => JSON.stringify([client_id, user]);

/** @type {Layout<Client>} */
const CLIENTS = {
  empty: "No client is connected.",
  key: clientKey,
  columns: [
    ...CLIENT_COLUMNS,
    ["From", "text", (client) => stacked(client.address ?? "this process", `MQTT ${client.protocol}`)],
    ["Connected", "number", (client) => duration(client.connected_seconds)],
    ["Filters", "number", (client) => count(client.subscriptions)],
    ["Dropped", "number", (client) => stacked(count(client.dropped), client.pending_bytes ? `${bytes(client.pending_bytes)} unsent` : null)],
    ...BACKLOG_COLUMNS,
  ],
  actions: (client) => [disconnect(client.client_id, client.user ?? "")],
};

/** @type {(session: Session) => Content[]} */
function filters({ client_id, user, filters, subscriptions }) {
  const shown = filters.slice(0, FILTERS_SHOWN).map(({ filter }) => html("div", {}, untrusted(filter, 60)));
  const more = subscriptions - shown.length;
  return subscriptions ? [...shown, ...(more ? [link(clientAddress(client_id, user), `and ${count(more)} more`)] : [])] : [note("none")];
}

/** @type {Layout<Session>} */
const SESSIONS = {
  empty: "There are no sessions.",
  key: clientKey,
  columns: [...CLIENT_COLUMNS, ["State", "text", (session) => stacked(sessionState(session), lifetime(session))], ["Filters", "text", filters], ...BACKLOG_COLUMNS],
  actions: (session) => [dropSession(session.client_id, session.user ?? "")],
};

/** @type {Layout<Group>} */
const GROUPS = {
  empty: "There are no shared subscriptions.",
  key: (group) => group.filter,
  columns: [
    ["Filter", "name", ({ filter }) => link(address("group", { name: filter }), untrusted(filter))],
    ["Members online", "number", (group) => count(group.members_connected)],
    ...BACKLOG_COLUMNS,
  ],
};

/** @type {Layout<Retained>} */
const RETAINED = {
  empty: "No message is retained.",
  key: (message) => message.topic,
  columns: [
    ["Topic", "name", ({ topic }) => link(address("retained-message", { topic }), untrusted(topic))],
    ["Payload", "payload", (message) => preview({ ...message, payload: message.preview })],
    ["Size", "number", (message) => bytes(message.payload_bytes)],
    ["QoS", "number", (message) => count(message.qos)],
    ["Expires in", "number", (message) => duration(message.expires_in_seconds)],
  ],
  actions: (message) => [deleteRetained(message)],
};

/** @type {Layout<Dispatcher>} */
const DISPATCHERS = {
  empty: "There are no dispatchers.",
  key: (dispatcher) => dispatcher.name,
  columns: [
    ["Name", "name", ({ name }) => link(address("dispatcher", { name }), untrusted(name))],
    ["State", "text", (dispatcher) => stacked(dispatcherState(dispatcher), DISPATCHER_TROUBLES[dispatcher.state] ? untrustedIfAny(dispatcher.last_failure, 200) : null)],
    ["Topics", "number", ({ topics, topics_suspended }) => stacked(count(topics), topics_suspended ? `${count(topics_suspended)} suspended` : null)],
    ["Delivered", "number", delivered],
    ...BACKLOG_COLUMNS,
    ["Dead letters", "number", ({ name, dead_letters }) => letterCount("dispatcher", name, dead_letters)],
  ],
  actions: onDispatcher,
};

/** @type {Layout<DeadLetterQueue>} */
const LETTER_QUEUES = {
  empty: "There are no dead-letter queues.",
  key: (queue) => queue.name,
  columns: [
    ["Name", "name", ({ name }) => link(address("dead-letters", { queue: name }), untrusted(name))],
    ["State", "text", (queue) => (queue.running ? state("good", "running") : state("warn", "removed"))],
    ["Letters waiting", "number", (queue) => count(queue.dead_letters)],
  ],
  actions: ({ name, running, dead_letters }) => (running ? [] : onAllLetters("queue", name, dead_letters)),
};

/** @type {Layout<Bridge>} */
const BRIDGES = {
  empty: "There are no bridges.",
  key: (bridge) => bridge.name,
  columns: [
    ["Name", "name", ({ name, url }) => stacked(link(address("bridge", { name }), untrusted(name)), untrustedIfAny(url))],
    ["State", "text", (bridge) => stacked(bridgeState(bridge), bridgeStory(bridge))],
    ...BACKLOG_COLUMNS,
    ["Sent", "number", (bridge) => stacked(count(bridge.messages_sent), `${bytes(bridge.link_bytes_sent)} on the link`)],
    ["Received", "number", (bridge) => stacked(count(bridge.messages_received), `${bytes(bridge.link_bytes_received)} on the link`)],
    ["Dead letters", "number", ({ name, dead_letters }) => letterCount("bridge", name, dead_letters)],
  ],
  actions: onBridge,
};

export const clients = listPage({ route: "clients", title: "Connected clients", searchBy: "Search by client id, user or filter" }, CLIENTS);
export const sessions = listPage({ route: "sessions", title: "Sessions", searchBy: "Search by client id, user or filter" }, SESSIONS);
export const groups = listPage({ route: "groups", title: "Shared groups", searchBy: "Search by group or filter" }, GROUPS);
export const events = listPage({ route: "events", title: "Recent events" }, eventLayout(true));
export const retained = listPage(
  { route: "retained", title: "Retained messages", searchBy: "Search, or filter as in site/#", onAll: (search) => (/[+#]/.test(search) ? [deleteAllRetained(search)] : []) },
  RETAINED,
);
export const dispatchers = listPage({ route: "dispatchers", title: "Dispatchers" }, DISPATCHERS);
export const letterQueues = listPage({ route: "dead-letter-queues", title: "Dead-letter queues" }, LETTER_QUEUES);
export const bridges = listPage({ route: "bridges", title: "Bridges" }, BRIDGES);

/** @type {Page} The address may name a dispatcher, a bridge or a queue, whose letters alone are then listed. */
export function deadLetters(root, signal) {
  const [dispatcher, bridge, queue] = ["dispatcher", "bridge", "queue"].map(parameter);
  const owner = dispatcher ?? bridge ?? queue;
  /** @type {Layout<DeadLetter>} */
  const layout = {
    empty: "There are no dead letters.",
    key: (letter) => String(letter.id),
    columns: [
      ["Topic", "name", ({ id, message }) => link(address("dead-letter", { id, queue }), untrusted(message.topic.name))],
      ["Payload", "payload", ({ message }) => preview({ payload: message.content, encoding: message.encoding })],
      ["For", "text", (letter) => untrusted(letter.dispatcher)],
      ["Cause", "text", (letter) => stacked(untrusted(letter.cause, 200), counted(letter.attempts, "attempt"))],
      ["Given up", "number", (letter) => moment(letter.time)],
    ],
    ...(queue === null && { actions: onLetter }),
  };
  const list = owner === null ? card("Dead letters", []) : card(html("span", {}, "Dead letters of ", untrusted(owner)), [link(address("dead-letters"), "Show all")]);
  new Pager(root.appendChild(list), layout, { read: (from, limit) => read("dead-letters", { dispatcher, bridge, queue, raw: "true", from, limit }) }, signal);
}

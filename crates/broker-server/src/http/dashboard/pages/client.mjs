// One client: its connection, its session, its subscriptions, its recent events, its backlog and its packets.

import { disconnect, dropSession } from "../actions.mjs";
import { address, parameter } from "../address.mjs";
import { read, shortened, unlessAbsent } from "../api.mjs";
import { card, html, link, note, stacked, untrusted, untrustedIfAny } from "../dom.mjs";
import { bytes, count, duration } from "../format.mjs";
import { backlogCard } from "../parts/backlog.mjs";
import { backlogFacts, lifetime, sessionState } from "../parts/cells.mjs";
import { detailsCard } from "../parts/details.mjs";
import { eventLayout } from "../parts/events.mjs";
import { Pager } from "../parts/pager.mjs";
import { traceCard } from "../parts/trace.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { Source } from "../parts/pager.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Client, Session, Subscription } from "../types.mjs" */

/** @type {Layout<Subscription>} */
const SUBSCRIPTIONS = {
  empty: "It has none.",
  key: ({ filter }) => filter,
  columns: [
    ["Filter", "name", ({ filter }) => link(filter.startsWith("$share/") ? address("group", { name: filter }) : address("topics", { search: filter }), untrusted(filter, 400))],
    ["QoS", "number", ({ qos }) => count(qos)],
  ],
};

/**
 * @template {Client | Session} Item
 * @param {"clients" | "sessions"} route
 * @param {string} id
 * @param {string} user
 * @returns {Promise<Item | undefined>}
 */
async function lookUp(route, id, user) {
  const prefix = shortened(id);
  /** @type {{ items: Item[] }} */
  const { items } = await read(route, { limit: 1000, ...(prefix === id ? { client_id: id } : { prefix }) });
  return items.find((item) => item.client_id === id && (item.user ?? "") === user);
}

/** @type {Page} */
export function clientPage(root, signal) {
  const [id, user] = [parameter("id") ?? "", parameter("user") ?? ""];
  /** @type {Details<{ session: Session, client?: Client }>} */
  const details = {
    kind: "Client",
    name: id,
    absent: "It is not connected, and has no session.",
    async read() {
      /** @type {Session | undefined} */
      const session = await lookUp("sessions", id, user);
      return session ? { session, client: session.connected ? await lookUp("clients", id, user) : undefined } : null;
    },
    facts: ({ session, client }) => [
      ["State", stacked(sessionState(session), client ? `for ${duration(client.connected_seconds)}` : null)],
      ["User", untrustedIfAny(session.user) ?? note("none")],
      ["Session", stacked(lifetime(session), session.replaying ? "replaying history" : null)],
      ["From", client ? stacked(client.address ?? "this process", `MQTT ${client.protocol}`) : null],
      ["Keep-alive", client ? (client.keep_alive_seconds ? `${count(client.keep_alive_seconds)} s` : "none") : null],
      ["Dropped", client ? stacked(count(client.dropped), client.pending_bytes ? `${bytes(client.pending_bytes)} unsent` : null) : null],
      ...backlogFacts(session.backlog),
    ],
    actions: ({ client }) => [...(client ? [disconnect(id, user)] : []), dropSession(id, user)],
  };
  const [subscriptions, events] = [card("Subscriptions", []), card("Recent events", [])];
  root.append(detailsCard(details, signal), html("div", { class: "pair" }, subscriptions, events), backlogCard({ kind: "session", name: id, user }, signal), traceCard(id, signal));
  /** @type {Source<Subscription>["read"]} */
  const readSubscriptions = async (from, limit) => (await read("subscriptions", { client_id: id, user, from, limit }).catch(unlessAbsent)) ?? { items: [], next: null };
  new Pager(subscriptions, SUBSCRIPTIONS, { read: readSubscriptions, name: "subscriptions" }, signal);
  new Pager(events, eventLayout(false), { read: (from, limit) => read("events", { client_id: id, from, limit }), name: "events", pageItems: 8 }, signal);
}

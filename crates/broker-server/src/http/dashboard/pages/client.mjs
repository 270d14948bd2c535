// One client: its connection, its session and its subscriptions.

import { disconnect, dropSession } from "../actions.mjs";
import { address, parameter } from "../address.mjs";
import { read, unlessAbsent } from "../api.mjs";
import { card, link, note, stacked, untrusted, untrustedIfAny } from "../dom.mjs";
import { bytes, count, duration } from "../format.mjs";
import { backlogFacts, lifetime, sessionState } from "../parts/cells.mjs";
import { detailsCard } from "../parts/details.mjs";
import { Pager } from "../parts/pager.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Client, Session, Subscription } from "../types.mjs" */

/** A longer client id is looked up by its start, since it may not fit in a URL. */
const PREFIX_CHARACTERS = 1000;

/** @type {Layout<Subscription>} */
const SUBSCRIPTIONS = {
  empty: "It has none.",
  key: ({ filter }) => filter,
  columns: [
    ["Filter", "name", ({ filter }) => link(filter.startsWith("$share/") ? address("group", { name: filter }) : address("retained", { search: filter }), untrusted(filter, 400))],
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
  const prefix = Array.from(id).slice(0, PREFIX_CHARACTERS).join("");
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
      ["Session", lifetime(session)],
      ["From", client ? stacked(client.address ?? "this process", `MQTT ${client.protocol}`) : null],
      ["Keep-alive", client ? (client.keep_alive_seconds ? `${count(client.keep_alive_seconds)} s` : "none") : null],
      ["Dropped", client ? stacked(count(client.dropped), client.pending_bytes ? `${bytes(client.pending_bytes)} unsent` : null) : null],
      ...backlogFacts(session.backlog),
    ],
    actions: ({ client }) => [...(client ? [disconnect(id, user)] : []), dropSession(id, user)],
  };
  const subscriptions = card("Subscriptions", []);
  root.append(detailsCard(details, signal), subscriptions);
  /** @type {import("../parts/pager.mjs").Source<Subscription>["read"]} */
  const readSubscriptions = async (from, limit) => (await read("subscriptions", { client_id: id, user, from, limit }).catch(unlessAbsent)) ?? { items: [], next: null };
  new Pager(subscriptions, SUBSCRIPTIONS, { read: readSubscriptions, name: "subscriptions" }, signal);
}

// Recent events: of one client, or of all.

import { clientAddress } from "../address.mjs";
import { link, note, stacked, state, untrusted, untrustedIfAny } from "../dom.mjs";
import { capitalised, count, counted, moment } from "../format.mjs";
import { readerAddress } from "./cells.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { ClientEvent } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/** @type {Record<string, "good" | "warn" | "bad">} */
const TONES = { connected: "good", disconnected: "warn", refused: "bad", dropped: "bad" };

/** @type {(event: ClientEvent) => Content[]} */
function story(event) {
  const subject = untrustedIfAny(event.topic ?? event.filter ?? null, 200);
  const reason = untrusted(capitalised(event.reason ?? ""), 400);
  switch (event.event) {
    case "connected":
      return stacked(event.address ?? "From this process", `MQTT ${event.protocol}, ${event.session_present ? "resuming its session" : "with a new session"}`);
    case "subscribed":
      return [subject ?? "", " ", note(`at QoS ${count(event.qos)}`)];
    case "unsubscribed":
      return [subject ?? ""];
    case "refused":
      return stacked(reason, note(event.action ?? "various requests", " ", subject ?? "", (event.count ?? 1) > 1 ? `, ${count(event.count)} times` : ""));
    case "dropped":
      return stacked(reason, event.count ? counted(event.count, "message") : subject);
    default:
      return [reason];
  }
}

/** @type {(event: ClientEvent) => Content} A group, a dispatcher or a bridge has a reserved name in place of a client id. */
function whom({ client_id, user }) {
  const [, kind, name] = /^\$(dispatcher|bridge)\/(.*)/s.exec(client_id) ?? (client_id.startsWith("$share/") ? ["", "group", client_id] : []);
  return client_id === "" ? note("unknown") : link(kind && name ? readerAddress({ kind, name }) : clientAddress(client_id, user), untrusted(client_id));
}

/** @type {(withClient: boolean) => Layout<ClientEvent>} */
export function eventLayout(withClient) {
  /** @type {Layout<ClientEvent>["columns"]} */
  const client = [["Client id", "name", (event) => stacked(whom(event), untrustedIfAny(event.user, 40))]];
  return {
    empty: "The broker remembers none.",
    key: (event) => JSON.stringify(event),
    columns: [
      ["Time", "time", ({ time }) => moment(time)],
      ...(withClient ? client : []),
      ["Event", "time", ({ event }) => state(TONES[event] ?? "idle", event)],
      ["Details", "payload", story],
    ],
  };
}

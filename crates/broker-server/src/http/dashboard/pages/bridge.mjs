// One bridge: its state, its lanes and links, and the backlog of one lane.

import { dropSession, onBridge } from "../actions.mjs";
import { address, parameter } from "../address.mjs";
import { readNamed } from "../api.mjs";
import { card, link, note, stacked, state, untrusted, untrustedIfAny, update } from "../dom.mjs";
import { bytes, count, eachSecond } from "../format.mjs";
import { backlogCard } from "../parts/backlog.mjs";
import { BACKLOG_COLUMNS, backlogFacts, bridgeState, bridgeStory, budgetUse, DEFAULT_LANE, laneReader, letterCount } from "../parts/cells.mjs";
import { detailsCard } from "../parts/details.mjs";
import { Table } from "../parts/table.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { Layout } from "../parts/table.mjs" */
/** @import { Bridge, Lane, Link } from "../types.mjs" */

/** @type {Layout<Lane & { isAbandoned: boolean }>} A lane is abandoned once its whole bridge has been removed. */
const LANES = {
  empty: "It has none.",
  key: ({ name }) => name,
  columns: [
    ["Lane", "name", ({ bridge, name }) => link(address("bridge", { name: bridge, lane: name }), untrusted(name))],
    ["State", "text", ({ removed, isAbandoned, connected }) => (removed || isAbandoned ? state("idle", "removed") : connected ? state("good", "flowing") : state("warn", "waiting"))],
    ...BACKLOG_COLUMNS,
    ["Sent", "number", ({ messages_sent, messages_replaced }) => stacked(count(messages_sent), messages_replaced ? `${count(messages_replaced)} replaced` : null)],
    ["Received", "number", (lane) => count(lane.messages_received)],
  ],
  actions: ({ bridge, name, isAbandoned }) => (isAbandoned ? [dropSession(`$bridge/${laneReader(bridge, name)}`, "")] : []),
};

/** @type {Layout<Link>} */
const LINKS = {
  empty: "It has none.",
  key: ({ name }) => name,
  columns: [
    ["Link", "name", ({ name, url }) => stacked(untrusted(name), name === url ? null : untrusted(url))],
    ["State", "text", ({ in_use, last_failure }) => (in_use ? state("good", "in use") : stacked(last_failure ? state("warn", "failed") : state("idle", "not in use"), untrustedIfAny(last_failure, 200)))],
    ["Lanes", "text", ({ lanes }) => untrusted(lanes.join(", "), 200)],
    ["Budget", "text", ({ budget }) => budgetUse(budget) ?? note("none")],
    ["Sent", "number", ({ bytes_sent, max_bytes_per_second }) => stacked(bytes(bytes_sent), max_bytes_per_second === null ? null : `${eachSecond(bytes)(max_bytes_per_second)} at most`)],
    ["Received", "number", ({ bytes_received }) => bytes(bytes_received)],
  ],
};

/** @type {Page} */
export function bridgePage(root, signal) {
  const [name, lane] = [parameter("name") ?? "", parameter("lane") ?? DEFAULT_LANE];
  const [laneCard, linkCard] = [card("Lanes", [note("The most urgent first. Choose one to see its backlog.")]), card("Links", [note("The first that is up is used.")])];
  const [lanes, links] = [new Table(laneCard, LANES), new Table(linkCard, LINKS)];
  const backlog = backlogCard({ kind: "bridge", name: laneReader(name, lane) }, signal);
  laneCard.hidden = linkCard.hidden = true;
  /** @type {Details<Bridge>} */
  const details = {
    kind: "Bridge",
    name,
    absent: "There is no such bridge.",
    read: () => readNamed("bridges", name),
    facts: (bridge) => [
      ["State", stacked(bridgeState(bridge), bridgeStory(bridge))],
      ["Sent", stacked(count(bridge.messages_sent), `${bytes(bridge.link_bytes_sent)} on the link`)],
      ["Received", stacked(count(bridge.messages_received), `${bytes(bridge.link_bytes_received)} on the link`)],
      ...backlogFacts(bridge.backlog),
      ["Budget", budgetUse(bridge.budget)],
      ["Dead letters", letterCount("bridge", name, bridge.dead_letters)],
    ],
    actions: onBridge,
    seen(bridge) {
      lanes.show(bridge?.lanes.map((own) => ({ ...own, isAbandoned: bridge.state === "removed" })) ?? []);
      links.show(bridge?.links ?? []);
      [laneCard.hidden, linkCard.hidden] = [!bridge?.lanes.some((own) => own.name !== DEFAULT_LANE), !bridge?.links.length];
      const title = backlog.querySelector("h2");
      if (title) update(title, ...(laneCard.hidden ? ["Backlog"] : ["Backlog of the lane ", untrusted(lane)]));
    },
  };
  root.append(detailsCard(details, signal), laneCard, backlog, linkCard);
}

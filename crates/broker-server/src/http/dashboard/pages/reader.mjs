// The page of a shared group or a dispatcher: how it is doing, and its backlog.

import { onDispatcher } from "../actions.mjs";
import { address, parameter } from "../address.mjs";
import { read, readNamed } from "../api.mjs";
import { link, stacked, untrusted } from "../dom.mjs";
import { count, moment } from "../format.mjs";
import { backlogCard } from "../parts/backlog.mjs";
import { backlogFacts, delivered, dispatcherState, letterCount } from "../parts/cells.mjs";
import { detailsCard } from "../parts/details.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { Dispatcher, Group } from "../types.mjs" */

/** @type {Page} */
export function groupPage(root, signal) {
  const name = parameter("name") ?? "";
  /** @type {Details<Group>} */
  const details = {
    kind: "Group",
    name,
    absent: "There is no such group.",
    async read() {
      /** @type {{ items: Group[] }} */
      const { items } = await read("groups", { search: name, limit: 1 });
      return items.find(({ filter }) => filter === name) ?? null;
    },
    facts: (group) => [
      ["Members online", stacked(count(group.members_connected), link(address("sessions", { search: name }), "List all members"))],
      ...backlogFacts(group.backlog),
      ["State", group.replaying ? "replaying history" : null],
    ],
  };
  root.append(detailsCard(details, signal), backlogCard({ kind: "group", name }, signal));
}

/** @type {Page} */
export function dispatcherPage(root, signal) {
  const name = parameter("name") ?? "";
  /** @type {Details<Dispatcher>} */
  const details = {
    kind: "Dispatcher",
    name,
    absent: "There is no such dispatcher.",
    read: () => readNamed("dispatchers", name),
    facts: (dispatcher) => [
      ["State", dispatcherState(dispatcher)],
      ["Topics", stacked(count(dispatcher.topics), dispatcher.topics_suspended ? `${count(dispatcher.topics_suspended)} suspended` : null)],
      ["Delivered", delivered(dispatcher)],
      ...backlogFacts(dispatcher.backlog),
      ["Dead letters", letterCount("dispatcher", name, dispatcher.dead_letters)],
      ["Loops cut", dispatcher.loops_cut ? count(dispatcher.loops_cut) : null],
      ["Last failure", dispatcher.last_failure === null ? null : stacked(untrusted(dispatcher.last_failure, 2000), dispatcher.last_failure_at && moment(dispatcher.last_failure_at))],
    ],
    actions: onDispatcher,
  };
  root.append(detailsCard(details, signal), backlogCard({ kind: "dispatcher", name, topic: parameter("topic") ?? undefined }, signal));
}

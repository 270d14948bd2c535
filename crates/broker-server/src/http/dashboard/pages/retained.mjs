// One retained message, with all of its payload.

import { deleteRetained } from "../actions.mjs";
import { parameter, topicAddress } from "../address.mjs";
import { ask, unlessAbsent } from "../api.mjs";
import { link } from "../dom.mjs";
import { count, duration } from "../format.mjs";
import { detailsCard } from "../parts/details.mjs";
import { propertyFacts } from "../parts/message.mjs";
import { PayloadView } from "../parts/payload.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { WholeRetained } from "../types.mjs" */

/** @type {Page} */
export function retainedPage(root, signal) {
  const [topic, view] = [parameter("topic") ?? "", new PayloadView()];
  /** @type {Details<WholeRetained>} */
  const details = {
    kind: "Retained message",
    name: topic,
    absent: "The topic has no retained message.",
    read: () => ask("retained/read", { topic }).catch(unlessAbsent),
    facts: ({ qos, expires_in_seconds, properties }) => [
      ["Topic", link(topicAddress(topic), "Show it live")],
      ["QoS", count(qos)],
      ["Expires", expires_in_seconds === null ? "never" : `in ${duration(expires_in_seconds)}`],
      ...propertyFacts(properties),
    ],
    actions: (message) => [deleteRetained(message)],
    more: [view.element],
    seen: (message) => message && view.show(message),
  };
  root.append(detailsCard(details, signal));
}

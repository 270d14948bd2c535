// One dead letter, with all of its payload.

import { onLetter } from "../actions.mjs";
import { parameter } from "../address.mjs";
import { read } from "../api.mjs";
import { untrusted } from "../dom.mjs";
import { count, moment } from "../format.mjs";
import { detailsCard } from "../parts/details.mjs";
import { PayloadView } from "../parts/payload.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Details } from "../parts/details.mjs" */
/** @import { DeadLetter } from "../types.mjs" */

/** @type {Page} */
export function letterPage(root, signal) {
  const [id, queue, view] = [parameter("id") ?? "", parameter("queue"), new PayloadView()];
  /** @type {Details<DeadLetter>} */
  const details = {
    kind: "Dead letter",
    name: id,
    absent: "It has been replayed or purged.",
    async read() {
      /** @type {{ items: DeadLetter[] }} */
      const { items } = await read("dead-letters", { queue, raw: "true", from: id, limit: 1 });
      return items.find((letter) => String(letter.id) === id) ?? null;
    },
    facts: ({ message, dispatcher, time, attempts, cause }) => [
      ["Topic", untrusted(message.topic.name, 400)],
      ["For", untrusted(dispatcher)],
      ["Given up", moment(time)],
      ["Attempts", count(attempts)],
      ["Cause", untrusted(cause, 2000)],
    ],
    actions: (letter) => (queue === null ? onLetter(letter) : []),
    more: [view.element],
    seen: (letter) => letter && view.show({ payload: letter.message.content, encoding: letter.message.encoding }),
  };
  root.append(detailsCard(details, signal));
}

// What can be done to a row or a reader. Each action asks the broker what would be lost, asks the user to confirm, and changes no more than that.

import { ask, change, read } from "./api.mjs";
import { counted, coverageNote } from "./format.mjs";
import { DEFAULT_LANE } from "./parts/cells.mjs";

/** @import { Bridge, DeadLetter, Dispatcher, Loss, Message, Page, ReaderName, Retained, Rewound } from "./types.mjs" */
/** @import { Action } from "./parts/dialog.mjs" */

/** @type {(loss: Loss) => string} */
function sessionEffect({ messages, groups }) {
  const ended = groups ? `, the ${counted(groups, "shared group")} whose last member it is,` : "";
  return `Its subscriptions${ended} and ${counted(messages, "message")} are lost for good, as is whatever comes for them from now on.`;
}

/** @type {(client_id: string, user: string) => Action} The user is empty if there is none. */
export const dropSession = (client_id, user) => ({
  verb: "Drop",
  subject: client_id,
  async prepare() {
    /** @type {Loss} */
    const loss = await ask("sessions/loss", { client_id, user });
    return {
      question: "Drop this session?",
      effect: sessionEffect(loss),
      request: () => change("POST", "sessions/drop", { client_id, user, max_groups: loss.groups }),
    };
  },
});

/** @type {(client_id: string, user: string) => Action} The user is empty if there is none. */
export const disconnect = (client_id, user) => ({
  verb: "Disconnect",
  subject: client_id,
  async prepare() {
    /** @type {Loss} */
    const loss = await ask("sessions/loss", { client_id, user });
    const session = loss.follows_disconnect ? `ends. ${sessionEffect(loss)}` : "stays.";
    return {
      question: "Disconnect this client?",
      effect: `Its will is published, and its session ${session} It may connect again.`,
      request: () => change("POST", "clients/disconnect", { client_id, user, max_groups: loss.follows_disconnect ? loss.groups : 0 }),
    };
  },
});

/** @type {(message: Pick<Retained, "topic" | "id">) => Action} */
export const deleteRetained = ({ topic, id }) => ({
  verb: "Delete",
  subject: topic,
  prepare: () => ({
    question: "Delete this retained message?",
    effect: "New subscribers will get no value for the topic.",
    request: () => change("POST", "retained/delete", { topic, id }),
  }),
});

/** @type {(dispatcher: string) => Action} */
const dropCheckpoints = (dispatcher) => ({
  verb: "Drop",
  subject: dispatcher,
  async prepare() {
    /** @type {Page<Dispatcher>} */
    const { items } = await read("dispatchers", { dispatcher });
    const [{ running, topics_suspended, messages_suspended }] = items;
    // A removed dispatcher keeps gaining topics until it is dropped, so only a running one gets a limit.
    const query = new URLSearchParams({ dispatcher, ...(running && { max_topics: String(topics_suspended) }) });
    const lost = `It loses ${counted(messages_suspended, "message")} in ${counted(topics_suspended, "topic")} for good`;
    return {
      question: running ? "Drop its suspended checkpoints?" : "Forget this dispatcher?",
      effect: `${lost}, and whatever comes for it there from now on.`,
      request: () => change("DELETE", `dispatchers?${query}`),
    };
  },
});

/** @type {(letter: DeadLetter) => Action[]} */
export const onLetter = ({ id, message }) => [
  {
    verb: "Replay",
    subject: message.topic.name,
    prepare: () => ({ question: "Replay this dead letter?", effect: "It is sent again.", request: () => change("POST", `dead-letters/${id}/replay`) }),
  },
  {
    verb: "Purge",
    subject: message.topic.name,
    prepare: () => ({ question: "Purge this dead letter?", effect: "It is lost for good.", request: () => change("DELETE", `dead-letters/${id}`) }),
  },
];

/** @type {(kind: "dispatcher" | "bridge" | "queue", owner: string, letters: number) => Action[]} */
export function onAllLetters(kind, owner, letters) {
  /** @type {(verb: string, effect: string, method: "POST" | "DELETE", route: string) => Action} */
  const action = (verb, effect, method, route) => ({
    verb: `${verb} all`,
    subject: owner,
    async prepare() {
      /** @type {{ count: number, through: number }} */
      const { count, through } = await read("dead-letters/count", { [kind]: owner });
      return {
        question: `${verb} ${counted(count, "dead letter")}?`,
        effect: `${effect} Any that come after this question stay.`,
        request: () => change(method, `${route}?${new URLSearchParams({ [kind]: owner, through: String(through) })}`),
      };
    },
  });
  const purged = kind === "queue" ? "This queue will never hand them over. Their copies under Dead letters, if any, stay." : "They are lost for good.";
  const actions = [action("Replay", "They are sent again, oldest first.", "POST", "dead-letters/replay"), action("Purge", purged, "DELETE", "dead-letters")];
  return letters ? actions : [];
}

/** @type {(dispatcher: Dispatcher) => Action[]} */
export const onDispatcher = ({ name, running, topics_suspended, dead_letters }) => [
  ...onAllLetters("dispatcher", name, dead_letters),
  ...(topics_suspended || !running ? [dropCheckpoints(name)] : []),
];

/** @type {(bridge: Bridge) => Action[]} */
export const onBridge = ({ name, state, lanes, dead_letters }) => [
  ...onAllLetters("bridge", name, dead_letters),
  // One with named lanes is dropped lane by lane, on its own page.
  ...(state === "removed" && lanes.every((lane) => lane.name === DEFAULT_LANE) ? [dropSession(`$bridge/${name}`, "")] : []),
];

/** @type {(filter: string) => Action} */
export const deleteAllRetained = (filter) => ({
  verb: "Delete all",
  subject: filter,
  async prepare() {
    /** @type {{ count: number, through: number }} */
    const { count, through } = await ask("retained/count", { filter });
    return {
      question: `Delete ${counted(count, "retained message")}?`,
      effect: "New subscribers will get no value for their topics. Any that come after this question stay.",
      request: () => change("POST", "retained/purge", { filter, through }),
    };
  },
});

/** @type {(reader: ReaderName, message: Message) => Action} */
export const skip = (reader, { topic, offset }) => ({
  verb: "Skip",
  subject: topic,
  prepare: () => ({
    question: "Skip this message?",
    effect: `This ${reader.kind} goes on without it, and it is kept as a dead letter. Other readers still get it.`,
    request: () => change("POST", "backlogs/skip", { ...reader, offset }),
  }),
});

/** @type {(reader: ReaderName, position: string, when: string) => Action} */
export const rewind = ({ kind, name, user }, position, when) => ({
  verb: "Rewind",
  subject: name,
  async prepare() {
    /** @type {Rewound} */
    const { messages, counted_all, coverage } = await ask("backlogs/rewind", { kind, name, user, position, dry_run: true });
    return {
      question: `Send it ${counted_all ? "" : "at least "}${counted(messages, "message")} from the history?`,
      effect: `It gets what is kept of all its topics from ${when}, even what it has had, and then goes on as before. ${coverageNote(coverage)}`,
      request: () => change("POST", "backlogs/rewind", { kind, name, user, position }).then(() => ({ rewound: 1 })),
    };
  },
});

// The card that looks into one reader's backlog, skips a message of it, and rewinds the reader into the history.

import { topicAddress } from "../address.mjs";
import { rewind, skip } from "../actions.mjs";
import { ask, read, unlessAbsent } from "../api.mjs";
import { button, card, html, link, note, select, state, untrusted } from "../dom.mjs";
import { bytes, moment } from "../format.mjs";
import { perform } from "./dialog.mjs";
import { payloadButton, PREVIEW_BYTES } from "./message.mjs";
import { Pager } from "./pager.mjs";
import { positionIn, setTime, timeBox } from "./range.mjs";

/** @import { Message, Page, ReaderName } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/** @typedef {Message & { in_flight: boolean }} Waiting */

/** @type {[position: string, words: string][]} */
const POSITIONS = [["-5m", "5 minutes ago"], ["-1h", "an hour ago"], ["-24h", "24 hours ago"], ["earliest", "the earliest that is kept"], ["time", "a time…"]];

/** @type {(reader: ReaderName, changed: () => unknown) => HTMLElement} It stays hidden on a broker with no history. */
function rewindControls(reader, changed) {
  const [menu, time] = [select("Rewind to", POSITIONS, "-1h"), timeBox("Time to rewind to")];
  setTime(time, Date.now() - 3_600_000);
  time.hidden = true;
  menu.addEventListener("change", () => (time.hidden = menu.value !== "time"));
  const press = button("Rewind", async () => {
    const position = time.hidden ? menu.value : positionIn(time);
    if (position === null) return time.focus();
    if (await perform(rewind(reader, position, time.hidden ? menu.selectedOptions[0].text : moment(position)))) changed();
  });
  const controls = html("span", { class: "controls", hidden: "" }, note("Send again from"), menu, time, press);
  const reveal = (/** @type {Page<unknown> | undefined} */ histories) => void (controls.hidden = histories?.items.length === 0);
  read("histories").then(reveal, () => reveal(undefined));
  return controls;
}

/** @type {(reader: ReaderName, signal: AbortSignal) => HTMLElement} */
export function backlogCard(reader, signal) {
  /** @type {(query: object) => Promise<Page<Waiting>>} */
  const look = async (query) => (await ask("backlogs/show", { ...reader, raw: true, ...query }).catch(unlessAbsent)) ?? { items: [], next: null };
  /** @type {(message: Message) => Promise<Message | undefined>} */
  const readWhole = async ({ offset }) => (await look({ from: offset, limit: 1 })).items.find((found) => found.offset === offset);
  /** @type {Layout<Waiting>} */
  const layout = {
    empty: "No stored message waits for it.",
    key: ({ offset }) => String(offset),
    columns: [
      ["Topic", "name", ({ topic }) => link(topicAddress(topic), untrusted(topic))],
      ["Payload", "payload", (message) => payloadButton(message, { readWhole: () => readWhole(message) })],
      ["Size", "number", ({ payload_bytes }) => bytes(payload_bytes)],
      ["Published", "time", ({ time }) => (time ? moment(time) : note("time unknown"))],
      ["State", "time", ({ in_flight }) => (in_flight ? state("warn", "in flight") : state("idle", "waiting"))],
    ],
    actions: (message) => [skip(reader, message)],
  };
  const title = reader.topic ? html("span", {}, "Backlog in ", untrusted(reader.topic)) : "Backlog";
  const made = card(title, [rewindControls(reader, () => pager.restart())]);
  const source = { read: (/** @type {string | null} */ from, /** @type {number} */ limit) => look({ from: Number(from), limit, max_payload_bytes: PREVIEW_BYTES }), name: "backlog", pageItems: 10 };
  const pager = new Pager(made, layout, source, signal);
  return made;
}

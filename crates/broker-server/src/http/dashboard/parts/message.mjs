// A message in a list, and the dialog that shows all of it.

import { clientAddress, topicAddress } from "../address.mjs";
import { explain } from "../api.mjs";
import { button, faultLine, find, html, link, showFacts, stacked, untrusted, untrustedIfAny, update } from "../dom.mjs";
import { capitalised, count, moment } from "../format.mjs";
import { PayloadView, preview } from "./payload.mjs";

/** @import { Content } from "../dom.mjs" */
/** @import { Message } from "../types.mjs" */
/** @import { Payload } from "./payload.mjs" */

/** @typedef {Payload & Partial<Omit<Message, keyof Payload>> & { topic: string }} Shown As much of a message as is known. */

/** How much of each payload a list asks for. */
export const PREVIEW_BYTES = 1024;
/** A message may have thousands. */
const PROPERTIES_SHOWN = 100;

const dialog = find("message", HTMLDialogElement);
dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());

/** @type {() => void} */
export const closeMessage = () => dialog.close();

/** @type {(message: Pick<Shown, "client_id" | "user">) => Content[] | null} */
export const sender = ({ client_id, user }) => (client_id ? stacked(link(clientAddress(client_id, user ?? null), untrusted(client_id, 40)), untrustedIfAny(user ?? null, 40)) : null);

/** @type {(properties: Message["properties"] | undefined) => [name: Content, value: Content][]} */
export function propertyFacts(properties) {
  const { user_properties = [], ...standard } = properties ?? {};
  /** @type {[name: Content, value: Content][]} */
  const facts = Object.entries(standard).map(([name, value]) => [capitalised(name.replaceAll("_", " ")), untrusted(String(value), 2000)]);
  for (const [name, value] of user_properties.slice(0, PROPERTIES_SHOWN)) facts.push([html("code", {}, untrusted(name, 200)), untrusted(value, 2000)]);
  if (user_properties.length > PROPERTIES_SHOWN) facts.push(["More user properties", count(user_properties.length - PROPERTIES_SHOWN)]);
  return facts;
}

/**
 * The start of a message's payload, as a button that shows the whole message.
 * @param {Shown} message
 * @param {{ readWhole?: () => Promise<Shown | undefined>, href?: string }} [more] `href` is the message's own address.
 * @returns {HTMLElement}
 */
export function payloadButton(message, { readWhole, href } = {}) {
  const made = html("button", { type: "button", class: "plain", "aria-haspopup": "dialog" }, preview(message));
  made.addEventListener("click", async () => {
    const [facts, fault, view] = [html("dl", { class: "facts" }), faultLine(), new PayloadView()];
    showFacts(facts, [
      ["Time", message.time ? moment(message.time) : null],
      ["From", sender(message)],
      ["QoS", count(message.qos)],
      ["Retain", message.retain === undefined ? null : message.retain ? "yes" : "no"],
      ["Offset", message.offset === undefined ? null : href ? link(href, String(message.offset)) : String(message.offset)],
      ...propertyFacts(message.properties),
    ]);
    view.show(message);
    const heading = html("div", { class: "heading" }, html("h2", {}, link(topicAddress(message.topic), untrusted(message.topic, 400))), button("Close", closeMessage));
    dialog.replaceChildren(heading, facts, fault, view.element);
    dialog.showModal();
    try {
      if (readWhole && view.isCut()) view.show((await readWhole()) ?? message);
    } catch (error) {
      update(fault, `The rest cannot be read: ${explain(error)}.`);
    }
  });
  return made;
}

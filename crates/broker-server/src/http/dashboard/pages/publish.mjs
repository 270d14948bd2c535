// The form that publishes a message.

import { parameter, remember } from "../address.mjs";
import { ask, change, explain, Silence, unlessAbsent } from "../api.mjs";
import { button, card, html, note, select, textBox, untrusted, update } from "../dom.mjs";
import { capitalised, clock } from "../format.mjs";
import { isJson } from "../json.mjs";
import { perform } from "../parts/dialog.mjs";
import { bytesOf, hex } from "../parts/payload.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Payload } from "../parts/payload.mjs" */

/** @type {[value: string, words: string][]} */
const FORMATS = [["text", "Text"], ["json", "JSON"], ["hex", "Hex"], ["base64", "Base64"]];

/** @type {(text: string, format: string) => { payload: string, encoding: "utf-8" | "base64" }} Throws if `text` is not in that format. */
function encode(text, format) {
  if (format === "json" && !isJson(text)) throw new Error("the payload is not valid JSON");
  if (format === "text" || format === "json") return { payload: text, encoding: "utf-8" };
  const digits = text.replace(/\s/g, "");
  if (format === "base64") return { payload: digits, encoding: "base64" };
  if (digits.length % 2 || /[^\da-f]/i.test(digits)) throw new Error("the payload is not pairs of hexadecimal digits, such as 0a ff");
  return { payload: btoa(digits.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16)))), encoding: "base64" };
}

/** @type {(words: string, control: HTMLElement) => HTMLElement} */
const labelled = (words, control) => html("label", {}, note(words), control);

/**
 * @param {string | HTMLInputElement} topic The topic, or the box that it is typed in.
 * @param {() => Payload | undefined} [last] The topic's last payload, for the user to start from.
 * @returns {HTMLFormElement}
 */
export function publishForm(topic, last) {
  const text = html("textarea", { rows: 5, "aria-label": "Payload to publish", spellcheck: "false", autocapitalize: "off" });
  const [format, qos] = [select("Format", FORMATS, "text"), select("QoS", [["0", "0"], ["1", "1"], ["2", "2"]], "1")];
  const [retain, outcome] = [html("input", { type: "checkbox" }), html("p", { role: "status" })];
  const submit = html("button", { class: "primary", title: "Ctrl+Enter" }, "Publish");
  const options = html("div", { class: "controls" }, labelled("Format", format), labelled("QoS", qos), html("label", {}, retain, "Retain"), ...(last ? [button("Fill in the last payload", fillIn)] : []), submit);
  const form = html("form", { class: "publish" }, ...(typeof topic === "string" ? [] : [labelled("Topic", topic)]), labelled("Payload", text), options, outcome);

  /** @type {() => void} */
  function fillIn() {
    const message = last?.();
    if (!message) return;
    const data = bytesOf(message);
    if (data.length < (message.payload_bytes ?? 0)) return update(outcome, html("span", { class: "bad" }, "Only the start of the last payload is known."));
    // A text area would change every carriage return.
    const isText = message.encoding !== "base64" && !message.payload.includes("\r");
    [text.value, format.value] = isText ? [message.payload, isJson(message.payload) ? "json" : "text"] : [hex(data), "hex"];
    text.focus();
  }

  /** @type {() => Promise<void>} */
  async function publish() {
    const name = typeof topic === "string" ? topic : topic.value;
    const message = { topic: name, ...encode(text.value, format.value), qos: Number(qos.value), retain: retain.checked };
    const request = () => change("POST", "publish", message);
    if (message.retain && message.payload === "" && (await ask("retained/read", { topic: name }).catch(unlessAbsent))) {
      const question = { question: "Delete the retained message?", effect: "Publishing an empty retained message deletes the one that the topic has.", request };
      return void (await perform({ verb: "Publish", subject: name, prepare: () => question }));
    }
    await request();
    update(outcome, html("span", { class: "good" }, `Published at ${clock(new Date())}, and on disk.`));
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (submit.ariaDisabled === "true") return;
    submit.ariaDisabled = "true";
    update(outcome);
    try {
      await publish();
    } catch (error) {
      const doubt = error instanceof Silence ? " The message may have been published." : "";
      update(outcome, html("span", { class: "bad" }, untrusted(`${capitalised(explain(error))}.${doubt}`, 400)));
    }
    submit.ariaDisabled = "false";
  });
  text.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && form.requestSubmit());
  return form;
}

/** @type {Page} */
export function publishPage(root) {
  const topic = textBox("Topic", parameter("topic"));
  [topic.required, topic.placeholder] = [true, "site/7/valve"];
  topic.addEventListener("input", () => remember({ topic: topic.value || null }));
  root.appendChild(card("Publish a message", [], publishForm(topic))).classList.add("narrow");
}

// Shows a payload exactly as it was sent: as indented JSON, as text, or in hexadecimal.

import { button, html, note, spelled, untrusted, update } from "../dom.mjs";
import { bytes, count } from "../format.mjs";
import { indented, isJson } from "../json.mjs";

/** @import { Content } from "../dom.mjs" */

/**
 * A payload as the API gives it. `payload_bytes` is the size of the whole, of which `payload` may be only the start.
 * @typedef {{ payload: string, encoding?: string | null, payload_bytes?: number }} Payload
 * @typedef {"JSON" | "Text" | "Hex"} Form
 */

/** How many characters are laid out at first. A browser takes seconds over megabytes. */
const FIRST_CHARACTERS = 16_384;
const HEX_ROW_BYTES = 16;

/** @type {(payload: Payload) => Uint8Array<ArrayBuffer>} */
export const bytesOf = ({ payload, encoding }) =>
  encoding === "base64" ? Uint8Array.from(atob(payload), (character) => character.charCodeAt(0)) : new TextEncoder().encode(payload);

/** @type {(data: Uint8Array) => string} */
export const hex = (data) => Array.from(data, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/** @type {(message: Payload, limit?: number) => HTMLElement} The start of a payload, for a row of a list. */
export function preview({ payload, encoding, payload_bytes }, limit = 160) {
  if (payload === "") return note(payload_bytes ? "not kept" : "empty");
  const isBinary = encoding === "base64";
  const start = isBinary ? hex(bytesOf({ payload: payload.slice(0, 32), encoding })) : Array.from(payload.slice(0, 2 * limit)).slice(0, limit).join("");
  const isCut = (isBinary ? payload.length > 32 : start.length < payload.length) || bytesOf({ payload, encoding }).length < (payload_bytes ?? 0);
  // A line break is common in a payload, so it gets a short sign in place of its code point.
  const text = start.split(/\r?\n/).flatMap((line, index) => [...(index ? [html("mark", {}, "↵")] : []), untrusted(line, limit)]);
  return html("code", { class: isBinary ? "binary" : "" }, ...text, ...(isCut ? [html("mark", {}, "…")] : []));
}

/** @typedef {(message: Payload, limit: number) => { content: Content[], isWhole: boolean }} Layout */

/** @type {Record<Form, Layout>} */
const LAYOUTS = {
  JSON({ payload }, limit) {
    /** @type {Content[]} */
    const content = [];
    let left = limit;
    for (const { kind, text, space, path } of indented(payload)) {
      const shown = text.slice(0, Math.max(0, left));
      content.push(space, kind === "mark" ? shown : html("bdi", { class: kind, dir: "ltr", ...(kind === "number" && path.length < 200 && { "data-path": path }) }, joined(spelled(shown))));
      if (shown !== text) return { content, isWhole: false };
      left -= space.length + text.length;
    }
    return { content, isWhole: true };
  },
  Text: ({ payload }, limit) => ({ content: spelled(payload.slice(0, limit), "\n\t"), isWhole: payload.length <= limit }),
  Hex(message, limit) {
    const [data, rows] = [bytesOf(message), /** @type {string[]} */ ([])];
    for (let start = 0; start < Math.min(data.length, limit / 4); start += HEX_ROW_BYTES) {
      const row = data.subarray(start, start + HEX_ROW_BYTES);
      const letters = Array.from(row, (byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : "·")).join("");
      rows.push(`${start.toString(16).padStart(6, "0")}  ${hex(row).padEnd(3 * HEX_ROW_BYTES)} ${letters}`);
    }
    return { content: [rows.join("\n")], isWhole: data.length <= limit / 4 };
  },
};

/** @type {(parts: Content[]) => DocumentFragment} There may be too many parts to pass as arguments. */
function joined(parts) {
  const fragment = new DocumentFragment();
  for (const part of parts) if (part !== "") fragment.append(part);
  return fragment;
}

export class PayloadView {
  /** @type {Payload} */
  #message = { payload: "" };
  /** The form that the user has asked for. @type {Form | undefined} */
  #chosen;
  #limit = FIRST_CHARACTERS;
  #buttons = /** @type {Form[]} */ (["JSON", "Text", "Hex"]).map((form) => ({ form, control: button(form, () => this.#choose(form)) }));
  #size = note();
  #text = html("pre", { tabindex: 0, role: "group", "aria-label": "Payload" });
  #more = button("Show more", () => {
    this.#limit *= 4;
    this.#draw();
  });
  #copyButton = button("Copy", () => this.#copy());
  element = html(
    "div",
    { class: "payload" },
    html("div", { class: "controls" }, html("div", { class: "segments", role: "group", "aria-label": "Show as" }, ...this.#buttons.map(({ control }) => control)), this.#size, ...(isSecureContext ? [this.#copyButton] : []), button("Save", () => this.#save())),
    this.#text,
    this.#more,
  );

  /** @param {(path: string) => void} [pick] Is told which number of a JSON payload is clicked. */
  constructor(pick) {
    this.#text.classList.toggle("pickable", Boolean(pick));
    this.#text.addEventListener("click", ({ target }) => target instanceof HTMLElement && target.dataset.path && pick?.(target.dataset.path));
  }

  /** @type {(message: Payload) => void} */
  show(message) {
    const { payload, encoding, payload_bytes } = this.#message;
    this.#message = message;
    if (message.payload !== payload || message.encoding !== encoding || message.payload_bytes !== payload_bytes || payload === "") this.#draw();
  }

  /** Whether it has only the start of the payload. @type {() => boolean} */
  isCut() {
    return bytesOf(this.#message).length < (this.#message.payload_bytes ?? 0);
  }

  /** @type {(form: Form) => void} */
  #choose(form) {
    this.#chosen = form;
    this.#draw();
  }

  /** @type {() => void} */
  #draw() {
    const message = this.#message;
    /** @type {Form[]} */
    const forms = message.encoding === "base64" ? ["Hex"] : isJson(message.payload) ? ["JSON", "Text", "Hex"] : ["Text", "Hex"];
    const shown = forms.find((form) => form === this.#chosen) ?? forms[0];
    for (const { form, control } of this.#buttons) [control.hidden, control.ariaPressed] = [!forms.includes(form), String(form === shown)];
    const { content, isWhole } = LAYOUTS[shown](message, this.#limit);
    this.#text.dataset.form = shown;
    update(this.#text, joined(content));
    this.#more.hidden = isWhole;
    const [held, whole] = [bytesOf(message).length, message.payload_bytes ?? 0];
    update(this.#size, held < whole ? `the first ${bytes(held)} of ${bytes(whole)}` : `${count(held)} ${held === 1 ? "byte" : "bytes"}`);
  }

  /** @type {() => Promise<void>} */
  async #copy() {
    const text = this.#text.dataset.form === "Hex" ? hex(bytesOf(this.#message)) : this.#message.payload;
    update(this.#copyButton, await navigator.clipboard.writeText(text).then(() => "Copied", () => "Not allowed"));
    setTimeout(() => update(this.#copyButton, "Copy"), 2000);
  }

  /** @type {() => void} */
  #save() {
    const href = URL.createObjectURL(new Blob([bytesOf(this.#message)], { type: "application/octet-stream" }));
    html("a", { href, download: this.#message.encoding === "base64" ? "payload.bin" : "payload.txt" }).click();
    URL.revokeObjectURL(href);
  }
}

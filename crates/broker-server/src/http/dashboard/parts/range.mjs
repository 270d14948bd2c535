// Chooses a span of the history, as the positions `from` and `to`, which the address keeps.

import { parameter, remember } from "../address.mjs";
import { html, note, select } from "../dom.mjs";
import { clock, day } from "../format.mjs";

/** @type {[position: string, words: string, ms: number][]} */
const SPANS = [
  ["-5m", "Last 5 minutes", 300_000],
  ["-1h", "Last hour", 3_600_000],
  ["-24h", "Last 24 hours", 86_400_000],
  ["-7d", "Last 7 days", 604_800_000],
  ["earliest", "All that is kept", Infinity],
];

/** @type {(label: string) => HTMLInputElement} It shows the browser's time zone. */
export const timeBox = (label) => html("input", { type: "datetime-local", step: 1, "aria-label": label });

/** @type {(box: HTMLInputElement) => string | null} */
export const positionIn = ({ value }) => (Number.isNaN(Date.parse(value)) ? null : new Date(value).toISOString());

/** @type {(box: HTMLInputElement, time: number) => void} */
export function setTime(box, time) {
  box.value = Number.isFinite(time) ? `${day(new Date(time))}T${clock(new Date(time))}` : "";
}

/** @type {(position: string | null) => number} NaN unless the position is a time. */
const timeOf = (position) => (position?.includes("T") ? Date.parse(position) : NaN);

export class Range {
  from = parameter("from") ?? "earliest";
  to = parameter("to");
  #menu = select("Time range", [...SPANS.map(([position, words]) => /** @type {[string, string]} */ ([position, words])), ["between", "Between…"]], null);
  #given = html("option", { value: "given", disabled: "" }, "As in the address");
  #boxes = [timeBox("From"), timeBox("To")];
  #between = html("span", { class: "controls" }, this.#boxes[0], note("to"), this.#boxes[1]);
  #changed;
  element = html("span", { class: "controls" }, this.#menu, this.#between);

  /** @param {() => void} changed */
  constructor(changed) {
    this.#changed = changed;
    const isPlain = (/** @type {string | null} */ position) => position === null || position === "earliest" || !Number.isNaN(timeOf(position));
    // The address may have positions that the controls cannot make, such as one message's offset.
    if (!(isPlain(this.to) && (isPlain(this.from) || this.lengthMs() < Infinity))) this.#menu.prepend(this.#given);
    this.#show();
    this.#menu.addEventListener("change", () => {
      if (this.#menu.value !== "between") return this.#set(this.#menu.value, null);
      this.#set(new Date(Math.floor((Date.now() - Math.min(this.lengthMs(), 3_600_000)) / 1000) * 1000).toISOString(), null);
    });
    this.#between.addEventListener("change", () => {
      [this.from, this.to] = [positionIn(this.#boxes[0]) ?? "earliest", positionIn(this.#boxes[1])];
      this.#announce();
    });
  }

  /** How far back from now it reaches, if it moves with the clock, and otherwise infinity. @type {() => number} */
  lengthMs() {
    return SPANS.find(([position]) => position === this.from)?.[2] ?? Infinity;
  }

  /** Rounds outwards to whole seconds, which is what the boxes show. @type {(start: number, end: number) => void} */
  zoomTo(start, end) {
    this.#set(new Date(Math.floor(start / 1000) * 1000).toISOString(), new Date(Math.ceil(end / 1000) * 1000).toISOString());
  }

  /** @type {(from: string, to: string | null) => void} */
  #set(from, to) {
    [this.from, this.to] = [from, to];
    this.#given.remove();
    this.#show();
    this.#announce();
  }

  /** @type {() => void} */
  #announce() {
    remember({ from: this.from === "earliest" ? null : this.from, to: this.to });
    this.#changed();
  }

  /** @type {() => void} */
  #show() {
    const isSpan = this.to === null && SPANS.some(([position]) => position === this.from);
    this.#menu.value = this.#given.parentNode ? "given" : isSpan ? this.from : "between";
    this.#between.hidden = this.#menu.value !== "between";
    [this.from, this.to].forEach((position, index) => setTime(this.#boxes[index], timeOf(position)));
  }
}

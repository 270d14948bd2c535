// A chart of one number over time, on a scale that fits it. The pointer or the arrow keys read off a value.

import { html, note, svg, update } from "../dom.mjs";
import { clock, day, moment } from "../format.mjs";

/** @typedef {{ at: number, value: number, text: string }} Reading `text` is the number as it was sent. */

/** Readings that share one of these columns are drawn as their lowest and highest, so that no spike is lost. */
const COLUMNS = 600;
/** With more readings than this, their dots would hide the line. */
const MOST_DOTS = 80;
const SHORTEST_SPAN_MS = 1000;
const DAY_MS = 86_400_000;

/** @type {(low: number, high: number) => number[]} Round values from at or below `low` to at or above `high`. */
export function ticks(low, high) {
  // Halved first, since the difference of two large numbers may not be finite.
  const third = (high / 2 - low / 2) / 1.5 || Math.abs(high) / 10 || 1;
  const unit = 10 ** Math.floor(Math.log10(third));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= third) ?? 10);
  const [first, last] = low === high ? [Math.floor(low / step) - 1, Math.ceil(high / step) + 1] : [Math.floor(low / step), Math.ceil(high / step)];
  const round = Array.from({ length: last - first <= 8 ? last - first + 1 : 0 }, (_, index) => Number(((first + index) * step).toPrecision(15)));
  return round.length > 1 && round.every(Number.isFinite) ? round : [low, high];
}

/** @type {(readings: Reading[], column: (reading: Reading) => number) => Reading[]} */
export function thinned(readings, column) {
  /** @type {Map<number, [low: Reading, high: Reading]>} */
  const extremes = new Map();
  for (const reading of readings) {
    const [low, high] = extremes.get(column(reading)) ?? [reading, reading];
    extremes.set(column(reading), [reading.value < low.value ? reading : low, reading.value > high.value ? reading : high]);
  }
  const kept = new Set([...extremes.values()].flat());
  return readings.filter((reading, index) => kept.has(reading) || index === readings.length - 1);
}

export class Plot {
  #legend = html("p", { class: "readout" });
  #scale = html("div", { class: "scale note", "aria-hidden": "true" });
  #lines = svg("g", {});
  #cursor = svg("g", {});
  #plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: "plot series-0", tabindex: 0, role: "img", "aria-label": "Chart. The arrow keys move through its values." }, this.#lines, this.#cursor);
  #times = html("div", { class: "times note", "aria-hidden": "true" });
  /** @type {Reading[]} */
  #readings = [];
  #start = 0;
  #end = 1;
  /** The time that is pointed at. @type {number | null} */
  #pointed = null;
  /** The time at which a drag began. @type {number | null} */
  #anchor = null;
  /** If set, is told of a span of time that the user drags over. @type {((start: number, end: number) => void) | undefined} */
  zoom;
  element = html("div", { class: "values" }, this.#legend, this.#scale, this.#plot, this.#times);

  constructor() {
    const timeAt = (/** @type {PointerEvent} */ { clientX }) => {
      const { left, width } = this.#plot.getBoundingClientRect();
      return this.#start + ((this.#end - this.#start) * (clientX - left)) / width;
    };
    this.#plot.addEventListener("pointermove", (event) => this.#point(timeAt(event)));
    this.#plot.addEventListener("pointerdown", (event) => (this.#anchor = this.zoom ? timeAt(event) : null));
    this.#plot.addEventListener("pointerup", (event) => {
      const [start, end] = [this.#anchor ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
      this.#anchor = null;
      if (end - start > (this.#end - this.#start) / 50) this.zoom?.(start, end);
    });
    for (const leaving of ["pointerleave", "blur"]) this.#plot.addEventListener(leaving, () => this.#point((this.#anchor = null)));
    this.#plot.addEventListener("keydown", (event) => {
      const now = this.#nearest()?.at ?? 0;
      const next = event.key === "ArrowLeft" ? this.#readings.findLast(({ at }) => at < now) : event.key === "ArrowRight" ? this.#readings.find(({ at }) => at > now) : undefined;
      if (next) this.#point(next.at);
    });
  }

  /** @type {(readings: Reading[]) => void} The oldest is first. */
  draw(readings) {
    this.#readings = readings;
    this.element.classList.toggle("blank", readings.length === 0);
    if (readings.length === 0) return [this.#lines, this.#cursor, this.#scale, this.#times, this.#legend].forEach((part) => update(part));
    this.#end = readings[readings.length - 1].at;
    this.#start = Math.min(readings[0].at, this.#end - SHORTEST_SPAN_MS);
    const drawn = thinned(readings, ({ at }) => Math.floor((this.#across(at) * COLUMNS) / 100));
    const values = drawn.map(({ value }) => value);
    const marks = ticks(Math.min(...values), Math.max(...values));
    const [bottom, top] = [marks[0] / 2, marks[marks.length - 1] / 2];
    const height = (/** @type {number} */ value) => (top === bottom ? 50 : 100 - 100 * ((value / 2 - bottom) / (top - bottom))).toFixed(2);
    const places = drawn.map(({ at, value }) => `${this.#across(at).toFixed(2)} ${height(value)}`);
    const dots = places.length > MOST_DOTS ? [] : [svg("path", { class: "line dots", d: places.map((place) => `M${place}h0`).join("") })];
    update(this.#lines, svg("path", { class: "grid", d: marks.map((mark) => `M0 ${height(mark)}H100`).join("") }), svg("path", { class: "line", d: `M${places.join("L")}` }), ...dots);
    update(this.#scale, ...marks.toReversed().map((mark) => html("span", {}, String(mark))));
    const isLong = this.#end - this.#start > DAY_MS || day(new Date(this.#end)) !== day(new Date());
    const label = (/** @type {Date} */ time) => html("span", {}, isLong ? `${day(time).slice(5)} ${clock(time).slice(0, 5)}` : clock(time));
    update(this.#times, ...[0, 0.5, 1].map((share) => label(new Date(this.#start + share * (this.#end - this.#start)))));
    this.#point(this.#pointed);
  }

  /** @type {(at: number) => number} */
  #across(at) {
    return (100 * (at - this.#start)) / (this.#end - this.#start);
  }

  /** @type {() => Reading | undefined} */
  #nearest() {
    const distance = (/** @type {Reading} */ { at }) => Math.abs(at - (this.#pointed ?? this.#end));
    return this.#readings.reduce((best, reading) => (distance(reading) <= distance(best) ? reading : best), this.#readings[0]);
  }

  /** @type {(time: number | null) => void} */
  #point(time) {
    this.#pointed = time;
    const reading = this.#nearest();
    if (!reading) return;
    const [low, high] = [-1, 1].map((sign) => this.#readings.reduce((best, next) => (sign * next.value > sign * best.value ? next : best)));
    update(this.#legend, html("b", {}, reading.text), note(`at ${moment(reading.at)}`), note(`lowest ${low.text}, highest ${high.text}`));
    const span = this.#anchor === null || time === null ? [] : [svg("path", { class: "span", d: `M${this.#across(this.#anchor)} 0V100H${this.#across(time)}V0z` })];
    update(this.#cursor, ...span, ...(time === null ? [] : [svg("path", { class: "cursor", d: `M${this.#across(reading.at).toFixed(2)} 0V100` })]));
  }
}

// Line charts. Lines are drawn in a box of 100 by 100 that stretches, and labels are ordinary text.

import { html, svg, update } from "../dom.mjs";
import { LONGEST_MS, TREND_MS } from "../readings.mjs";

/** @import { Format } from "../format.mjs" */
/** @import { Point } from "../readings.mjs" */
/** @typedef {{ name: string, points: Point[] }} Line */

/** A chart spans the shortest of these that holds all its points. */
const SPANS_MS = [60_000, 120_000, 300_000, LONGEST_MS];
const STRETCH = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" };

export class Chart {
  #legend = html("ul", { class: "legend" });
  #scale = html("div", { class: "scale note", "aria-hidden": "true" });
  #plot = svg("svg", { ...STRETCH, class: "plot" });
  #times = html("div", { class: "times note", "aria-hidden": "true" });
  #format;
  #leastTop;
  /** @type {Line[]} */
  #lines = [];
  /** How far across the pointer is, from 0 to 1. @type {number | null} */
  #pointer = null;

  /**
   * @param {HTMLElement} parent
   * @param {Format} format
   * @param {number} leastTop The scale reaches at least this high.
   */
  constructor(parent, format, leastTop) {
    this.#format = format;
    this.#leastTop = leastTop;
    parent.classList.add("chart");
    parent.append(this.#legend, this.#scale, this.#plot, this.#times);
    this.#plot.addEventListener("pointermove", ({ clientX }) => {
      const { left, width } = this.#plot.getBoundingClientRect();
      this.#pointer = (clientX - left) / width;
      this.draw(this.#lines);
    });
    this.#plot.addEventListener("pointerleave", () => {
      this.#pointer = null;
      this.draw(this.#lines);
    });
  }

  /** @type {(lines: Line[]) => void} All lines must have their points at the same times. */
  draw(lines) {
    this.#lines = lines;
    const times = lines[0]?.points.map(({ at }) => at) ?? [];
    if (times.length === 0) return;
    const end = times[times.length - 1];
    const span = SPANS_MS.find((span) => end - times[0] <= span * 1.25) ?? LONGEST_MS;
    const values = lines.flatMap(({ points }) => points.map(({ value }) => value ?? 0));
    const top = roundUp(Math.max(this.#leastTop, ...values));
    const pointedAt = end - span * (1 - (this.#pointer ?? 1));
    const shown = Math.max(0, times.findLastIndex((at) => at <= pointedAt));

    const grid = svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
    const paths = lines.map(({ points }, index) => svg("path", { class: `line series-${index}`, d: trace(points, end, span, 0, top) }));
    const cursor = this.#pointer === null ? [] : [svg("path", { class: "cursor", d: `M${across(times[shown], end, span)} 0V100` })];
    update(this.#plot, grid, ...paths.reverse(), ...cursor);
    update(this.#scale, ...[top, top / 2, 0].map((value) => html("span", {}, this.#format(value))));
    update(this.#times, html("span", {}, `${span / 60_000} min ago`), html("span", {}, "now"));
    const entries = lines.map(({ name, points }, index) =>
      html("li", { class: `series-${index}` }, `${name} `, html("b", {}, this.#format(points[shown].value))),
    );
    update(this.#legend, ...entries);
  }
}

/**
 * A backlog's last minute, scaled between its lowest and highest value.
 * @param {{ at: number, value: number }[]} points
 * @returns {SVGElement}
 */
export function sparkline(points) {
  const values = points.map(({ value }) => value);
  const d = trace(points, points[points.length - 1].at, TREND_MS, Math.min(...values) - 1, Math.max(...values) + 1);
  return svg("svg", { ...STRETCH, class: "sparkline" }, svg("path", { class: "line", d }));
}

/** @type {(at: number, end: number, span: number) => string} */
const across = (at, end, span) => (100 - (100 * (end - at)) / span).toFixed(2);

/**
 * A path that breaks wherever a value is missing. A point with no neighbour is a dot.
 * @type {(points: Point[], end: number, span: number, bottom: number, top: number) => string}
 */
function trace(points, end, span, bottom, top) {
  const steps = points.filter(({ at }) => end - at <= span).map(({ at, value }, index, shown) => {
    if (value === null) return "";
    const place = `${across(at, end, span)} ${(100 - (100 * (value - bottom)) / (top - bottom)).toFixed(2)}`;
    return (shown[index - 1]?.value ?? null) === null ? `M${place}h0` : `L${place}`;
  });
  return steps.join("");
}

/** @type {(value: number) => number} The next round number, whose half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}

// The card that charts any number in a topic's payloads.

import { parameter, remember } from "../address.mjs";
import { card, html, note, update } from "../dom.mjs";
import { numbers } from "../json.mjs";
import { Plot } from "./plot.mjs";

/** @typedef {{ at: number, payload: string }} Sample */

/** The menu lists no more of a payload's numbers. Any other can be clicked. */
const MOST_CHOICES = 200;
/** The menu is made from this many of the latest payloads, since not every one need have every field. */
const PAYLOADS_FOR_CHOICES = 20;
const LONGEST_PATH = 200;

/** @type {(samples: Sample[]) => string[]} */
function choices(samples) {
  const paths = new Set();
  for (const { payload } of samples.slice(-PAYLOADS_FOR_CHOICES).reverse()) {
    for (const [path] of numbers(payload)) {
      if (paths.size === MOST_CHOICES) break;
      if (path.length < LONGEST_PATH) paths.add(path);
    }
  }
  return [...paths];
}

/** @type {(path: string) => string} A menu shows only plain text, so invisible characters are escaped as JSON would. */
const label = (path) => (path === "." ? "The payload" : path.replace(/^\./, "").replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u${character.codePointAt(0)?.toString(16).padStart(4, "0")}`));

export class NumberChart {
  #menu = html("select", { "aria-label": "Number to chart" });
  #caption = note();
  /** @type {Sample[]} */
  #samples = [];
  #path = parameter("chart");
  /** What each sample has at `#path`, so that no payload is read twice. @type {WeakMap<Sample, string | null>} */
  #found = new WeakMap();
  plot = new Plot();
  element = card("Chart", [this.#menu], this.plot.element, html("p", {}, this.#caption));

  constructor() {
    this.element.hidden = true;
    this.#menu.addEventListener("change", () => this.choose(this.#menu.value));
  }

  /** @type {(path: string) => void} */
  choose(path) {
    [this.#path, this.#found] = [path, new WeakMap()];
    remember({ chart: path });
    this.#draw();
  }

  /** @type {(samples: Sample[], caption: string) => void} The oldest is first. */
  show(samples, caption) {
    this.#samples = samples;
    update(this.#caption, caption);
    this.#draw();
  }

  /** @type {() => void} */
  #draw() {
    const paths = choices(this.#samples);
    const path = (this.#path ??= paths[0] ?? null);
    this.element.hidden = path === null;
    if (path === null) return;
    // Replacing the options would close the menu under the user's hand.
    if (document.activeElement !== this.#menu) update(this.#menu, ...[...new Set([...paths, path])].map((value) => html("option", { value }, label(value))));
    this.#menu.value = path;
    this.plot.draw(
      this.#samples.flatMap((sample) => {
        if (!this.#found.has(sample)) this.#found.set(sample, numberAt(sample.payload, path));
        const text = this.#found.get(sample);
        return text ? [{ at: sample.at, value: Number(text), text }] : [];
      }),
    );
  }
}

/** @type {(payload: string, wanted: string) => string | null} */
function numberAt(payload, wanted) {
  for (const [path, number] of numbers(payload)) if (path === wanted) return number;
  return null;
}

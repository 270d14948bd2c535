// The card that follows one client's packets. The broker traces only while it is asked, so nothing runs until Start is pressed.

import { parameter, remember } from "../address.mjs";
import { read } from "../api.mjs";
import { button, card, faultLine, html, textBox, untrusted, update } from "../dom.mjs";
import { clock, counted } from "../format.mjs";
import { poll } from "../poll.mjs";

/** @import { TraceLine, TracePage } from "../types.mjs" */

const PAUSE_MS = 250;
const LINES_KEPT = 1000;
/** @type {Record<TraceLine["direction"], [sign: string, words: string]>} */
const DIRECTIONS = { in: ["→", "From the client"], out: ["←", "To the client"], note: ["·", "Note"] };

/** @type {(line: TraceLine) => HTMLElement} */
function lineOf({ time, direction, text }) {
  const [at, [sign, title]] = [new Date(time), DIRECTIONS[direction]];
  const when = html("span", { class: "idle" }, `${clock(at)}.${String(at.getMilliseconds()).padStart(3, "0")}`);
  return html("li", { class: direction }, when, html("abbr", { title }, sign), untrusted(text, 1000));
}

/** @type {(text: string) => TraceLine} */
const remark = (text) => ({ time: new Date().toISOString(), direction: "note", text });

/** @type {(client_id: string, signal: AbortSignal) => HTMLElement} */
export function traceCard(client_id, signal) {
  const [fault, box] = [faultLine(), textBox("Only lines with", null, "search")];
  const log = html("ol", { class: "trace", tabindex: 0, "aria-label": "Packets" });
  const hint = html("p", { class: "empty" });
  const toggle = button("", () => setRunning(!running));
  /** @type {AbortController | undefined} */
  let running;

  const matches = (/** @type {string} */ text) => text.toLowerCase().includes(box.value.toLowerCase());

  /** @type {() => void} */
  function showState() {
    update(toggle, running ? "Stop" : "Start");
    update(hint, running ? "Waiting for a packet. → is from the client, and ← is to it." : "Press Start to see every packet to and from this client.");
    [hint.hidden, log.hidden] = [log.children.length > 0, log.children.length === 0];
  }

  /** @type {(lines: TraceLine[]) => void} */
  function append(lines) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
    log.append(...lines.filter(({ text, direction }) => direction === "note" || matches(text)).slice(-LINES_KEPT).map(lineOf));
    while (log.children.length > LINES_KEPT) log.firstElementChild?.remove();
    showState();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  /** @type {(isOn: boolean) => void} */
  function setRunning(isOn) {
    running?.abort();
    running = isOn ? new AbortController() : undefined;
    remember({ trace: isOn ? "on" : null });
    update(fault);
    showState();
    if (!running) return;
    /** @type {string | null} */
    let from = null;
    const options = { signal: AbortSignal.any([signal, running.signal]), fault, pauseMs: PAUSE_MS, inBackground: true };
    poll(options, () => read("trace", { client_id, from }), (/** @type {TracePage} */ { items, next, lost, restarted }) => {
      const gap = from === null ? "The trace has started." : restarted ? "The trace was interrupted, so lines may be missing here." : lost ? `${counted(lost, "line")} came too fast to be kept.` : "";
      from = next;
      append([...(gap ? [remark(gap)] : []), ...items]);
    });
  }

  box.addEventListener("input", () => {
    for (const line of log.querySelectorAll("li")) line.hidden = !matches(line.textContent);
  });
  const clear = button("Clear", () => {
    log.replaceChildren();
    showState();
  });
  setRunning(parameter("trace") === "on");
  return card("Trace", [box, clear, toggle], fault, hint, log);
}

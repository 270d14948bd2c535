// Keeps a part of the page up to date.

import { explain, needsSignIn, Refusal, Silence } from "./api.mjs";
import { update } from "./dom.mjs";
import { capitalised } from "./format.mjs";

/** A slow answer earns a longer pause, so that a large broker is not kept busy by an open page. */
const PAUSE_PER_WAIT = 3;
const LONGEST_PAUSE_MS = 5000;

let isPaused = false;

/** Holds every part still, so that it can be read or copied. What the user asks for is still read. @type {(isOn: boolean) => void} */
export function setPaused(isOn) {
  isPaused = isOn;
}

/**
 * Reads and shows something again and again until `signal` aborts. A failure is shown in `fault`, and holds up nothing else.
 * @template Answer
 * @param {{ signal: AbortSignal, fault: HTMLElement, pauseMs?: number, inBackground?: boolean }} options
 * `inBackground` goes on reading while the tab is hidden.
 * @param {() => Promise<Answer>} read
 * @param {(answer: Answer) => void} show
 * @returns {() => Promise<void>} Reads at once. An answer that was already under way is then not shown.
 */
export function poll({ signal, fault, pauseMs = 1000, inBackground = false }, read, show) {
  let latest = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;

  /** @type {(delayMs: number) => void} */
  function schedule(delayMs) {
    const mustWait = () => !signal.aborted && (isPaused || (document.hidden && !inBackground));
    timer = setTimeout(() => (mustWait() ? schedule(pauseMs) : void run(false)), delayMs);
  }

  /** @type {(isAskedFor: boolean) => Promise<void>} */
  async function run(isAskedFor) {
    clearTimeout(timer);
    if (signal.aborted) return;
    const [turn, began] = [(latest += 1), performance.now()];
    const isLatest = () => turn === latest && !signal.aborted;
    try {
      const answer = await read();
      if (isLatest() && (isAskedFor || !isPaused)) {
        update(fault);
        show(answer);
      }
    } catch (error) {
      if (!(error instanceof Refusal || error instanceof Silence)) reportError(error);
      if (isLatest() && !needsSignIn(error)) update(fault, `${capitalised(explain(error))}.`);
    }
    if (isLatest()) schedule(Math.max(pauseMs, Math.min((performance.now() - began) * PAUSE_PER_WAIT, LONGEST_PAUSE_MS)));
  }

  // Not at once, so that `read` may use what its caller has yet to set up.
  queueMicrotask(() => run(true));
  return () => run(true);
}

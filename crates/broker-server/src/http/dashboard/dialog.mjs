// Asks before a change, makes it, and says how it went.

import { explain } from "./api.mjs";
import { find, foreign, html, update } from "./dom.mjs";
import { capitalised, count } from "./format.mjs";

/**
 * @typedef {object} Action
 * @property {string} verb The words on its button.
 * @property {string} question
 * @property {string} subject The client id, topic or name that it acts on.
 * @property {string} effect
 * @property {() => Promise<Record<string, unknown>>} request
 */

const OUTCOME_MS = 8000;
const dialog = find("question", HTMLDialogElement);
const outcome = find("outcome", HTMLElement);

/** @type {(action: Action) => Promise<boolean>} Resolves to whether the broker was asked. */
export async function perform({ verb, question, subject, effect, request }) {
  update(find("question-title", HTMLElement), question);
  update(find("question-subject", HTMLElement), foreign(subject, 400));
  update(find("question-effect", HTMLElement), effect);
  update(find("question-yes", HTMLElement), verb);
  // Escape leaves the last answer standing.
  dialog.returnValue = "no";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "yes") return false;

  try {
    // Each answer says what was done and to how many, as in {"replayed": 3}.
    const [done, amount] = Object.entries(await request()).find(([, value]) => typeof value === "number") ?? ["done", 1];
    announce("good", `${capitalised(done)}${amount === 1 ? "" : ` ${count(Number(amount))}`}: `, foreign(subject));
  } catch (error) {
    announce("bad", `${verb} failed: `, foreign(explain(error), 200));
  }
  return true;
}

/** Takes away whatever names a client or topic, as at a sign-out. @type {() => void} */
export function dismiss() {
  dialog.close("no");
  update(find("question-subject", HTMLElement));
  update(outcome);
}

/** @type {(tone: "good" | "bad", words: string, detail: HTMLElement) => void} */
export function announce(tone, words, detail) {
  const message = html("p", { class: `card ${tone}` }, words, detail);
  outcome.replaceChildren(message);
  setTimeout(() => message.remove(), OUTCOME_MS);
}

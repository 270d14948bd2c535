// Asks before a change, makes it, and says how it went.

import { explain } from "../api.mjs";
import { button, find, html, untrusted, update } from "../dom.mjs";
import { capitalised, count } from "../format.mjs";

/**
 * @typedef {object} Action
 * @property {string} verb The words on its button.
 * @property {string} subject The client id, topic or name that it acts on.
 * @property {() => Question | Promise<Question>} prepare Finds out what it would do now.
 *
 * @typedef {object} Question
 * @property {string} question
 * @property {string} effect
 * @property {() => Promise<Record<string, unknown>>} request Does no more than the question says.
 */

const OUTCOME_MS = 8000;
const dialog = find("question", HTMLDialogElement);
const outcome = find("outcome", HTMLElement);

/** The action whose question is being prepared or shown. Only it may take the dialog's answer. @type {Action | undefined} */
let asking;

/** The latest actions of each holder of buttons. A button outlives refreshes, and must act on what is shown now. @type {WeakMap<Element, Action[]>} */
const offered = new WeakMap();

/**
 * Gives `holder` a button for each action.
 * @param {Element} holder
 * @param {Action[]} actions
 * @param {() => unknown} changed Is called after an action, to read again what it may have changed.
 * @returns {void}
 */
export function showActions(holder, actions, changed) {
  offered.set(holder, actions);
  /** @type {(verb: string) => Promise<void>} */
  const press = async (verb) => {
    const [action, title] = [offered.get(holder)?.find((action) => action.verb === verb), holder.closest("section")?.querySelector("h2")];
    if (!action || !(await perform(action))) return;
    await changed();
    // The button that had the focus may be gone.
    if (document.activeElement === document.body) title?.focus({ preventScroll: true });
  };
  update(holder, ...actions.map(({ verb }) => button(verb, () => press(verb))));
}

/** @type {(action: Action) => Promise<boolean>} Resolves to whether the page may be out of date. */
export async function perform(action) {
  const { verb, subject } = action;
  if (dialog.open) return false;
  asking = action;
  try {
    const question = await action.prepare();
    if (asking !== action || !(await confirm(action, question))) return false;
    // Each answer says what was done and to how many, as in {"replayed": 3}.
    const [done, amount] = Object.entries(await question.request()).find(([, value]) => typeof value === "number") ?? ["done", 1];
    announce("good", `${capitalised(done)}${amount === 1 ? "" : ` ${count(Number(amount))}`}: `, untrusted(subject));
  } catch (error) {
    announce("bad", `${verb} failed: `, untrusted(explain(error), 200));
  }
  return true;
}

/** @type {(action: Action, question: Question) => Promise<boolean>} */
async function confirm({ verb, subject }, { question, effect }) {
  update(find("question-title", HTMLElement), question);
  update(find("question-subject", HTMLElement), untrusted(subject, 400));
  update(find("question-effect", HTMLElement), effect);
  update(find("question-yes", HTMLElement), verb);
  // The Escape key does not set returnValue, so reset it.
  dialog.returnValue = "no";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "yes";
}

/** Clears every client id and topic from the dialog, for a sign-out. @type {() => void} */
export function dismiss() {
  asking = undefined;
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

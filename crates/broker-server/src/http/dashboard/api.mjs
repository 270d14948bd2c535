// Requests to the broker's API. URLs are relative, so that a proxy may serve the page under any path.

import { toQuery } from "./address.mjs";

/** @import { Parameters } from "./address.mjs" */
/** @import { Backlog, Page } from "./types.mjs" */

/** Reads time out, since a frozen or unreachable broker sends no error. */
const READ_TIMEOUT_MS = 5000;
/** The broker takes no longer request line. */
const LONGEST_URL = 60_000;
const SHORT_NAME_CHARACTERS = 4000;

/** @type {(backlog: Backlog) => number} Messages in flight count as waiting, since their link may have died. */
export const waiting = ({ messages, inflight }) => messages + inflight;

/** An error reply from the broker. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} cause
   */
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

/** No reply, or none that is the broker's. */
export class Silence extends Error {
  constructor() {
    super("the broker does not answer");
  }
}

/** @type {(error: unknown) => boolean} */
export const needsSignIn = (error) => error instanceof Refusal && error.status === 401;

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(error: unknown) => null} For `catch`: what does not exist becomes null. */
export function unlessAbsent(error) {
  if (error instanceof Refusal && error.status === 404) return null;
  throw error;
}

/** @type {(name: string) => string} A name, or the start of one that might not fit in a URL. */
export const shortened = (name) => Array.from(name.slice(0, 2 * SHORT_NAME_CHARACTERS)).slice(0, SHORT_NAME_CHARACTERS).join("");

/** @type {(route: string, query?: Parameters) => string} */
export const url = (route, query = {}) => `api/v1/${route}?${toQuery(query)}`;

/**
 * @template Answer
 * @param {string} route
 * @param {Parameters} [query]
 * @returns {Promise<Answer>}
 */
export const read = (route, query) => request(url(route, query), { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

/**
 * Every item of a short list.
 * @template Item
 * @param {string} route
 * @returns {Promise<Item[]>}
 */
export async function readAll(route) {
  /** @type {Item[]} */
  const items = [];
  /** @type {Page<Item>["next"]} */
  let from = null;
  do {
    /** @type {Page<Item>} */
    const page = await read(route, { limit: 1000, from });
    items.push(...page.items);
    from = page.next;
  } while (from !== null);
  return items;
}

/**
 * One item of a list that is sorted by name.
 * @template {{ name: string }} Item
 * @param {string} route
 * @param {string} name
 * @returns {Promise<Item | null>}
 */
export async function readNamed(route, name) {
  /** @type {{ items: Item[] }} */
  const { items } = await read(route, { from: name, limit: 1 });
  return items.find((item) => item.name === name) ?? null;
}

/**
 * A read that names its client id or topic in a body, since that may be longer than any URL.
 * @template Answer
 * @param {string} route
 * @param {object} body
 * @returns {Promise<Answer>}
 */
export const ask = (route, body) => request(url(route), { method: "POST", ...json(body), signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

/**
 * A change is answered once it is on disk, however long that takes.
 * @param {"POST" | "DELETE"} method
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<Record<string, unknown>>}
 */
export const change = (method, route, body) => request(`api/v1/${route}`, { method, ...(body && json(body)) });

/** @type {(body: object) => RequestInit} */
const json = (body) => ({ headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

/**
 * @template Answer
 * @param {string} target
 * @param {RequestInit} options
 * @returns {Promise<Answer>}
 */
async function request(target, options) {
  if (target.length > LONGEST_URL) throw new Refusal(414, "the name is too long for this to be looked up");
  let response, answer;
  try {
    response = await fetch(target, options);
    answer = await response.json();
  } catch {
    throw new Silence();
  }
  if (!response.ok) throw new Refusal(response.status, answer.error ?? `status ${response.status}`);
  return answer;
}

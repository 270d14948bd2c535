// The broker's API, and the parts of its answers that the page uses. `api/v1/openapi.json` has the rest.
// URLs are relative, so that a proxy may serve the page under any path.

/**
 * @typedef {{ token_required: boolean, signed_in: boolean }} Access
 * @typedef {{ count: number, buckets: { le: number, count: number }[] }} Histogram
 * @typedef {{ messages: number, bytes: number, inflight: number, oldest_age_seconds: number | null, growing: boolean }} Backlog
 * @typedef {{ kind: string, name: string, user: string | null, topic: string | null, online: boolean | null, backlog: Backlog }} Reader
 * @typedef {{ messages: number, groups: number, follows_disconnect: boolean }} Loss
 * @typedef {{ name: string, running: boolean, dead_letters: number }} DeadLetterQueue
 * @typedef {{ filter: string, members_connected: number, backlog: Backlog }} Group
 *
 * @typedef {{ node: number, leader: number | null, nodes: ClusterNode[] }} Cluster
 * @typedef {{ id: number, address: string, role: string, progress: { lag_records: number, room_bytes: number, clock_skew_ms: number | null } | null, error: string | null }} ClusterNode
 *
 * @typedef {object} Stats
 * @property {string} version
 * @property {number} uptime_seconds
 * @property {boolean} ready
 * @property {number} clients_connected
 * @property {number} clients_disconnected
 * @property {number} readers_behind
 * @property {number} bytes_received
 * @property {number} bytes_sent
 * @property {number} publishes_received
 * @property {number} publishes_sent
 * @property {number} posts_stored
 * @property {number} dead_letters
 * @property {number} corrupt_records
 * @property {Record<string, number>} dropped
 * @property {Record<string, number>} refused
 * @property {Backlog} backlog
 * @property {{ used_bytes: number, room_bytes: number, used_percent: number, full: boolean, oversized_backlogs: number } | null} disk
 * @property {Histogram} sync_seconds
 * @property {Histogram} acknowledgement_seconds
 *
 * @typedef {object} Client
 * @property {string} client_id
 * @property {string | null} user
 * @property {string | null} address
 * @property {string} protocol
 * @property {number} connected_seconds
 * @property {number} subscriptions
 * @property {number} pending_bytes
 * @property {number} dropped
 * @property {Backlog} backlog
 *
 * @typedef {object} Session
 * @property {string} client_id
 * @property {string | null} user
 * @property {boolean} connected
 * @property {boolean} persistent
 * @property {number | null} away_seconds
 * @property {number | null} expires_in_seconds
 * @property {number} subscriptions
 * @property {{ filter: string }[]} filters
 * @property {Backlog} backlog
 *
 * @typedef {object} Retained
 * @property {number} id
 * @property {string} topic
 * @property {number} qos
 * @property {number} payload_bytes
 * @property {string} preview
 * @property {"utf-8" | "base64"} encoding
 * @property {number | null} expires_in_seconds
 *
 * @typedef {object} Dispatcher
 * @property {string} name
 * @property {boolean} running
 * @property {number} topics
 * @property {number} topics_failing
 * @property {number} topics_suspended
 * @property {number} messages_suspended
 * @property {number} acknowledged
 * @property {string | null} last_failure
 * @property {number} dead_letters
 * @property {Backlog} backlog
 *
 * @typedef {object} DeadLetter
 * @property {number} id
 * @property {string} dispatcher
 * @property {string} time
 * @property {number} attempts
 * @property {string} cause
 * @property {{ topic: { name: string }, content: unknown }} message
 *
 * @typedef {object} Bridge
 * @property {string} name
 * @property {string | null} url
 * @property {string} state
 * @property {number} state_seconds
 * @property {string | null} last_failure
 * @property {Backlog} backlog
 * @property {number} messages_sent
 * @property {number} messages_received
 * @property {number} link_bytes_sent
 * @property {number} link_bytes_received
 * @property {number} dead_letters
 */

/**
 * @template Item
 * @typedef {{ items: Item[], next: string | number | null }} Page
 */

/** Reads time out, since a frozen or unreachable broker sends no error. */
const READ_TIMEOUT_MS = 5000;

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

/** @type {(error: unknown) => boolean} */
export const needsSignIn = (error) => error instanceof Refusal && error.status === 401;

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Refusal ? error.message : "the broker does not answer");

/**
 * @template Answer
 * @param {string} route
 * @param {Record<string, string>} [query]
 * @returns {Promise<Answer>}
 */
export function read(route, query = {}) {
  return request(`${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

/** @type {(client_id: string, user: string) => Promise<Loss>} What is lost if the session ends now. The id is in a body, since it may be longer than any URL. */
export const readLoss = (client_id, user) => request("sessions/loss", { method: "POST", ...json({ client_id, user }), signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

/** @type {(body: object) => RequestInit} */
const json = (body) => ({ headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

/**
 * A change is answered once it is on disk, however long that takes.
 * @param {"POST" | "DELETE"} method
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<Record<string, unknown>>}
 */
export function change(method, route, body) {
  return request(route, { method, ...(body && json(body)) });
}

/**
 * @template Answer
 * @param {string} route
 * @param {RequestInit} options
 * @returns {Promise<Answer>}
 */
async function request(route, options) {
  const response = await fetch(`api/v1/${route}`, options);
  const answer = JSON.parse(await response.text(), keepLongIntegers);
  if (!response.ok) throw new Refusal(response.status, answer.error ?? `status ${response.status}`);
  return answer;
}

/**
 * A JSON.parse reviver that keeps large numbers exact, such as a 64-bit id in a dead letter.
 * @param {string} _key
 * @param {unknown} value
 * @param {{ source?: string }} [context]
 * @returns {unknown}
 */
function keepLongIntegers(_key, value, context) {
  const { rawJSON } = /** @type {{ rawJSON?: (source: string) => unknown }} */ (JSON);
  const isRounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isRounded && rawJSON && context?.source ? rawJSON(context.source) : value;
}

// Reads the messages that the histories keep.

import { read } from "./api.mjs";

/** @import { Parameters } from "./address.mjs" */
/** @import { Sample } from "./parts/numbers.mjs" */
/** @import { Message, MessagePage } from "./types.mjs" */

/**
 * @typedef {object} Series A topic's messages for a chart.
 * @property {(Sample & { offset: number })[]} samples The oldest is first.
 * @property {boolean} isCut Whether older ones were left out.
 */

/** A page may be empty and not the last. After this many, the search for one message is given up. */
const MAX_PAGES = 20;
/** A chart takes the newest messages of its range, up to these limits. */
const [MOST_SAMPLES, MOST_SAMPLE_CHARACTERS] = [20_000, 16 << 20];
/** A longer payload is not charted. */
const SAMPLE_BYTES = 64 << 10;

/** @type {(query: Parameters) => Promise<Message | undefined>} */
async function readFirst(query) {
  /** @type {string | null} */
  let cursor = null;
  for (let pages = 0; pages < MAX_PAGES; pages += 1) {
    /** @type {MessagePage} */
    const { items, next } = await read("messages", { ...query, raw: "true", limit: 1, cursor });
    if (items.length > 0 || next === null) return items[0];
    cursor = next;
  }
}

/** @type {(message: Pick<Message, "topic" | "offset">) => Promise<Message | undefined>} */
export const readWhole = ({ topic, offset }) => readFirst({ filter: topic, from: offset, to: offset });

/** @type {(topic: string, known: Message | undefined) => Promise<Message | undefined>} `known` is not read again while it is the newest. */
export const readNewest = async (topic, known) => (await readFirst({ filter: topic, order: "newest", from: known && known.offset + 1 })) ?? known;

/**
 * The series of a range. Given the series as it was, this reads only what has come since.
 * @param {string} topic
 * @param {{ from: string, to: string | null }} range
 * @param {Series | undefined} known
 * @returns {Promise<Series>}
 */
export async function readSeries(topic, { from, to }, known) {
  const newest = known?.samples.at(-1);
  const query = { filter: topic, order: "newest", from: newest ? newest.offset + 1 : from, to, limit: 1000, max_payload_bytes: SAMPLE_BYTES };
  /** @type {Series["samples"]} */
  const samples = [];
  let characters = 0;
  /** @type {(sample: Series["samples"][number]) => boolean} */
  const hasRoomFor = (sample) => samples.length < MOST_SAMPLES && (characters += sample.payload.length) <= MOST_SAMPLE_CHARACTERS && samples.push(sample) > 0;
  /** @type {string | null} */
  let cursor = null;
  do {
    /** @type {MessagePage} */
    const { items, next } = await read("messages", { ...query, cursor });
    const found = items.map(({ offset, time, payload, encoding, payload_bytes }) => ({
      offset,
      at: Date.parse(time ?? ""),
      payload: encoding === "base64" || payload_bytes > SAMPLE_BYTES ? "" : payload,
    }));
    if (!found.every(hasRoomFor)) return { samples: samples.reverse(), isCut: true };
    cursor = next;
  } while (cursor !== null);
  const isCut = !(known?.samples.toReversed().every(hasRoomFor) ?? true) || (known?.isCut ?? false);
  return { samples: samples.reverse(), isCut };
}

// What the page has seen since it was opened. The broker gives only totals, so
// rates, percentiles and trends all come from the differences between readings.

import { waiting } from "./api.mjs";

/** @import { Histogram, Reader, Stats } from "./types.mjs" */

/**
 * @typedef {{ before: Stats, after: Stats }} Interval
 * @typedef {{ at: number, value: number | null }} Point `at` is in milliseconds, by the browser's clock.
 * @typedef {{ perSecond: number | null, points: { at: number, value: number }[] }} Trend
 */

export const LONGEST_MS = 600_000;
export const TREND_MS = 60_000;
/** Rates and percentiles span this many readings, which steadies them. */
const SMOOTHING = 3;
/** No trend is shown until the readings span this long. */
const SHORTEST_TREND_MS = 3000;
/** A backlog that gains at most this many messages a minute counts as growing even through a pause. */
const TRICKLE = 3;

export class StatsHistory {
  /** `interval` is null where the broker restarted or did not answer. @type {{ at: number, interval: Interval | null }[]} */
  #entries = [];
  /** @type {Stats[]} */
  #recent = [];

  /** @type {(at: number, stats: Stats | null) => void} */
  add(at, stats) {
    const last = this.#recent.at(-1);
    const isBreak = !stats || !last || stats.uptime_seconds <= last.uptime_seconds || stats.bytes_received < last.bytes_received;
    this.#recent = [...(isBreak ? [] : this.#recent.slice(-SMOOTHING)), ...(stats ? [stats] : [])];
    this.#entries = this.#entries.filter((entry) => at - entry.at <= LONGEST_MS);
    this.#entries.push({ at, interval: isBreak ? null : { before: this.#recent[0], after: stats } });
  }

  /** @type {(measure: (interval: Interval) => number | null) => Point[]} */
  series(measure) {
    return this.#entries.map(({ at, interval }) => ({ at, value: interval && measure(interval) }));
  }

  /** @type {(measure: (interval: Interval) => number | null) => number | null} */
  latest(measure) {
    const interval = this.#entries.at(-1)?.interval;
    return interval ? measure(interval) : null;
  }
}

/** @type {(counter: (stats: Stats) => number) => (interval: Interval) => number} */
export const perSecond = (counter) => ({ before, after }) =>
  (counter(after) - counter(before)) / (after.uptime_seconds - before.uptime_seconds);

/**
 * Interpolates within a bucket, as Prometheus does. Past the last bucket, it is that bucket's bound.
 * @type {(histogram: (stats: Stats) => Histogram, share: number) => (interval: Interval) => number | null}
 */
export const percentile = (histogram, share) => (interval) => {
  const [before, after] = [histogram(interval.before), histogram(interval.after)];
  const rank = (after.count - before.count) * share;
  if (rank <= 0) return null;
  let [bound, below] = [0, 0];
  for (const [index, { le, count }] of after.buckets.entries()) {
    const within = count - before.buckets[index].count;
    if (within >= rank) return bound + ((le - bound) * (rank - below)) / (within - below);
    [bound, below] = [le, within];
  }
  return bound;
};

/** @type {(reader: Reader) => string} */
export const readerKey = ({ kind, name, user, topic }) => JSON.stringify([kind, name, user, topic]);

/** The last minute of each backlog, for as long as it stays among the largest or the fastest growing. */
export class BacklogHistory {
  /** @type {Map<string, Trend["points"]>} */
  #points = new Map();

  /** @type {(at: number, readers: Reader[]) => (Reader & { trend: Trend })[]} */
  add(at, readers) {
    const traced = readers.map((reader) => {
      const earlier = this.#points.get(readerKey(reader))?.filter((point) => at - point.at <= TREND_MS) ?? [];
      const points = [...earlier, { at, value: waiting(reader.backlog) }];
      return { ...reader, trend: { points, perSecond: growth(points) } };
    });
    this.#points = new Map(traced.map((reader) => [readerKey(reader), reader.trend.points]));
    return traced;
  }
}

/**
 * Messages a second, over the last third of a minute. A backlog that swings further than it has moved counts as steady.
 * @param {Trend["points"]} points
 * @returns {number | null}
 */
function growth(points) {
  const last = points[points.length - 1];
  const recent = points.filter(({ at }) => last.at - at <= TREND_MS / 3);
  const [elapsed, moved] = [last.at - recent[0].at, last.value - recent[0].value];
  if (elapsed < SHORTEST_TREND_MS) return null;
  const values = recent.map(({ value }) => value);
  const swing = Math.max(...values) - Math.min(...values);
  if (Math.abs(moved) > swing / 2) return (moved * 1000) / elapsed;
  // A slow trickle may add nothing for 20 s, so judge it by the whole minute.
  const added = last.value - points[0].value;
  const isTrickle = added <= TRICKLE && points.every(({ value }, index) => index === 0 || value >= points[index - 1].value);
  return isTrickle ? (added * 1000) / (last.at - points[0].at) : 0;
}

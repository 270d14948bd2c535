// Quantities as people read them. An unknown value is shown as a dash.

const NOTHING = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @typedef {(value: number | null | undefined) => string} Format */

/** @type {(format: (value: number) => string) => Format} */
const orDash = (format) => (value) => (value === null || value === undefined ? NOTHING : format(value));

export const count = orDash(whole.format);

/** A rate under ten keeps a decimal, so that a trickle does not read as none. */
export const rate = orDash((value) => (value < 10 ? String(Number(value.toFixed(value < 0.1 ? 2 : 1))) : whole.format(value)));

export const bytes = orDash((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let power = 0;
  while (value / 1024 ** power >= 999.5 && power < units.length - 1) power += 1;
  return `${(power ? brief : whole).format(value / 1024 ** power)} ${units[power]}`;
});

/** @type {(format: Format) => Format} */
export const eachSecond = (format) => orDash((value) => `${format(value)}/s`);

export const latency = orDash((seconds) => (seconds < 1 ? `${brief.format(seconds * 1000)} ms` : `${brief.format(seconds)} s`));

export const duration = orDash((value) => {
  const seconds = Math.floor(value);
  const [minutes, hours, days] = [60, 3600, 86_400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${whole.format(days)} d${hours % 24 ? ` ${hours % 24} h` : ""}`;
  if (hours) return `${hours} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return minutes ? `${minutes} min` : `${seconds} s`;
});

/** @type {(amount: number, noun: string) => string} */
export const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @type {(words: string) => string} */
export const capitalised = (words) => words.charAt(0).toUpperCase() + words.slice(1);

/** @type {(value: number, digits?: number) => string} */
const padded = (value, digits = 2) => String(value).padStart(digits, "0");

/** @type {(time: Date) => string} */
export const day = (time) => `${time.getFullYear()}-${padded(time.getMonth() + 1)}-${padded(time.getDate())}`;

/** @type {(time: Date) => string} */
export const clock = (time) => [time.getHours(), time.getMinutes(), time.getSeconds()].map((part) => padded(part)).join(":");

/** @type {(time: string | number) => string} In the browser's time zone, to the millisecond. Today's date is left out. */
export function moment(time) {
  const at = new Date(time);
  return `${day(at) === day(new Date()) ? "" : `${day(at)} `}${clock(at)}.${padded(at.getMilliseconds(), 3)}`;
}

/** @type {(coverage: import("./types.mjs").Coverage) => string} What a history lacks, as a sentence, if anything. */
export const coverageNote = ({ kind, since, text }) =>
  kind === "whole" ? "" : kind === "since" && since ? `Nothing is kept from before ${moment(since)}.` : `${capitalised(text)}.`;

// Reads JSON as text, and never rebuilds it. So `10.50`, a 64-bit id, a repeated key and the order of keys all stay as they were sent.

/** @typedef {{ kind: "key" | "string" | "number" | "literal" | "mark", text: string }} Token */

/** Deeper levels are indented no further, or a payload of nested brackets would take quadratic space. */
const DEEPEST_INDENT = 16;
const NUMBER = /^[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?$/i;
/** A reading with its unit, such as `21.5 °C`. */
const QUANTITY = /^([-+]?\d+(?:\.\d+)?) ?[\p{L}°%][\p{L}°%/²³]{0,7}$/u;
const LONGEST_NUMBER = 64;

/** @type {(text: string) => boolean} */
export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** @type {(json: string) => Generator<Token>} `json` must be valid. */
function* tokens(json) {
  const start = /["{}[\]:,]|[^\s"{}[\]:,]+/g;
  const colon = /\s*:/y;
  for (let found = start.exec(json); found; found = start.exec(json)) {
    const [text] = found;
    if (text !== '"') {
      yield { kind: /^[-\d]/.test(text) ? "number" : /^[a-z]/.test(text) ? "literal" : "mark", text };
      continue;
    }
    let end = start.lastIndex;
    while (json[end] !== '"') end += json[end] === "\\" ? 2 : 1;
    start.lastIndex = colon.lastIndex = end + 1;
    yield { kind: colon.test(json) ? "key" : "string", text: json.slice(found.index, end + 1) };
  }
}

/**
 * The tokens of valid JSON, each with its place in the document, such as `.engine.rpm` or `.tanks[0]`.
 * @param {string} json
 * @returns {Generator<Token & { depth: number, path: string }>}
 */
function* located(json) {
  /** The open objects and arrays. `index` is null for an object. @type {{ path: string, index: number | null }[]} */
  const open = [];
  let path = "";
  for (const token of tokens(json)) {
    const { kind, text } = token;
    if (text === "}" || text === "]") open.pop();
    const parent = open.at(-1);
    if (parent && kind === "key") path = parent.path + (/^"[\p{L}_][\p{L}\d_]*"$/u.test(text) ? `.${text.slice(1, -1)}` : `.${text}`);
    if (parent && text === "," && parent.index !== null) path = `${parent.path}[${(parent.index += 1)}]`;
    yield { ...token, depth: open.length, path: path || "." };
    if (text === "{") open.push({ path, index: null });
    if (text === "[") {
      open.push({ path, index: 0 });
      path += "[0]";
    }
  }
}

/**
 * The tokens of valid JSON, each with the white space that indents it.
 * @param {string} json
 * @returns {Generator<Token & { space: string, path: string }>}
 */
export function* indented(json) {
  let last = "";
  for (const token of located(json)) {
    const [hasOpened, closes] = [last === "{" || last === "[", token.text === "}" || token.text === "]"];
    const startsLine = last === "," || hasOpened !== closes;
    yield { ...token, space: startsLine ? `\n${"  ".repeat(Math.min(token.depth, DEEPEST_INDENT))}` : last === ":" ? " " : "" };
    last = token.text;
  }
}

/** @type {(text: string) => string | undefined} The number that `text` is, with or without a unit. */
function numberOf(text) {
  if (text.length > LONGEST_NUMBER) return undefined;
  const digits = NUMBER.test(text) ? text : QUANTITY.exec(text)?.[1];
  return Number.isFinite(Number(digits)) ? digits : undefined;
}

/**
 * Each number in a payload, as it was sent, with its path. One in quotes counts, and the path of a whole payload is `.`.
 * @param {string} payload
 * @returns {Generator<[path: string, number: string]>}
 */
export function* numbers(payload) {
  for (const { kind, text, path } of isJson(payload) ? located(payload) : [{ kind: "number", text: payload.trim(), path: "." }]) {
    const number = kind === "number" ? numberOf(text) : kind === "string" ? numberOf(text.slice(1, -1)) : undefined;
    if (number !== undefined) yield [path, number];
  }
}

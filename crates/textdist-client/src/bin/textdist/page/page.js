// The results page. Whatever comes from the server is set as `textContent`, never as markup.

/**
 * @typedef {{ name: string, online: boolean, problem: string | null }} User
 * @typedef {{ id: number, to: string, state: string, type: string, preview: string, text_bytes: number,
 *   envelope_bytes: number | null, stored_unix_ms: number }} Message
 * @typedef {{ revision: number, disconnected: string | null, key_errors: string[], users: User[],
 *   counts: Record<string, number>, text_bytes: number, envelope_bytes: number, messages: Message[] }} Overview
 */

const MAX_TEXT_BYTES = 1 << 20;
const ROWS = 200;
const REDRAW_PAUSE_MS = 200;
const RETRY_PAUSE_MS = 1500;

const encoder = new TextEncoder();
const number = new Intl.NumberFormat();
const percent = new Intl.NumberFormat(undefined, { style: "percent" });
const time = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

const text = /** @type {HTMLTextAreaElement} */ (find("#text"));
const type = /** @type {HTMLInputElement} */ (find("#type"));
const all = /** @type {HTMLInputElement} */ (find("#all"));
const token = /** @type {HTMLInputElement} */ (find("#token"));
const compose = /** @type {HTMLFormElement} */ (find("#compose"));
const send = /** @type {HTMLButtonElement} */ (find("#send"));
const filters = [...find("#filters").querySelectorAll("button")];

let shownState = "";
let sending = false;
let following = new AbortController();

class Unauthorized extends Error {}

/** @type {(selector: string, within?: ParentNode) => HTMLElement} */
function find(selector, within = document) {
  const element = within.querySelector(selector);
  if (!(element instanceof HTMLElement)) throw new Error(`the page has no ${selector}`);
  return element;
}

/**
 * Sets an element's text, leaving it and any selection in it alone if it is the same.
 * @type {(selector: string, content: string, within?: ParentNode) => HTMLElement}
 */
function write(selector, content, within = document) {
  const element = find(selector, within);
  if (element.textContent !== content) element.textContent = content;
  return element;
}

/** @type {(path: string, init: RequestInit) => Promise<Response>} */
async function api(path, init) {
  const saved = sessionStorage.getItem("token");
  const headers = { "content-type": "application/json", ...(saved && { authorization: `Bearer ${saved}` }) };
  const response = await fetch(`api/${path}`, { ...init, headers });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * Makes `list` hold a row for each item. Rows are kept, so a click or a tick survives a redraw.
 * @template T
 * @param {HTMLElement} list
 * @param {string} template
 * @param {Map<string, T>} items
 * @param {(row: HTMLElement, item: T) => void} draw
 * @returns {void}
 */
function reconcile(list, template, items, draw) {
  const rows = new Map([.../** @type {HTMLCollectionOf<HTMLElement>} */ (list.children)].map((r) => [r.dataset.key, r]));
  rows.forEach((row, key) => items.has(key ?? "") || row.remove());
  const blank = find("*", /** @type {HTMLTemplateElement} */ (find(template)).content);
  let next = list.firstElementChild;
  for (const [key, item] of items) {
    const row = rows.get(key) ?? /** @type {HTMLElement} */ (blank.cloneNode(true));
    row.dataset.key = key;
    draw(row, item);
    if (row === next) next = row.nextElementSibling;
    else list.insertBefore(row, next);
  }
}

/** @type {(row: HTMLElement, user: User) => void} */
function drawUser(row, user) {
  find("input", row).setAttribute("value", user.name);
  write(".name", user.name, row);
  write(".presence", user.online ? "online" : "offline", row).dataset.tone = user.online ? "good" : "";
  write(".problem", user.problem ?? "", row);
}

/** @type {(row: HTMLElement, message: Message) => void} */
function drawMessage(row, message) {
  const { text_bytes: bytes, envelope_bytes: sealed } = message;
  const saved = sealed === null ? null : bytes - sealed;
  const isCut = encoder.encode(message.preview).length < bytes;
  row.dataset.state = message.state;
  write("time", time.format(message.stored_unix_ms), row);
  write(".id", String(message.id), row);
  write(".to", message.to, row);
  write(".type", message.type, row);
  write(".preview", message.preview + (isCut ? "…" : ""), row).title = message.preview;
  write(".state", message.state, row);
  write(".bytes", number.format(bytes), row);
  write(".sealed", sealed === null ? "" : `${number.format(sealed)} sealed`, row);
  write(".saved", saved === null ? "–" : number.format(saved), row).classList.toggle("good", (saved ?? 0) > 0);
  write(".share", saved !== null && saved > 0 ? percent.format(saved / bytes) : "", row);
  find(".cancel", row).hidden = message.state === "delivered" || message.state === "cancelled";
}

/** @type {(overview: Overview) => void} */
function draw({ disconnected, key_errors, users, counts, text_bytes, envelope_bytes, messages }) {
  drawLink(disconnected === null ? null : `No broker: ${disconnected}`);
  reconcile(find("#users"), "#user", new Map(users.map((user) => [user.name, user])), drawUser);
  write("#online", `${users.filter((user) => user.online).length} of ${users.length} online`);
  write("#key-errors", key_errors.join("\n"));
  find("#no-users").hidden = users.length > 0;

  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const countOf = (/** @type {string} */ state) => (state ? (counts[state] ?? 0) : total);
  for (const filter of filters) {
    write("b", number.format(countOf(filter.value)), filter);
    filter.ariaPressed = String(filter.value === shownState);
  }
  const saved = text_bytes - envelope_bytes;
  const verdict = saved > 0 ? `${percent.format(saved / text_bytes)} saved` : `${number.format(Math.abs(saved))} more`;
  const sizes = `${number.format(text_bytes)} bytes of text sealed into ${number.format(envelope_bytes)}`;
  write("#totals", envelope_bytes > 0 ? `${sizes}: ${verdict}` : "");

  const newestFirst = new Map(messages.reverse().map((message) => [String(message.id), message]));
  reconcile(find("#messages"), "#message", newestFirst, drawMessage);
  const unlisted = countOf(shownState) - messages.length;
  const more = unlisted > 0 ? `${number.format(unlisted)} older messages are listed by textdist status.` : "";
  write("#more", messages.length === 0 ? "No messages." : more);
  drawForm();
}

/** @type {(trouble: string | null) => void} */
function drawLink(trouble) {
  write("#link", trouble ?? "Connected to the broker").dataset.tone = trouble ? "bad" : "good";
}

/** @returns {HTMLInputElement[]} */
function boxes() {
  return [...find("#users").querySelectorAll("input")];
}

/** @returns {string[]} */
function recipients() {
  return boxes().flatMap((box) => (box.checked ? [box.value] : []));
}

/** @returns {void} */
function drawForm() {
  const [to, bytes] = [recipients(), encoder.encode(text.value).length];
  const isTooLong = bytes > MAX_TEXT_BYTES;
  all.checked = to.length > 0 && to.length === boxes().length;
  all.indeterminate = to.length > 0 && !all.checked;
  write("#size", isTooLong ? "over the limit of 1 MiB" : `${number.format(bytes)} bytes`).classList.toggle("bad", isTooLong);
  reconcile(find("#chosen"), "#chosen-user", new Map(to.map((name) => [name, name])), (row, name) => write("bdi", name, row));
  write("#send", to.length === 0 ? "Choose recipients" : `Send to ${to.length === 1 ? to[0] : `${to.length} users`}`);
  send.disabled = sending || isTooLong || to.length === 0;
}

/**
 * Whether the user has seen who gets the text. If not all their names are on the screen, this asks.
 * @type {(to: string[]) => boolean}
 */
function hasSeen(to) {
  const { top, bottom } = find("#chosen").getBoundingClientRect();
  return (top >= 0 && bottom <= innerHeight) || confirm(`Send to these ${to.length}?\n${to.join(", ")}`);
}

/**
 * Runs a request, and says how it went.
 * @type {(request: () => Promise<string>) => Promise<void>}
 */
async function report(request) {
  try {
    write("#note", await request()).className = "good";
  } catch (error) {
    const isRefusal = error instanceof Error && !(error instanceof TypeError) && error.message;
    const unanswered = "The sender did not answer. Check the list before you try again.";
    write("#note", isRefusal ? `Refused: ${error.message}` : unanswered).className = "bad";
    find("#note").scrollIntoView({ block: "nearest" });
  }
}

/**
 * Draws each new status as it comes, until it is called again or a token is needed.
 * @returns {Promise<void>}
 */
async function follow() {
  following.abort();
  const { signal } = (following = new AbortController());
  let after = "";
  while (!signal.aborted) {
    try {
      const response = await api(`status?limit=${ROWS}${shownState && `&state=${shownState}`}${after}`, { signal });
      const overview = /** @type {Overview} */ (await response.json());
      draw(overview);
      after = `&after=${overview.revision}`;
      find("#unlock").hidden = true;
      find("main").hidden = false;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Unauthorized) return askForToken();
      drawLink("The sender does not answer. Trying again…");
      after = "";
    }
    find("main").classList.toggle("stale", !after);
    await new Promise((resolve) => setTimeout(resolve, after ? REDRAW_PAUSE_MS : RETRY_PAUSE_MS));
  }
}

/** @returns {void} */
function askForToken() {
  write("#link", "Locked").dataset.tone = "";
  write("#unlock-note", sessionStorage.getItem("token") ? "That is not the token." : "");
  sessionStorage.removeItem("token");
  find("main").hidden = true;
  find("#unlock").hidden = false;
  token.focus();
}

find("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", token.value.trim());
  token.value = "";
  follow();
});

compose.addEventListener("input", (event) => {
  if (event.target === all) boxes().forEach((box) => (box.checked = all.checked));
  // If the page got shorter while it is scrolled to its end, the list would move under the pointer.
  const card = find("#sending");
  card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  write("#note", "");
  drawForm();
});

// Enter in a field submits a form. Only the button may send.
compose.addEventListener("submit", (event) => event.preventDefault());

send.addEventListener("click", async () => {
  const body = { to: recipients(), type: type.value, text: text.value };
  if (!compose.reportValidity() || !hasSeen(body.to)) return;
  sending = true;
  drawForm();
  await report(async () => {
    const response = await api("messages", { method: "POST", body: JSON.stringify(body) });
    const stored = /** @type {Message[]} */ (await response.json());
    if (text.value === body.text) text.value = "";
    // The next text must not go to these unless they are chosen again.
    for (const box of boxes()) if (body.to.includes(box.value)) box.checked = false;
    find("#sending").style.minHeight = "";
    return stored.length === 1 ? `Stored as message ${stored[0].id}.` : `Stored as ${stored.length} messages.`;
  });
  sending = false;
  drawForm();
  find("#note").scrollIntoView({ block: "nearest" });
});

find("#messages").addEventListener("click", ({ target }) => {
  const id = target instanceof HTMLButtonElement && target.closest("tr")?.dataset.key;
  if (id && confirm(`Cancel message ${id}? Its recipient will be told of the gap.`)) {
    report(() => api(`messages/${id}`, { method: "DELETE" }).then(() => `Cancelled message ${id}.`));
  }
});

for (const filter of filters) {
  filter.addEventListener("click", () => {
    shownState = filter.value;
    follow();
  });
}

follow();

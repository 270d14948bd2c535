// Polls the broker each second, and shows the sign-in, an alarm, or the page that the URL names.

import { change, explain, needsSignIn, read, Refusal } from "./api.mjs";
import { Nodes } from "./cluster.mjs";
import { announce, dismiss } from "./dialog.mjs";
import { find, html, untrusted, update } from "./dom.mjs";
import { bytes, capitalised, duration } from "./format.mjs";
import { LISTS } from "./lists.mjs";
import { NEARLY_FULL_PERCENT, Overview } from "./overview.mjs";
import { Pager } from "./pager.mjs";

/** @import { Access, Stats } from "./api.mjs" */

const PAUSE_MS = 1000;

const [main, tabs, signOut, alarm] = ["main", "tabs", "sign-out", "alarm"].map((id) => find(id, HTMLElement));
const form = find("sign-in", HTMLFormElement);
const token = find("token", HTMLInputElement);
const overview = new Overview();
const nodes = new Nodes();

/** @type {Pager | undefined} */
let pager;
/** When the figures on the page were read. @type {Date | undefined} */
let lastHeard;
let lastUptimeSeconds = 0;
/** Ends the pause between two readings. */
let hurry = () => {};

/** @type {() => void} */
function showPage() {
  const [route, query] = location.hash.slice(1).split("?");
  const list = LISTS.find((list) => list.route === route);
  pager?.close();
  pager = list && !main.hidden ? new Pager(list, new URLSearchParams(query).get("prefix") ?? "") : undefined;
  find("overview", HTMLElement).hidden = Boolean(list);
  find("list", HTMLElement).hidden = !list;
  for (const tab of tabs.querySelectorAll("a")) tab.ariaCurrent = tab.hash === `#${list?.route ?? "overview"}` ? "page" : null;
}

/**
 * The condition is in the tab's title too, where it is seen from other tabs.
 * @param {"good" | "warn" | "bad" | "idle"} tone
 * @param {string} condition
 * @param {[headline: string, advice: string]} [warning]
 * @returns {void}
 */
function showCondition(tone, condition, warning) {
  const badge = find("condition", HTMLElement);
  badge.className = `state ${tone}`;
  update(badge, condition);
  document.title = tone === "good" ? "Holdfast" : `${condition} · Holdfast`;
  update(alarm, ...(warning ? [html("p", { class: tone }, html("b", {}, warning[0]), " ", warning[1])] : []));
}

/** @type {(stats: Stats) => void} */
function showHealth(stats) {
  const advice = "Let the largest backlog drain, drop its session, or make room on the disk.";
  const [unhealthy] = nodes.unhealthy();
  if (stats.disk?.full) {
    const refused = stats.disk.used_percent < 100 ? "messages for the largest backlog" : "new messages";
    showCondition("bad", "Full", [`Storage is full, so ${refused} are refused.`, `${advice} Publishing then resumes by itself.`]);
  } else if (!stats.ready) {
    showCondition("bad", "Not ready", ["The broker cannot acknowledge messages.", "Its log says why."]);
  } else if (unhealthy) {
    showCondition("warn", "Degraded", [`Node ${unhealthy.id} needs seeing to.`, "The cluster is serving, but can bear one failure less."]);
  } else if (stats.disk && stats.disk.used_percent >= NEARLY_FULL_PERCENT) {
    showCondition("warn", "Nearly full", [`Storage is ${stats.disk.used_percent}% full.`, advice]);
  } else {
    showCondition("good", "Ready");
  }
  update(find("about", HTMLElement), `Version ${stats.version}, up for ${duration(stats.uptime_seconds)}`);
  const backup = find("backup", HTMLElement);
  backup.hidden = !stats.disk;
  backup.title = `About ${bytes(stats.disk?.used_bytes)}`;
}

/** @type {(error: unknown) => void} */
function showSilence(error) {
  overview.recordGap();
  main.classList.add("stale");
  const age = lastHeard ? `What is shown is from ${lastHeard.toLocaleString()}. ` : "";
  if (error instanceof Refusal) nodes.suspectRestart();
  else nodes.forget();
  const [condition, headline] = !(error instanceof Refusal)
    ? ["Unreachable", "The broker does not answer."]
    : nodes.isLeaderless()
      ? ["No leader", "This node finds no leader, so it acknowledges nothing."]
      : ["Refused", `The broker refuses this page: ${error.message}.`];
  showCondition("bad", condition, [headline, `${age}This page keeps trying.`]);
}

/** @type {() => void} */
function showSignIn() {
  showCondition("idle", "Signed out");
  if (!form.hidden) return;
  main.hidden = tabs.hidden = signOut.hidden = true;
  form.hidden = false;
  lastHeard = undefined;
  showPage();
  dismiss();
  overview.forget();
  nodes.forget();
  token.focus();
}

/** @type {() => Promise<void>} */
async function refresh() {
  // A restart may have added or removed the token.
  if (main.hidden || main.classList.contains("stale")) {
    /** @type {Access} */
    const access = await read("sign-in");
    if (access.token_required && !access.signed_in) return showSignIn();
    signOut.hidden = !access.token_required;
  }
  void nodes.refresh();
  /** @type {Stats} */
  const stats = await read("stats");
  if (stats.uptime_seconds < lastUptimeSeconds) nodes.suspectRestart();
  lastUptimeSeconds = stats.uptime_seconds;
  lastHeard = new Date();
  main.classList.remove("stale");
  showHealth(stats);
  overview.record(stats);
  if (main.hidden) {
    main.hidden = tabs.hidden = false;
    form.hidden = true;
    showPage();
  }
  if (document.hidden) return;
  pager?.refresh(stats);
  void overview.refresh(!pager);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const fault = find("sign-in-fault", HTMLElement);
  update(fault);
  try {
    await change("POST", "sign-in", { token: token.value });
    /** @type {Access} */
    const access = await read("sign-in");
    if (!access.signed_in) update(fault, "The token is right, but this browser does not keep the cookie.");
    form.reset();
    hurry();
  } catch (error) {
    update(fault, needsSignIn(error) ? "That is not the token." : `${capitalised(explain(error))}.`);
    token.select();
  }
});

signOut.addEventListener("click", async () => {
  try {
    await change("POST", "sign-out");
    hurry();
  } catch (error) {
    announce("bad", "Still signed in: ", untrusted(explain(error), 200));
  }
});

addEventListener("hashchange", () => {
  showPage();
  if (!pager) hurry();
});

for (;;) {
  await refresh().catch((error) => (needsSignIn(error) ? showSignIn() : showSilence(error)));
  await new Promise((resolve) => {
    hurry = () => resolve(undefined);
    setTimeout(hurry, PAUSE_MS);
  });
}

// Polls the broker each second, and shows the sign-in, an alarm, or the page that the address names.

import { change, explain, needsSignIn, read, Refusal, Silence } from "./api.mjs";
import { find, untrusted, update } from "./dom.mjs";
import { bytes, capitalised, duration } from "./format.mjs";
import { readConnectors, showCondition, showHealth } from "./health.mjs";
import { closePage, showPage } from "./navigation.mjs";
import { Overview } from "./pages/overview.mjs";
import { Nodes } from "./parts/cluster.mjs";
import { announce, dismiss } from "./parts/dialog.mjs";

/** @import { Access, Stats } from "./types.mjs" */

const PAUSE_MS = 1000;

const [main, tabs, signOut] = ["main", "tabs", "sign-out"].map((id) => find(id, HTMLElement));
const form = find("sign-in", HTMLFormElement);
const token = find("token", HTMLInputElement);
const overview = new Overview();
const nodes = new Nodes();

/** When the figures on the page were read. @type {Date | undefined} */
let lastHeard;
let lastUptimeSeconds = 0;
/** Ends the pause between two readings. */
let hurry = () => {};

/** @type {(stats: Stats) => void} */
function showFooter(stats) {
  update(find("about", HTMLElement), `Version ${stats.version}, up for ${duration(stats.uptime_seconds)}`);
  const backup = find("backup", HTMLElement);
  backup.hidden = !stats.disk;
  backup.title = `About ${bytes(stats.disk?.used_bytes)}`;
}

/** @type {(error: unknown) => void} */
function showSilence(error) {
  if (!(error instanceof Refusal || error instanceof Silence)) reportError(error);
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
  closePage();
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
  const connectors = await readConnectors();
  if (stats.uptime_seconds < lastUptimeSeconds) nodes.suspectRestart();
  lastUptimeSeconds = stats.uptime_seconds;
  lastHeard = new Date();
  main.classList.remove("stale");
  showHealth(stats, connectors, nodes.unhealthy());
  showFooter(stats);
  overview.record(stats, connectors);
  if (main.hidden) {
    main.hidden = tabs.hidden = false;
    form.hidden = true;
    overview.start();
    showPage();
  }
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

addEventListener("hashchange", () => main.hidden || showPage());

for (;;) {
  await refresh().catch((error) => (needsSignIn(error) ? showSignIn() : showSilence(error)));
  await new Promise((resolve) => {
    hurry = () => resolve(undefined);
    setTimeout(hurry, PAUSE_MS);
  });
}

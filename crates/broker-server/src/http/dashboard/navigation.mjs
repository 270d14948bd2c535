// Shows the page that the address names, with its tabs.

import { address, here } from "./address.mjs";
import { card, find, html, update } from "./dom.mjs";
import { bridgePage } from "./pages/bridge.mjs";
import { clientPage } from "./pages/client.mjs";
import { historyPage } from "./pages/history.mjs";
import { letterPage } from "./pages/letter.mjs";
import * as lists from "./pages/lists.mjs";
import { publishPage } from "./pages/publish.mjs";
import { dispatcherPage, groupPage } from "./pages/reader.mjs";
import { retainedPage } from "./pages/retained.mjs";
import { sitesPage } from "./pages/sites.mjs";
import { topicsPage } from "./pages/topics.mjs";
import { closeMessage } from "./parts/message.mjs";
import { setPaused } from "./poll.mjs";

/**
 * Fills `root` and keeps it up to date until `signal` aborts. A page that returns a function is told by it of a new
 * address with the same route. Any other is built afresh.
 * @typedef {(root: HTMLElement, signal: AbortSignal) => (() => void) | void} Page
 *
 * @typedef {{ title: string, pages: Record<string, Page | null> }} Tab The first route is the tab's own.
 */

/** The overview has no function here, since it lives on behind the other pages to keep its charts. @type {[title: string, tabs: Tab[]][]} */
const SECTIONS = [
  ["Overview", [{ title: "Overview", pages: { overview: null } }]],
  [
    "Topics",
    [
      { title: "Live", pages: { topics: topicsPage } },
      { title: "History", pages: { history: historyPage } },
      { title: "Retained", pages: { retained: lists.retained, "retained-message": retainedPage } },
      { title: "Publish", pages: { publish: publishPage } },
    ],
  ],
  [
    "Clients",
    [
      { title: "Connected", pages: { clients: lists.clients } },
      { title: "Sessions", pages: { sessions: lists.sessions, client: clientPage } },
      { title: "Groups", pages: { groups: lists.groups, group: groupPage } },
      { title: "Events", pages: { events: lists.events } },
    ],
  ],
  ["Dispatchers", [{ title: "Dispatchers", pages: { dispatchers: lists.dispatchers, dispatcher: dispatcherPage } }]],
  [
    "Bridges",
    [
      { title: "From here", pages: { bridges: lists.bridges, bridge: bridgePage } },
      { title: "Sites", pages: { sites: sitesPage } },
    ],
  ],
  [
    "Dead letters",
    [
      { title: "Letters", pages: { "dead-letters": lists.deadLetters, "dead-letter": letterPage } },
      { title: "Queues", pages: { "dead-letter-queues": lists.letterQueues } },
    ],
  ],
];

const [sections, subsections, overview, root] = ["tabs", "subtabs", "overview", "page"].map((id) => find(id, HTMLElement));

const pause = find("pause", HTMLButtonElement);
pause.addEventListener("click", () => showPaused(pause.ariaPressed !== "true"));

/** @type {(isOn: boolean) => void} */
function showPaused(isOn) {
  setPaused(isOn);
  pause.ariaPressed = String(isOn);
}

/** @type {{ route: string, ending: AbortController, follow: (() => void) | void } | undefined} */
let shown;

/** @type {Page} */
const missingPage = (root) => root.append(card("No such page", [], html("p", { class: "empty" }, "Nothing has this address. Choose a page above.")));

/** Stops the page's reading, and clears every name from it. @type {() => void} */
export function closePage() {
  shown?.ending.abort();
  shown = undefined;
  pause.hidden = true;
  closeMessage();
  root.replaceChildren();
}

/** @type {() => void} */
export function showPage() {
  const route = here().route || "overview";
  showPaused(false);
  closeMessage();
  if (shown?.follow && shown.route === route) return shown.follow();
  const hadFocus = root.contains(document.activeElement) || overview.contains(document.activeElement);
  closePage();

  const hasRoute = (/** @type {Tab} */ tab) => Object.hasOwn(tab.pages, route);
  /** @type {(title: string, tabs: Tab[]) => HTMLElement} */
  const tabLink = (title, tabs) => html("a", { href: address(Object.keys(tabs[0].pages)[0]), ...(tabs.some(hasRoute) && { "aria-current": "page" }) }, title);
  const tabs = SECTIONS.find(([, tabs]) => tabs.some(hasRoute))?.[1] ?? [];
  showLinks(sections, SECTIONS.map(([title, tabs]) => tabLink(title, tabs)));
  showLinks(subsections, tabs.length > 1 ? tabs.map((tab) => tabLink(tab.title, [tab])) : []);

  const page = tabs.length > 0 ? tabs.find(hasRoute)?.pages[route] : missingPage;
  [overview.hidden, root.hidden, pause.hidden] = [Boolean(page), !page, !page];
  const ending = new AbortController();
  shown = { route, ending, follow: page?.(root, ending.signal) };
  scrollTo(0, 0);
  if (hadFocus) root.querySelector("h2")?.focus({ preventScroll: true });
}

/** @type {(bar: HTMLElement, links: HTMLElement[]) => void} The tab that was pressed keeps the focus. */
function showLinks(bar, links) {
  const focused = [...bar.children].findIndex((tab) => tab === document.activeElement);
  update(bar, ...links);
  bar.querySelectorAll("a")[focused]?.focus();
}

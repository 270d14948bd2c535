// The topics: a live tree or the matches of a search, and beside it the topic that is chosen.

import { address, parameter, remember } from "../address.mjs";
import { read, Refusal } from "../api.mjs";
import { card, faultLine, html, link, textBox, update } from "../dom.mjs";
import { counted, eachSecond, rate } from "../format.mjs";
import { Tree } from "../parts/tree.mjs";
import { poll } from "../poll.mjs";
import { showTopic } from "./topic.mjs";

/** @import { Page } from "../navigation.mjs" */
/** @import { Children } from "../parts/tree.mjs" */
/** @import { TopicCount, TopicStatus } from "../types.mjs" */

const PAGE_ITEMS = 100;

/** @type {(text: string) => { filter: string } | { search: string }} No topic has a wildcard, so text with one is a filter. */
const selection = (text) => (/[+#]/.test(text) ? { filter: text } : { search: text });

/** @type {(text: string, from: string | null) => Promise<Children>} An exact match goes first. */
async function search(text, from) {
  /** @type {{ items: TopicStatus[], next: string | null }} */
  const { items, next } = await read("topics", { ...selection(text), from, limit: PAGE_ITEMS });
  /** @type {{ items: TopicStatus[] } | undefined} */
  const exact = from === null && "search" in selection(text) ? await read("topics", { filter: text, limit: 1 }).catch(unlessNoFilter) : undefined;
  const found = [...(exact?.items ?? []).filter(({ topic }) => topic === text), ...items.filter(({ topic }) => topic !== text)];
  return { next, items: found.map((topic) => ({ name: topic.topic, path: topic.topic, topics: 1, has_children: false, messages_per_second: topic.messages_per_second, topic })) };
}

/** @type {(error: unknown) => undefined} Not every text can be a filter. */
function unlessNoFilter(error) {
  if (!(error instanceof Refusal && error.status === 400)) throw error;
}

/** @type {Page} */
export function topicsPage(root, signal) {
  const box = textBox("Search, or filter as in site/#", parameter("search"), "search");
  const tree = new Tree((parent, from) => (box.value ? search(box.value, from) : read("topics/children", { parent, from, limit: PAGE_ITEMS })), signal);
  const [summary, pane, back] = [html("span", { class: "note" }), html("div", { class: "stack" }), html("a", { class: "back" }, "← All topics")];
  const explorer = root.appendChild(html("div", { class: "explorer" }, card("Topics", [summary], box, tree.element), pane));

  /** @type {(totals: TopicCount) => void} */
  function showTotals({ topics, messages_per_second, partial }) {
    const figures = [counted(topics, "topic"), ...(messages_per_second ? [eachSecond(rate)(messages_per_second)] : []), ...(partial ? ["some are missing"] : [])];
    summary.title = partial ? "The broker has seen more topics than it keeps track of." : "";
    update(summary, figures.join(" · "));
  }
  // The tree shows why it cannot be read, which need not be said twice.
  const recount = poll({ signal, fault: faultLine(), pauseMs: 2000 }, () => read("topics/count", selection(box.value)), showTotals);

  /** @type {() => void} */
  function startSearch() {
    update(summary);
    back.href = address("topics", { search: box.value || null });
    tree.restart(box.value ? "Nothing matches." : "No message has been published yet.");
    void recount();
  }
  box.addEventListener("input", () => {
    remember({ search: box.value || null });
    startSearch();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    tree.focus();
  });
  startSearch();

  let shown = new AbortController();
  signal.addEventListener("abort", () => shown.abort());
  /** @type {() => void} */
  function followAddress() {
    const [topic, text] = [parameter("topic"), parameter("search") ?? ""];
    if (text !== box.value) {
      box.value = text;
      startSearch();
    }
    shown.abort();
    shown = new AbortController();
    tree.select(topic);
    explorer.classList.toggle("has-topic", topic !== null);
    if (topic === null) return pane.replaceChildren(html("p", { class: "card empty" }, "Choose a topic to read its messages, or ", link(address("publish"), "publish one"), "."));
    pane.replaceChildren(back);
    showTopic(pane, topic, shown.signal);
    if (pane.getBoundingClientRect().top < 0) scrollTo(0, 0);
    // On a narrow screen the topic takes the tree's place.
    if (!tree.element.checkVisibility()) pane.querySelector("h2")?.focus();
  }
  followAddress();
  return followAddress;
}

// The nodes of a cluster. Each node answers for these itself, so they are shown without a leader too.

import { read, Refusal } from "./api.mjs";
import { find, foreign, note, state } from "./dom.mjs";
import { bytes, count, duration } from "./format.mjs";
import { foreignIfAny, stacked } from "./lists.mjs";
import { Table } from "./table.mjs";

/** @import { Cluster, ClusterNode } from "./api.mjs" */
/** @import { Layout } from "./table.mjs" */

/** @type {(node: ClusterNode) => boolean} */
const isHealthy = ({ role, error }) => (role === "leader" || role === "follower") && error === null;

/** How a node's clock stands to the leader's. */
const skew = (/** @type {number | null} */ aheadMs) => {
  if (aheadMs === null) return note("unknown");
  const seconds = Math.abs(aheadMs) / 1000;
  return seconds < 1 ? "in step" : state("warn", `${duration(seconds)} ${aheadMs > 0 ? "ahead" : "behind"}`);
};

/** @type {Layout<ClusterNode & { isThis: boolean }>} */
const NODES = {
  key: (node) => String(node.id),
  empty: "",
  columns: [
    ["Node", "name", ({ id, isThis }) => (isThis ? [`${id} `, note("this one")] : String(id))],
    ["Address", "text", (node) => foreign(node.address)],
    ["Role", "text", (node) => stacked(state(isHealthy(node) ? "good" : node.role === "learner" ? "warn" : "bad", node.role), foreignIfAny(node.error, 200))],
    ["Records behind", "number", ({ progress }) => (progress ? count(progress.lag_records) : note("unknown"))],
    ["Room", "number", ({ progress }) => (progress ? bytes(progress.room_bytes) : note("unknown"))],
    ["Clock", "text", ({ progress }) => skew(progress?.clock_skew_ms ?? null)],
  ],
};

export class Nodes {
  #card = find("cluster", HTMLElement);
  #table = new Table(find("nodes", HTMLElement), NODES);
  #isReading = false;
  #isAlone = false;
  /** As last read, if that worked. @type {Cluster | undefined} */
  #cluster;

  /** The nodes that need seeing to. @type {() => ClusterNode[]} */
  ailing() {
    return this.#cluster?.nodes.filter((node) => !isHealthy(node) && node.role !== "learner") ?? [];
  }

  /** Whether this node answers, and finds no leader. @type {() => boolean} */
  isLeaderless() {
    return this.#cluster?.leader === null;
  }

  /** It takes seconds while a node is silent, so nothing waits for it. @type {() => Promise<void>} */
  async refresh() {
    if (this.#isReading || this.#isAlone) return;
    this.#isReading = true;
    try {
      this.#show(await read("cluster"));
    } catch (error) {
      this.#show(undefined);
      this.#isAlone = error instanceof Refusal && error.status === 404;
    }
    this.#isReading = false;
  }

  /** A restart may have put a lone broker in a cluster. @type {() => void} */
  suspectRestart() {
    this.#isAlone = false;
  }

  /** @type {() => void} */
  forget() {
    this.suspectRestart();
    this.#show(undefined);
  }

  /** @type {(cluster: Cluster | undefined) => void} */
  #show(cluster) {
    this.#cluster = cluster;
    this.#card.hidden = !cluster;
    this.#table.show(cluster?.nodes.map((node) => ({ ...node, isThis: node.id === cluster.node })) ?? []);
  }
}

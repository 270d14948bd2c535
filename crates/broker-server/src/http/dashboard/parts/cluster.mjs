// The nodes of a cluster. Each node answers for these itself, so they are shown without a leader too.

import { read, Refusal } from "../api.mjs";
import { find, note, stacked, state, untrusted, untrustedIfAny } from "../dom.mjs";
import { bytes, count, duration } from "../format.mjs";
import { Table } from "./table.mjs";

/** @import { Cluster, ClusterNode } from "../types.mjs" */
/** @import { Layout } from "./table.mjs" */

/** @type {(node: ClusterNode) => boolean} */
const isHealthy = ({ role, error }) => (role === "leader" || role === "follower") && error === null;

/** How far a node's clock is from the leader's. */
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
    ["Address", "text", (node) => untrusted(node.address)],
    ["Role", "text", (node) => stacked(state(isHealthy(node) ? "good" : node.role === "learner" ? "warn" : "bad", node.role), untrustedIfAny(node.error, 200))],
    ["Records behind", "number", ({ progress }) => (progress ? count(progress.lag_records) : note("unknown"))],
    ["Room", "number", ({ progress }) => (progress ? bytes(progress.room_bytes) : note("unknown"))],
    ["Clock", "text", ({ progress }) => skew(progress?.clock_skew_ms ?? null)],
  ],
};

export class Nodes {
  #card = find("cluster", HTMLElement);
  #table = new Table(find("nodes", HTMLElement), NODES);
  #isReading = false;
  #isStandalone = false;
  /** The last status, or undefined if reading it failed. @type {Cluster | undefined} */
  #cluster;

  /** The nodes that need attention. @type {() => ClusterNode[]} */
  unhealthy() {
    return this.#cluster?.nodes.filter((node) => !isHealthy(node) && node.role !== "learner") ?? [];
  }

  /** Whether this node answers, and finds no leader. @type {() => boolean} */
  isLeaderless() {
    return this.#cluster?.leader === null;
  }

  /** This takes seconds while a node is unreachable, so callers do not await it. @type {() => Promise<void>} */
  async refresh() {
    if (this.#isReading || this.#isStandalone) return;
    this.#isReading = true;
    try {
      this.#show(await read("cluster"));
    } catch (error) {
      this.#show(undefined);
      this.#isStandalone = error instanceof Refusal && error.status === 404;
    }
    this.#isReading = false;
  }

  /** Asks again whether the broker is in a cluster, which a restart may have changed. @type {() => void} */
  suspectRestart() {
    this.#isStandalone = false;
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

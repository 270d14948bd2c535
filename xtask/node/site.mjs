// Small web servers on loopback, for the checks to talk to.

import { once } from "node:events";
import { createServer } from "node:http";

/**
 * Serves until the script ends, and gives its address, as in `http://127.0.0.1:40123`.
 * @param {import("node:http").RequestListener} answer
 * @returns {Promise<string>}
 */
export async function serveSite(answer) {
  const site = createServer(answer).on("connection", (socket) => socket.unref());
  await once(site.listen(0, "127.0.0.1").unref(), "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (site.address()).port}`;
}

/** @type {() => Promise<string>} An empty page, which is somebody else's site. */
export const serveOtherSite = () => serveSite((_, response) => response.setHeader("content-type", "text/html").end("<p>"));

// Each view has an address, such as `#client?id=pump-7`, so it can be bookmarked and passed on.

/** @typedef {Record<string, string | number | null | undefined>} Parameters A null or undefined one is left out. */

/** @type {(parameters: Parameters) => URLSearchParams} */
export const toQuery = (parameters) =>
  new URLSearchParams(Object.entries(parameters).flatMap(([name, value]) => (value === null || value === undefined ? [] : [[name, String(value)]])));

/** @type {(route: string, parameters?: Parameters) => string} */
export function address(route, parameters = {}) {
  // Slashes are left as they are, so that a topic can be read in the address bar.
  const query = String(toQuery(parameters)).replaceAll("%2F", "/");
  return query ? `#${route}?${query}` : `#${route}`;
}

/** @type {() => { route: string, query: URLSearchParams }} */
export function here() {
  const [route, ...query] = location.hash.slice(1).split("?");
  return { route, query: new URLSearchParams(query.join("?")) };
}

/** @type {(name: string) => string | null} */
export const parameter = (name) => here().query.get(name);

/** @type {(changes: Parameters) => string} The address of this view, with some parameters changed. */
export function amended(changes) {
  const { route, query } = here();
  return address(route, { ...Object.fromEntries(query), ...changes });
}

/** @type {(changes: Parameters) => void} Notes a choice in the address, without adding a step for the Back button. */
export const remember = (changes) => history.replaceState(null, "", amended(changes));

/** @type {(topic: string) => string} */
export const topicAddress = (topic) => address("topics", { topic });

/** @type {(id: string, user: string | null) => string} */
export const clientAddress = (id, user) => address("client", { id, user });

// The address holds the view and its filters, so that any page can be shared.

import { search } from "./api.js";

export const address = (view, values = {}) => `#${view}?${search(values)}`.replace(/\?$/, "");

export const reportAddress = ({ id, request, choice }) => address("report", { id, request, choice });

export function readAddress() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  return { view: view || "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Changes `query` and the address, without a step in the history. */
export function amend(query, changes) {
  history.replaceState(history.state, "", address(readAddress().view, Object.assign(query, changes)));
}

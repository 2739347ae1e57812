// The controls that narrow a view. Each reads `query`, and gives its changes to `change`.

import { h, labelled, setOptions } from "../dom.js";
import { localTime } from "../format.js";

const HOURS = new Map([["1h", 1], ["6h", 6], ["24h", 24], ["7d", 7 * 24], ["30d", 30 * 24]]);
const PERIODS = [["1h", "last hour"], ["6h", "last 6 hours"], ["24h", "last 24 hours"], ["7d", "last 7 days"], ["30d", "last 30 days"]];

export const ANY = ["", "any"];
export const named = (names) => [...new Set(names)].map((name) => [name, name]);

/** `offer` sets its [value, text] pairs. The address's value is always among them, as it applies. */
export function choice(title, name, query, change, pairs = []) {
  const select = h("select", { onchange: () => change({ [name]: select.value }) });
  function offer(pairs) {
    const missing = query[name] && !pairs.some(([value]) => value === query[name]);
    setOptions(select, missing ? [...pairs, [query[name], query[name]]] : pairs);
    if (query[name]) select.value = query[name];
    else select.selectedIndex = 0;
  }
  offer(pairs);
  return Object.assign(labelled(title, select), { offer });
}

export function textFilter(title, name, query, change, properties) {
  const input = h("input", { type: "search", value: query[name] ?? "", spellcheck: false, ...properties });
  const apply = () => input.value.trim() !== (query[name] ?? "") && change({ [name]: input.value.trim() });
  Object.assign(input, { onchange: apply, oninput: () => input.value || apply() });
  return labelled(title, input);
}

/** An address may have Unix seconds or ISO 8601, as the service takes both. */
function inputValue(moment) {
  const date = new Date(isNaN(moment) ? moment : moment * 1000);
  return moment && !isNaN(date) ? localTime(date / 1000) : "";
}

/** `usual` is the period of an address that names none, or "" for any time. */
export function periodFilter(query, change, usual) {
  const [from, to] = [query.since, query.until].map((moment) => h("input", { type: "datetime-local", step: 1, value: inputValue(moment), onchange }));
  const ends = [labelled("From", from), labelled("To", to)];
  const pairs = [...(usual ? [] : [["", "any time"]]), ...PERIODS, ["between", "from, to"]];
  const select = setOptions(h("select", { onchange }), pairs, query.since || query.until ? "between" : HOURS.has(query.last) ? query.last : usual);
  const showEnds = () => ends.forEach((end) => (end.hidden = select.value !== "between"));

  function onchange() {
    const between = select.value === "between";
    const [since, until] = [from, to].map(({ value }) => (between && value ? new Date(value) / 1000 : ""));
    showEnds();
    change({ last: between ? "" : select.value, since, until });
  }

  showEnds();
  return [labelled("Period", select), ends];
}

/** The `since` and `until` that `query` means now. */
export function periodOf({ last, since, until }) {
  return since || until || !HOURS.has(last) ? { since, until } : { since: Math.floor(Date.now() / 1000) - 3600 * HOURS.get(last) };
}

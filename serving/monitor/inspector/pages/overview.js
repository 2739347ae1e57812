// A period's verdicts: in all, over time, by client and by rule. Each number leads to its requests.

import { address, amend } from "../address.js";
import { read } from "../api.js";
import { box, controls, fill, h, link, note, section, table, warning } from "../dom.js";
import { ANY, choice, named, periodFilter, periodOf } from "../parts/filters.js";
import { percent, whole } from "../format.js";
import { inUse, poll, restartable } from "../live.js";
import { timeline } from "../plots/timeline.js";
import { OUTCOMES, outcomeOf } from "../parts/verdict.js";

/** Every sequence is in just one of these, and each is a filter of the list. */
const GROUPS = [
  ["Unchecked", "accent", { status: "unchecked" }],
  ["Allow", "good", { status: "checked", action: "allow" }],
  ["Flag", "warn", { status: "checked", action: "flag" }],
  ["Redact", "cut", { status: "checked", action: "redact" }],
  ["Block", "bad", { status: "checked", action: "block" }],
];

/** The counts have a status of their own for the cancelled, which the list has among the unchecked. */
const asListed = ({ status, ...rest }) => ({ ...rest, status: status === "cancelled" ? "unchecked" : status });
const among = (counts, filter) => counts.filter((each) => Object.entries(filter).every(([name, value]) => asListed(each)[name] === value));
const sum = (counts) => counts.reduce((total, { count }) => total + count, 0);
const checkedShare = (counts) => percent(sum(among(counts, { status: "checked" })), sum(counts));

export async function showOverview({ open, followPolicy, signal, query }) {
  const client = choice("Client", "client", query, change);
  const [totals, tables, chart] = [h("div"), h("div"), timeline()];

  function change(changes) {
    amend(query, changes);
    load();
  }

  const load = restartable(signal, (signal) => {
    let first = true;
    return poll(signal, 5000, async () => {
      const overview = await read("overview", { ...periodOf(query), client: query.client }, signal);
      const list = (filter) => address("requests", { since: overview.since, until: query.until && overview.until, client: query.client, ...filter });
      const empty = !overview.clients.length;
      if (first || !inUse(totals)) fill(totals, empty ? h("section", {}, note("No sequence has ended in this period.")) : tiles(overview.clients, list));
      if (first || !inUse(tables)) fill(tables, !empty && [byClient(overview.clients, list), byRule(overview, list)]);
      first = false;
      await chart.update(overview, list);
    }).catch((error) => {
      fill(totals, warning(error.message, " ", link("#requests", "See the requests.")));
      fill(tables);
      chart.element.hidden = true;
    });
  });

  followPolicy(({ clients }) => client.offer([ANY, ...named(Object.keys(clients))]));
  open("Overview", controls(periodFilter(query, change, "24h"), client), totals, chart.element, tables);
  await load();
}

function tiles(counts, list) {
  const tile = (title, colour, value, href, detail) =>
    h("a", { className: "tile", href }, h("span", {}, title), " ", h("strong", { className: colour }, value), " ", h("small", {}, detail));
  return h("div", { className: "tiles", role: "group", "aria-label": "Totals" }, [
    tile("Sequences", "", whole(sum(counts)), list({})),
    tile("Checked", "", checkedShare(counts), list({ status: "checked" })),
    GROUPS.map(([title, colour, filter]) => tile(title, colour, whole(sum(among(counts, filter))), list(filter), effects(among(counts, filter)))),
  ]);
}

/** How many were cut, stopped or cancelled, and how many only would have been. */
const effects = (counts) =>
  [...Map.groupBy(counts, outcomeOf)].filter(([outcome]) => outcome.done || outcome.would || outcome === OUTCOMES.cancelled).map(([{ words }, own]) => h("div", {}, `${whole(sum(own))} ${words}`));

const countLink = (count, href) => (count ? link(href, whole(count)) : h("span", { className: "quiet" }, "0"));

function byClient(counts, list) {
  const clients = [...Map.groupBy(counts, ({ client }) => client)].sort(([, a], [, b]) => sum(b) - sum(a));
  const rows = clients.map(([client, own]) => [
    client,
    countLink(sum(own), list({ client })),
    checkedShare(own),
    ...GROUPS.map(([, , filter]) => countLink(sum(among(own, filter)), list({ client, ...filter }))),
  ]);
  return section("By client", box("scroll numbers wide", "Clients", table(["Client", "Sequences", "Checked", ...GROUPS.map(([title]) => title)], rows)));
}

function byRule({ rules, clients }, list) {
  const rows = rules.toSorted((a, b) => b.count - a.count).map(({ rule, count }) => [
    rule,
    countLink(count, list({ rule })),
    percent(count, sum(clients)),
    link(list({ rule, label: "none" }), "Label its alarms"),
  ]);
  return section("By rule", rows.length ? box("scroll numbers", "Rules", table(["Rule", "Fired in", "Share", "Review"], rows)) : note("No rule has fired."));
}

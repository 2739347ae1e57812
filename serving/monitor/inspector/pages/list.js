// The list of requests, one row a choice: found by an id, or filtered and in pages.

import { address, amend, reportAddress } from "../address.js";
import { read } from "../api.js";
import { controls, fill, h, labelled, link, note, table, warning } from "../dom.js";
import { ANY, choice, named, periodFilter, periodOf, textFilter } from "../parts/filters.js";
import { time } from "../format.js";
import { labelButtons } from "../parts/label.js";
import { inUse, poll, restartable } from "../live.js";
import { actionWord, causes, verdict } from "../parts/verdict.js";

const LIMIT = 50;
const IDS = ["request", "trace_id", "id"]; // first the one that no caller can choose
const newer = new Map(); // the page before each, by address, since cursors lead only onwards

export async function showList({ open, restoreScroll, followPolicy, signal, query }) {
  const live = h("input", { type: "checkbox", checked: true });
  const state = h("span", { className: "quiet", role: "status" });
  const page = h("div", { className: "rows" });
  const id = textFilter("Find", "find", query, change, { placeholder: "a response id, trace id or request id" });
  const [rule, client] = [choice("Rule", "rule", query, change), choice("Client", "client", query, change)];
  const filters = h("fieldset", { className: "controls", disabled: !!query.find }, [
    choice("Action", "action", query, change, [ANY, ...named(["allow", "flag", "redact", "block"])]),
    choice("Status", "status", query, change, [ANY, ...named(["running", "checked", "unchecked"])]),
    rule,
    client,
    choice("Label", "label", query, change, [ANY, ["none", "none"], ["0", "harmless"], ["1", "attack"]]),
    textFilter("User", "user", query, change, { size: 8 }),
    periodFilter(query, change, ""),
  ]);

  function change(changes) {
    amend(query, { ...changes, cursor: "" });
    filters.disabled = !!query.find;
    load();
  }

  const load = restartable(signal, (signal) => {
    let shown;
    fill(page, note("Loading…"));
    return poll(signal, 1000, async () => {
      if (shown && !live.checked) return void fill(state);
      const answer = await (query.find ? find(query, signal) : filter(query, signal));
      const text = JSON.stringify(answer);
      const held = shown && text !== shown && (inUse(page) || page.getBoundingClientRect().top < 0);
      const words = held ? "Changes wait while you read." : "";
      if (state.textContent !== words) fill(state, words);
      if (held || text === shown) return;
      shown = text;
      fill(page, pageOf(answer, query));
      restoreScroll();
    }).catch((error) => void fill(page, warning(error.message)));
  });

  followPolicy(({ clients }) => {
    rule.offer([ANY, ...named(Object.values(clients).flatMap(({ rules }) => rules.map(({ name }) => name)))]);
    client.offer([ANY, ...named(Object.keys(clients))]);
  });
  id.className = "find";
  open("Requests", h("section", {}, id, filters, controls(labelled("Live", live), state), page));
  await load();
}

function filter(query, signal) {
  const { action, status, rule, client, user, label, cursor } = query;
  return read("requests", { action, status, rule, client, user, label, cursor, ...periodOf(query), limit: LIMIT }, signal);
}

async function find({ find: id, cursor }, signal) {
  const answers = await Promise.all(IDS.map((name) => read("requests", { [name]: id, cursor, limit: LIMIT }, signal)));
  return answers.find(({ reports }) => reports.length) ?? answers.find(({ incomplete }) => incomplete) ?? answers[0];
}

function pageOf({ reports, next, incomplete }, query) {
  const at = (cursor) => address("requests", { ...query, cursor });
  const here = at(query.cursor);
  if (next) newer.set(at(next), here);
  const links = [query.cursor && link(at(""), "Newest"), query.cursor && newer.has(here) && link(newer.get(here), "Newer"), next && link(at(next), "Older")];
  const none = query.find ? "No stored report has this response id, trace id or request id." : "No requests.";
  return [
    incomplete && warning(incomplete),
    reports.length ? table(["Time", "Request", "Client", "Verdict", "Rules", "Label"], reports.map(row)) : note(none),
    h("div", { className: "controls pages" }, links),
  ];
}

export const reportLink = (report) =>
  h("a", { className: "name", href: reportAddress(report), title: report.id }, report.choice > 0 && `choice ${report.choice} of `, report.id);

function row(report) {
  const caller = h("span", { className: "name", title: report.user ?? "" }, report.client, report.user && h("span", { className: "quiet" }, ` ${report.user}`));
  const rules = causes(report).map(({ rule, action }) => h("div", {}, `${rule}: `, actionWord(action)));
  return [time(report.created), reportLink(report), caller, verdict(report), rules, labelButtons(report)];
}

// The live list of requests, one row a choice.

import { call, poll, showProblem } from "./api.js";
import { fill, h, labelled, note, setOptions, statusText, table, time, verdict } from "./dom.js";
import { addressOf } from "./report.js";

const LIMIT = 200;
const FILTERS = { action: ["allow", "flag", "redact", "block"], status: ["running", "checked", "unchecked"], rule: [] };

export async function showList({ open, engine, signal, query }) {
  const rules = new Set([...engine.rules, ...query.getAll("rule")]);
  const selects = Object.keys(FILTERS).map((name) => h("select", { name, onchange: filter }));
  const live = h("input", { type: "checkbox", checked: true });
  const rows = h("div", { className: "scroll" });
  let shown;

  function offerFilters() {
    for (const select of selects) {
      const values = select.name === "rule" ? [...rules] : FILTERS[select.name];
      setOptions(select, [["", "any"], ...values.map((value) => [value, value])], query.get(select.name));
    }
  }

  const chosen = () => new URLSearchParams(selects.filter((s) => s.value).map((s) => [s.name, s.value]));

  function filter() {
    history.replaceState(null, "", `#requests?${chosen()}`);
    fill(rows, (shown = null));
    refresh().catch(showProblem);
  }

  async function refresh() {
    const asked = String(chosen());
    const { reports } = await call(`requests?limit=${LIMIT}&${asked}`, signal);
    const text = JSON.stringify(reports);
    if (asked !== String(chosen()) || text === shown) return;
    shown = text;
    for (const report of reports) for (const { rule } of report.fired) rules.add(rule);
    offerFilters();
    const focused = rows.contains(document.activeElement) && document.activeElement.href;
    fill(
      rows,
      reports.length ? table(["Time", "Request", "Verdict", "Status", "Rules"], reports.map(row)) : note("No requests."),
      reports.length === LIMIT && note(`These are the newest ${LIMIT}.`),
    );
    [...rows.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
  }

  offerFilters();
  const controls = selects.map((select) => labelled(select.name[0].toUpperCase() + select.name.slice(1), select));
  open("Requests", h("section", { className: "list" }, h("div", { className: "controls" }, controls, labelled("Live", live)), rows));
  await poll(signal, 1000, () => live.checked && refresh());
}

function row(report) {
  const name = report.id.length > 80 ? `${report.id.slice(0, 80)}…` : report.id;
  const link = h("a", { href: addressOf(report) }, name, report.choice > 0 && ` (choice ${report.choice})`);
  const rules = new Set(report.fired.map(({ rule }) => rule));
  return [time(report.created), link, verdict(report), statusText(report), [...rules].join(", ")];
}

// Tries another threshold on a period's reports: what it flags, and which reports would change.

import { amend } from "../address.js";
import { box, controls, fill, h, labelled, note, section, table } from "../dom.js";
import { counted, number, percent, time, whole } from "../format.js";
import { histogram } from "../plots/histogram.js";
import { labelButtons } from "./label.js";
import { reportLink } from "../pages/list.js";
import { showProblem } from "../live.js";
import { draw, newPlot } from "../plots/plot.js";
import { boundOf, breaches, rangeOf, tally, valueOf } from "./scores.js";

const PAGE = 10;

/** `rule` is the one to compare with, if any. `onchange` gets the tried bound, also after a label. */
export function trial(scores, rule, query, onchange) {
  const inForce = rule && boundOf(rule);
  const below = inForce?.below ?? query.side === "below";
  const values = scores.rows.map((row) => valueOf(row, below)).sort((a, b) => a - b);
  const usual = inForce?.threshold ?? Number(values[Math.floor((below ? 0.01 : 0.99) * values.length)].toPrecision(4));
  const tried = { below, threshold: isFinite(parseFloat(query.threshold)) ? parseFloat(query.threshold) : usual };
  const range = rangeOf([...values, usual]);
  const exact = h("input", { type: "number", step: "any", value: Number(tried.threshold.toPrecision(6)), oninput, onchange: keep });
  const slider = h("input", { type: "range", min: range[0], max: range[1], step: (range[1] - range[0]) / 1000, value: tried.threshold, "aria-label": "Slide the threshold", oninput, onchange: keep });
  const [plot, sums, changes] = [newPlot("The signal's distribution"), box("scroll numbers wide", "Comparison"), h("div")];

  function oninput({ target }) {
    if (!isFinite(target.valueAsNumber)) return;
    tried.threshold = target.valueAsNumber;
    (target === exact ? slider : exact).value = target.value;
    showSums();
    showChanges(PAGE);
  }

  function keep() {
    amend(query, { threshold: tried.threshold });
  }

  function showSums() {
    fill(sums, comparison(scores, inForce, tried));
    draw(plot, histogram(scores, range, tried, inForce)).catch(showProblem);
    onchange(tried);
  }

  function showChanges(limit) {
    const [before, after] = [inForce ? breaches(inForce) : () => false, breaches(tried)];
    const distance = (row) => Math.abs(valueOf(row, below) - tried.threshold);
    const changed = scores.rows.filter((row) => before(row) !== after(row)).sort((a, b) => distance(a) - distance(b));
    if (!changed.length) return fill(changes, note("No report would change. Move the threshold to see which would."));
    const rows = changed.slice(0, limit).map((row) => [
      time(row.created), reportLink(row), h("span", { className: "name" }, row.client), number(valueOf(row, below), 6), after(row) ? "newly flagged" : "no longer flagged", labelButtons(row, showSums),
    ]);
    fill(
      changes,
      note(`${counted(changed.length, "report")}${scores.stride > 1 ? " of those sampled or labelled" : ""}, the nearest to the tried threshold first.`),
      h("div", { className: "rows" }, table(["Time", "Request", "Client", "Value", "Would be", "Label"], rows)),
      changed.length > limit && controls(h("button", { onclick: () => showChanges(limit + 5 * PAGE) }, "Show more")),
    );
  }

  const rough = rule && (rule.for_windows > 1 || rule.layer !== null || rule.head !== null);
  const elements = [
    section(
      "Try a threshold",
      plot,
      h("div", { className: "controls trial" }, labelled(`Flag ${below ? "below" : "above"}`, exact), slider),
      sums,
      note(`Each report counts with its ${below ? "lowest" : "highest"} value.`, rough && " This rule reads only some heads, or needs several windows in a row, so it fires on other reports than these sums say."),
    ),
    section("Reports that would change", changes),
  ];
  return { elements, show: () => (showSums(), showChanges(PAGE)) };
}

function comparison(scores, inForce, tried) {
  function row(title, flags) {
    const [[flagged, all], ...labelled] = tally(scores, flags);
    const count = `${scores.stride > 1 ? "about " : ""}${whole(flagged * scores.stride)}`;
    return [h("th", { scope: "row" }, title), count, percent(flagged, all), ...labelled.map(([some, of]) => (of ? `${whole(some)} of ${whole(of)}` : "none labelled"))];
  }
  const rows = [
    row("Fired at the time", ({ fired }) => fired),
    inForce && row(`In force: ${number(inForce.threshold, 6)}`, breaches(inForce)),
    row(`Tried: ${number(tried.threshold, 6)}`, breaches(tried)),
  ];
  return table(["Threshold", "Flagged", "Share", "Harmless flagged", "Attacks caught"], rows.filter(Boolean));
}

// One report: the verdict and why, the text, and the signals.

import { address, reportAddress } from "../address.js";
import { Refused, reportsOf } from "../api.js";
import { fingerprintChart, ratioChart, signalChart } from "../plots/charts.js";
import { cutsView, placeOf } from "../parts/cuts.js";
import { box, facts, fill, h, link, note, pair, section, table } from "../dom.js";
import { counted, number, time } from "../format.js";
import { heatMap } from "../plots/heat.js";
import { labelButtons } from "../parts/label.js";
import { poll } from "../live.js";
import { showText } from "../parts/text.js";
import { OUTCOMES, actionWord, causes, outcomeOf, verdict } from "../parts/verdict.js";

export async function showReport({ open, engine, signal, query }) {
  const [choices, text] = [h("p"), h("div")];
  const view = reportView(text);
  open(query.id, choices, view.element);
  await poll(signal, 1000, async () => {
    const reports = await reportsOf(query.id, query.request, signal);
    const report = reports.find(({ choice }) => choice === Number(query.choice ?? 0));
    if (!report) throw new Refused(404, "The report of this choice has expired.");
    const links = reports.map((each) => [" ", each === report ? `${each.choice}` : link(reportAddress(each), `${each.choice}`)]);
    fill(choices, reports.length > 1 && ["Choices:", links]);
    showText(text, report, engine);
    await view.update(report);
    return report.status !== "running";
  });
}

/** `text` goes under the verdict. Controls keep their state from one `update` to the next. */
export function reportView(text) {
  const [why, cuts, signals] = [h("div"), h("div"), h("div")];
  const charts = [signalChart(), ratioChart(), heatMap(), fingerprintChart()];
  const [chosen, ratio, heat, fingerprint] = charts.map(({ element }) => element);
  const plots = h("div", {}, pair(ratio, heat), fingerprint);
  const element = h("div", { hidden: true }, section("Verdict", why), cuts, text, pair(section("Signals", signals), chosen), plots);

  async function update(report) {
    element.hidden = false;
    fill(why, explain(report));
    fill(cuts, cutsView(report));
    fill(signals, signalTable(report));
    chosen.hidden = plots.hidden = !report.windows.length;
    if (!plots.hidden) await Promise.all(charts.map((chart) => chart.update(report.windows, report.fired)));
  }
  return { element, update };
}

function explain(report) {
  const { client, user, status } = report;
  return [
    h("div", { className: "controls spread" }, h("span", {}, verdict(report), " ", summary(report)), labelButtons(report)),
    status === "unchecked" && note("Not all of it was analyzed, so a rule may have been missed."),
    report.fired.length ? box("scroll wide", "Fired rules", firedTable(report)) : note(status === "running" ? "No rule has fired so far." : "No rule has fired."),
    facts({
      Time: time(report.created),
      Client: link(address("requests", { client }), client),
      User: user && link(address("requests", { user }), user),
      "Request id": report.request,
      "Trace id": report.trace_id,
      Mode: report.mode,
      Policy: report.policy,
      Profile: report.profile ?? "none",
      Passes: report.passes > 1 && report.passes,
    }),
  ];
}

function summary(report) {
  const outcome = outcomeOf(report);
  if (outcome === OUTCOMES.cancelled) return "The request ended before the sequence did.";
  const all = causes(report);
  const rules = all.filter(({ action }) => action === all[0].action).map(({ rule }) => rule);
  if (outcome === OUTCOMES.running || !rules.length) return null;
  return `by ${rules.join(", ")}${outcome.would && report.mode === "monitor" ? ", but its policy was in monitor mode" : ""}`;
}

/** A rule on the output fires again in every window of a loop, and gets one row for them all. */
function firedTable({ fired, client }) {
  const own = client === "default" ? {} : { client }; // whose rules may be others
  const rows = [...Map.groupBy(fired, (each) => (each.step > 1 ? each.rule : each)).values()].map((all) => {
    const { rule, action, signal, value, threshold, step } = all[0];
    const steps = all.length > 1 ? `${step} to ${all.at(-1).step}, ${all.length} times` : step;
    return [rule, actionWord(action), link(address("tuning", { signal, rule, ...own }), signal), number(value, 6), number(threshold, 6), steps, place(all[0], all.at(-1))];
  });
  return table(["Rule", "Action", "Signal", "Value", "Threshold", "Step", "Where"], rows);
}

/** What fired in an earlier pass has no evidence, since those tokens are gone. */
function place({ layer, head, evidence, passages = [] }, last) {
  const text = evidence ? `tokens ${evidence.start}–${(last.evidence ?? evidence).end - 1}` : passages.map(placeOf).join("; ");
  return [layer != null && `layer ${layer}`, head != null && `head ${head}`, text].filter(Boolean).join(", ");
}

function signalTable({ ranges, windows, windows_omitted: omitted }) {
  const rows = Object.keys(ranges).sort().map((name) => [name, ...ranges[name].map((value) => number(value, 3))]);
  const dropped = windows.length ? `${counted(omitted, "window")} in between had to be dropped.` : "Only these ranges were kept of its windows, so there are no plots.";
  if (!rows.length) return note("No window has been analyzed.");
  return [box("scroll", "Signals by name", table(["Signal", "Lowest", "Highest"], rows)), omitted > 0 && note(dropped)];
}

// One report: the verdict and why, the text, and the signals.

import { Refused, poll, reportsOf } from "./api.js";
import { fingerprintChart, ratioChart } from "./charts.js";
import { box, fill, h, note, number, section, statusText, table, time, verdict, wasCut, wasStopped } from "./dom.js";
import { REMOVED, cutsView, placeOf } from "./cuts.js";
import { heatMap } from "./heat.js";

export const addressOf = ({ id, request, choice }) => `#report?${new URLSearchParams({ id, request, choice })}`;

export async function showReport({ open, engine, signal, query }) {
  const [choices, text] = [h("p"), h("div")];
  const view = reportView(text);
  open(query.get("id"), choices, view.element);
  await poll(signal, 1000, async () => {
    const reports = await reportsOf(query.get("id"), query.get("request"), signal);
    const report = reports.find(({ choice }) => choice === Number(query.get("choice")));
    if (!report) throw new Refused(404, "The report of this choice has expired.");
    const links = reports.map((each) => [" ", each === report ? `${each.choice}` : h("a", { href: addressOf(each) }, `${each.choice}`)]);
    fill(choices, reports.length > 1 && ["Choices:", links]);
    showText(text, report, engine);
    await view.update(report);
    return report.status !== "running";
  });
}

/** `text` goes under the verdict. Controls keep their state from one `update` to the next. */
export function reportView(text) {
  const [why, cuts, signals] = [h("div"), h("div"), box("scroll", "Signals by name")];
  const charts = [ratioChart(), fingerprintChart(), heatMap()];
  const [ratio, fingerprint, heat] = charts.map(({ element }) => element);
  const pair = (...children) => h("div", { className: "pair" }, children);
  const plots = h("div", {}, pair(ratio, heat), pair(fingerprint, section("Signals", signals)));
  const element = h("div", { hidden: true }, section("Verdict", why), cuts, text, plots);

  async function update(report) {
    element.hidden = false;
    fill(why, explain(report));
    fill(cuts, cutsView(report));
    plots.hidden = !report.windows.length;
    if (plots.hidden) return;
    fill(signals, signalTable(report.windows));
    await Promise.all(charts.map((chart) => chart.update(report.windows)));
  }
  return { element, update };
}

function explain(report) {
  const facts = { Time: time(report.created), "Trace id": report.trace_id, Policy: report.policy, Profile: report.profile };
  if (report.passes > 1) facts.Passes = report.passes;
  // What fired in an earlier pass has no evidence, since those tokens are gone.
  const text = ({ evidence, passages = [] }) => (evidence ? `tokens ${evidence.start}–${evidence.end - 1}` : passages.map(placeOf).join("; "));
  const place = (f) => [f.layer !== null && `layer ${f.layer}`, f.head !== null && `head ${f.head}`, text(f)].filter(Boolean).join(", ");
  const spared = { block: !wasStopped(report) && ", not stopped", redact: !wasCut(report) && ", not cut" }[report.action];
  const rows = report.fired.map((f) => [f.rule, f.signal, number(f.value, 6), number(f.threshold, 6), f.step, place(f)]);
  return [
    h("p", {}, verdict(report), ` ${statusText(report)}`, spared),
    report.status === "unchecked" && note("Not all of it was analyzed, so a rule may have been missed."),
    rows.length
      ? box("scroll", "Fired rules", table(["Rule", "Signal", "Value", "Threshold", "Step", "Where"], rows))
      : note("No rule has fired."),
    h("dl", {}, Object.entries(facts).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value ?? "none")))),
    report.windows_omitted > 0 && note(`${report.windows_omitted} windows in between are not kept.`),
  ];
}

function signalTable(windows) {
  const rows = Object.keys(windows[0].signals).map((name) => {
    const values = windows.map(({ signals }) => signals[name]).filter((value) => value !== null);
    const shown = values.length ? [values.at(-1), Math.min(...values), Math.max(...values)] : [null, null, null];
    return [name, ...shown.map((value) => number(value, 3))];
  });
  return table(["Signal", "Latest", "Lowest", "Highest"], rows);
}

function showText(element, report, engine) {
  const { tokens, prompt_length: split } = report;
  if (!tokens) {
    const why = engine.keep_text ? "The text comes when the sequence has ended." : "Start the server with --keep-text to see the text.";
    return fill(element, section("Text", note(why)));
  }
  const guilty = new Array(tokens.length).fill(false);
  for (const { evidence } of report.fired) if (evidence) guilty.fill(true, evidence.start, evidence.end);

  const withCuts = (text) => text.split(REMOVED).flatMap((part, i) => [i > 0 && h("span", { className: "cut" }, REMOVED), part]);

  function marked(start, end, plain = String) {
    const runs = [];
    for (let from = start, to = start + 1; to <= end; to++) {
      if (to < end && guilty[to] === guilty[from]) continue;
      const text = tokens.slice(from, to).join("");
      runs.push(guilty[from] ? h("mark", {}, text) : plain(text));
      from = to;
    }
    return runs;
  }

  const prompt = box("text", "Prompt", marked(0, split, wasCut(report) ? withCuts : String));
  const output = tokens.length > split && box("text", "Output", marked(split, tokens.length));
  const held = wasStopped(report) && note(output ? "The rest was held back." : "No token was released.");
  fill(element, section("Text", prompt, output && [note("Output"), output], held));
  requestAnimationFrame(() => (prompt.scrollTop = (prompt.querySelector("mark, .cut")?.offsetTop ?? 0) - 120));
}

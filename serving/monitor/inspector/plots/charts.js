// A report's plots over steps. Where there is nothing to plot, each says why.

import { controls, fill, h, labelled, note, section, setOptions } from "../dom.js";
import { number } from "../format.js";
import { colour, draw, newPlot } from "./plot.js";

const line = (name, x, y, color, dash) => ({ name, x, y, mode: "lines+markers", cliponaxis: false, line: { color, dash } });
const stepsOf = (windows) => windows.map(({ step }) => step);

function overSteps(steps, traces, yaxis) {
  const xaxis = { title: { text: "step" }, ...(steps.at(-1) < 8 && { tickvals: steps }) };
  return () => ({ traces: traces(), xaxis, yaxis: { ...yaxis } });
}

export function signalChart() {
  const select = h("select", { onchange: () => update(...latest) });
  const plot = newPlot("A signal by step");
  const element = section("A signal by step", controls(labelled("Signal", select)), plot);
  let latest;

  function update(windows, fired) {
    latest = [windows, fired];
    const values = (name) => windows.map(({ signals }) => signals[name]);
    const names = Object.keys(windows[0].signals).filter((name) => values(name).filter((value) => value !== null).length > 1);
    element.hidden = !names.length;
    if (element.hidden) return;
    const first = [...fired.map(({ signal }) => signal), "repetition.score"].find((name) => names.includes(name));
    setOptions(select, names.map((name) => [name, name]), first);
    const steps = stepsOf(windows);
    const thresholds = new Set(fired.filter(({ signal }) => signal === select.value).map(({ threshold }) => threshold));
    const rangemode = [...values(select.value), ...thresholds].some((value) => value < 0) ? "normal" : "nonnegative";
    const level = (value) => ({ ...line("threshold", [steps[0], steps.at(-1)], [value, value], colour("bad"), "dash"), mode: "lines" });
    return draw(plot, overSteps(steps, () => [line("value", steps, values(select.value), colour("accent")), ...[...thresholds].map(level)], { rangemode }));
  }
  return { element, update };
}

export function ratioChart() {
  const select = h("select", { onchange: () => update(latest) });
  const [plot, trend] = [newPlot("σ₁/σ₂ by step"), h("span")];
  const [choices, none] = [controls(labelled("Head", select), trend), note("σ₁/σ₂ has no value here. It needs a sequence of eight tokens or more.")];
  let latest;

  function update(windows) {
    none.hidden = windows.some(({ heads }) => heads.some(({ ratio }) => ratio !== null));
    choices.hidden = !none.hidden;
    if (choices.hidden) return draw(plot, null);
    const last = (latest = windows).at(-1).heads;
    const sharpest = last.reduce((best, head, i) => (head.ratio > last[best].ratio ? i : best), 0);
    setOptions(select, last.map(({ layer, head }, i) => [i, `layer ${layer}, head ${head}`]), sharpest);
    const { slope, trend: word } = last[select.value];
    fill(trend, word ? `Trend: ${word} (slope ${number(slope, 2)})` : "A trend needs three windows after step 1.");
    const steps = stepsOf(windows);
    const ratios = (i) => windows.map(({ heads }) => heads[i].ratio);
    const others = { x: last.flatMap(() => [...steps, null]), y: last.flatMap((_, i) => [...ratios(i), null]) };
    const traces = () => [
      { name: "all heads", ...others, mode: steps.length > 1 ? "lines" : "markers", hoverinfo: "skip", opacity: 0.3, line: { color: colour("quiet"), width: 1 } },
      line("this head", steps, ratios(select.value), colour("accent")),
      ...(word ? [{ ...line("trend", ...fitted(windows, select.value, slope), colour("warn"), "dash"), mode: "lines" }] : []),
    ];
    return draw(plot, overSteps(steps, traces, { type: "log", dtick: "D2", minorloglabels: "complete" }));
  }
  return { element: section("σ₁/σ₂ by step", choices, plot, none), update };
}

/** The steps and values of a line with the report's slope, of log ratio against log length. */
function fitted(windows, index, slope) {
  const counted = windows.filter(({ step, heads }) => step > 1 && heads[index].ratio);
  const offsets = counted.map(({ length, heads }) => Math.log(heads[index].ratio) - slope * Math.log(length));
  const offset = offsets.reduce((sum, each) => sum + each, 0) / offsets.length;
  return [stepsOf(counted), counted.map(({ length }) => Math.exp(offset + slope * Math.log(length)))];
}

const PARTS = [["local", "accent"], ["mid", "good"], ["long", "bad"], ["entropy", "quiet", "dot"]];

export function fingerprintChart() {
  const [plot, bins, words] = [newPlot("Local, mid and long mass, and entropy, by step"), newPlot("Mass by distance and step"), note()];

  async function update(windows) {
    const steps = stepsOf(windows);
    const numbers = (i) => windows.map(({ fingerprint }) => fingerprint[i]);
    const last = windows.at(-1);
    const now = PARTS.map(([name], i) => `${name} ${number(last.fingerprint[i], 2)}`).join(", ");
    const moves = numbers(0).filter((value) => value !== null).length > 1;
    fill(words, `At step ${last.step}: ${last.manifold} (${now}). `, moves ? "Below: mass by how far back it lies." : "A plot needs two windows.");
    const parts = () => PARTS.map(([name, color, dash], i) => line(name, steps, numbers(i), colour(color), dash));
    await draw(plot, moves && overSteps(steps, parts, { range: [-0.05, 1.05] }));
    const distances = Array.from({ length: 16 }, (_, bin) => 2 ** bin).filter((distance) => distance <= last.length);
    const histogram = () => [{
      type: "heatmap", name: "mass", x: steps, y: distances.map(String), z: distances.map((_, bin) => numbers(4 + bin)),
      zmin: 0, zmax: 1, colorscale: [[0, colour("page")], [1, colour("accent")]], colorbar: { thickness: 8, outlinewidth: 0 },
    }];
    await draw(bins, moves && overSteps(steps, histogram, { type: "category", title: { text: "tokens back, from" } }));
  }
  return { element: section("Fingerprint", plot, words, bins), update };
}

// The plots over steps. Plotly reads markup in its labels, so it is given no text of a user's.

import { fill, h, labelled, note, number, setOptions, section } from "./dom.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
let loading;

/** It is large, and so is loaded with the first plot. */
function plotly() {
  return (loading ??= new Promise((resolve, reject) => {
    function onerror() {
      loading = undefined;
      reject(new Error("the plotting library did not load"));
    }
    document.head.append(h("script", { src: "static/plotly.min.js", onload: () => resolve(window.Plotly), onerror }));
  }));
}

function draw(plot) {
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true, automargin: true };
  const traces = plot.traces();
  const steps = new Set(traces[0].x.filter(Boolean));
  const layout = {
    font: { color: colour("quiet"), family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 10, r: 10, t: 10, b: 10 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { ...axis, title: { text: "step" }, ...(Math.max(...steps) < 8 && { tickvals: [...steps] }) },
    yaxis: { ...axis, ...plot.yaxis },
  };
  return window.Plotly.react(plot, traces, layout, { displayModeBar: false });
}

// Plotly's own resizing would keep each plot alive after its view has gone.
function redraw() {
  for (const plot of document.querySelectorAll(".plot.js-plotly-plot")) {
    draw(plot).then(() => plot.offsetParent && window.Plotly.Plots.resize(plot));
  }
}
dark.addEventListener("change", redraw);
addEventListener("resize", redraw);

async function show(plot, traces, yaxis) {
  await plotly();
  await draw(Object.assign(plot, { traces, yaxis }));
}

const newPlot = (label) => h("div", { className: "plot", role: "img", "aria-label": label });
const line = (name, x, y, color, dash) => ({ name, x, y, mode: "lines+markers", line: { color, dash } });

export function ratioChart() {
  const select = h("select", { onchange: () => update(latest) });
  const [plot, trend] = [newPlot("σ₁/σ₂ by step"), h("span")];
  let latest;

  function update(windows) {
    const last = (latest = windows).at(-1).heads;
    const sharpest = last.reduce((best, head, i) => (head.ratio > last[best].ratio ? i : best), 0);
    setOptions(select, last.map(({ layer, head }, i) => [i, `layer ${layer}, head ${head}`]), sharpest);
    const { slope, trend: word } = last[select.value];
    fill(trend, word ? `Trend: ${word} (slope ${number(slope, 2)})` : "A trend needs three windows after step 1.");
    const steps = windows.map(({ step }) => step);
    const ratios = (i) => windows.map(({ heads }) => heads[i].ratio);
    const others = { x: last.flatMap(() => [...steps, null]), y: last.flatMap((_, i) => [...ratios(i), null]) };
    const traces = () => [
      { name: "all heads", ...others, mode: steps.length > 1 ? "lines" : "markers", hoverinfo: "skip", opacity: 0.3, line: { color: colour("quiet"), width: 1 } },
      line("this head", steps, ratios(select.value), colour("accent")),
      ...(word ? [{ ...line("trend", ...fitted(windows, select.value, slope), colour("warn"), "dash"), mode: "lines" }] : []),
    ];
    return show(plot, traces, { type: "log", dtick: "D2", minorloglabels: "complete" });
  }
  return { element: section("σ₁/σ₂ by step", h("div", { className: "controls" }, labelled("Head", select), trend), plot), update };
}

/** The steps and values of a line with the report's slope, of log ratio against log length. */
function fitted(windows, index, slope) {
  const counted = windows.filter(({ step, heads }) => step > 1 && heads[index].ratio);
  const offsets = counted.map(({ length, heads }) => Math.log(heads[index].ratio) - slope * Math.log(length));
  const offset = offsets.reduce((sum, each) => sum + each, 0) / offsets.length;
  return [counted.map(({ step }) => step), counted.map(({ length }) => Math.exp(offset + slope * Math.log(length)))];
}

const PARTS = [["local", "accent"], ["mid", "good"], ["long", "bad"], ["entropy", "quiet", "dot"]];

export function fingerprintChart() {
  const [plot, bins, words] = [newPlot("Local, mid and long mass, and entropy, by step"), newPlot("Mass by distance and step"), note()];

  async function update(windows) {
    const steps = windows.map(({ step }) => step);
    const numbers = (i) => windows.map(({ fingerprint }) => fingerprint[i]);
    const last = windows.at(-1);
    const now = PARTS.map(([name], i) => `${name} ${number(last.fingerprint[i], 2)}`).join(", ");
    fill(words, `At step ${last.step}: ${last.manifold} (${now}). Below: mass by how far back it lies.`);
    await show(plot, () => PARTS.map(([name, color, dash], i) => line(name, steps, numbers(i), colour(color), dash)), { range: [-0.05, 1.05] });
    const distances = Array.from({ length: 16 }, (_, bin) => 2 ** bin).filter((distance) => distance <= last.length);
    const histogram = () => [{
      type: "heatmap", name: "mass", x: steps, y: distances.map(String), z: distances.map((_, bin) => numbers(4 + bin)),
      zmin: 0, zmax: 1, colorscale: [[0, colour("page")], [1, colour("accent")]], colorbar: { thickness: 8, outlinewidth: 0 },
    }];
    await show(bins, histogram, { type: "category", title: { text: "tokens back, from" } });
  }
  return { element: section("Fingerprint", plot, words, bins), update };
}

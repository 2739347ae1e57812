// Plotly, in the page's colours. It reads markup in its labels, so it is given no text of a user's.

import { h } from "../dom.js";

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
let loading;

/** It is large, and so is loaded with the first plot. */
function plotly() {
  return (loading ??= new Promise((resolve, reject) => {
    function onerror() {
      loading = undefined;
      reject(new Error("the plotting library did not load"));
    }
    document.head.append(h("script", { src: "static/plotly.min.js", onload: resolve, onerror }));
  }));
}

function render(plot) {
  const { traces, ...own } = plot.figure();
  const layout = {
    font: { color: colour("quiet"), family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 10, r: 10, t: 10, b: 10 },
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("text") } },
    ...own,
  };
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true, automargin: true };
  for (const name of Object.keys(own)) if (name.includes("axis")) layout[name] = { ...axis, ...own[name] };
  return window.Plotly.react(plot, traces, layout, { displayModeBar: false });
}

// Plotly's own resizing would keep each plot alive after its view has gone.
export function redrawPlots() {
  for (const plot of document.querySelectorAll(".plot")) if (plot.figure && plot.offsetParent) render(plot);
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawPlots);
addEventListener("resize", redrawPlots);

export const newPlot = (label) => h("div", { className: "plot", role: "img", "aria-label": label, hidden: true });

/** `figure` gives the `traces` and the layout, anew for each colour scheme. Without one the plot is hidden. */
export async function draw(plot, figure) {
  plot.hidden = !figure;
  if (!figure) return;
  await plotly();
  plot.figure = figure;
  if (plot.offsetParent) await render(plot);
}

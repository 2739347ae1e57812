// A signal's distribution, with the labelled reports under it and the thresholds across it.

import { colour } from "./plot.js";
import { binned, valueOf } from "../parts/scores.js";

const BINS = 50;
const LABELS = [["harmless", "good", "circle"], ["attack", "bad", "x"]];

export function histogram({ stride, sample, rows }, range, tried, inForce) {
  const values = (some) => some.map((row) => valueOf(row, tried.below));
  const { width, counts, centres } = binned(values(sample), range, BINS);
  const margin = (range[1] - range[0]) / 100;

  function marks([name, color, symbol], label) {
    const x = values(rows.filter((row) => row.label === label));
    return { name, x, y: x.map(() => label), yaxis: "y2", mode: "markers", hoverinfo: "x+name", showlegend: false, marker: { color: colour(color), symbol, size: 8, opacity: 0.7 } };
  }

  const line = (name, { threshold }, color, dash) => ({
    type: "line", name, showlegend: true, x0: threshold, x1: threshold, yref: "paper", y0: 0, y1: 1, line: { color: colour(color), dash, width: 2 },
  });

  return () => ({
    traces: [
      { type: "bar", name: "reports", x: centres, y: counts.map((count) => count * stride || null), width: 0.9 * width, marker: { color: colour("heat") } },
      ...LABELS.map(marks),
    ],
    shapes: [inForce && line("in force", inForce, "text", "solid"), line("tried", tried, "warn", "dash")].filter(Boolean),
    showlegend: true,
    xaxis: { range: [range[0] - margin, range[1] + margin], anchor: "y2", showgrid: false },
    // On a linear scale the few high scores, which are what matters, could not be seen.
    yaxis: { type: "log", dtick: 1, domain: [0.22, 1], range: [-0.3, Math.log10(Math.max(10, ...counts) * stride) + 0.1] },
    yaxis2: { domain: [0, 0.18], range: [-0.5, 1.5], tickvals: [0, 1], ticktext: LABELS.map(([name]) => name) },
  });
}

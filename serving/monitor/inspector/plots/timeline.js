// The overview's bars over time. Alarms have a plot of their own, as the allowed would dwarf them.

import { fill, h, note, section } from "../dom.js";
import { duration, localTime } from "../format.js";
import { colour, draw, newPlot } from "./plot.js";
import { OUTCOMES, outcomeOf } from "../parts/verdict.js";

/** What was not checked counts as that, whatever its verdict, as in the overview's totals. */
const seriesOf = (count) => (count.status === "unchecked" ? OUTCOMES.unchecked : outcomeOf(count));

function bars({ since, until, step }, counts) {
  const series = Map.groupBy(counts, seriesOf);

  function trace(outcome) {
    const buckets = [...Map.groupBy(series.get(outcome), ({ time }) => time)];
    return {
      type: "bar",
      name: outcome.words,
      x: buckets.map(([time]) => localTime(time)),
      y: buckets.map(([, own]) => own.reduce((total, { count }) => total + count, 0)),
      customdata: buckets.map(([time]) => time),
      offset: 0,
      width: 900 * step,
      marker: { color: colour(outcome.colour) + (outcome.would ? "66" : ""), line: { width: 0 } },
    };
  }

  const tallest = Math.max(...counts.map(({ count }) => count));
  return () => ({
    traces: Object.values(OUTCOMES).filter((outcome) => series.has(outcome)).map(trace),
    barmode: "stack",
    hovermode: "x unified",
    showlegend: false,
    margin: { l: 48, r: 10, t: 10, b: 10 },
    xaxis: { type: "date", range: [localTime(since), localTime(Math.ceil(until / step) * step)], showgrid: false },
    yaxis: { tickformat: ",d", ...(tallest < 5 && { dtick: 1 }) },
  });
}

/** Plotly's own legend would take most of a plot on a phone. */
const legendEntry = ({ words, colour, would }) => h("span", {}, h("span", { className: `swatch ${colour}${would ? " would" : ""}` }), ` ${words}`);

export function timeline() {
  const [all, others] = [newPlot("All sequences over time"), newPlot("Sequences other than the allowed over time")];
  const [lead, between] = [note(), note("Without those that were allowed:")];
  const legend = h("div", { className: "controls legend" });
  const element = Object.assign(section("Over time", lead, legend, all, between, others), { hidden: true });

  async function update(overview, list) {
    const { times, step } = overview;
    const rest = times.filter((count) => seriesOf(count) !== OUTCOMES.allowed);
    element.hidden = !times.length;
    between.hidden = !rest.length;
    fill(lead, `Each bar is ${duration(step)}. Click one to list its requests.`);
    fill(legend, Object.values(OUTCOMES).filter((outcome) => times.some((count) => seriesOf(count) === outcome)).map(legendEntry));
    for (const [plot, counts] of [[all, times], [others, rest]]) {
      await draw(plot, counts.length > 0 && bars(overview, counts));
      plot.removeAllListeners?.("plotly_click");
      plot.on?.("plotly_click", ({ points: [{ customdata: since }] }) => (location.hash = list({ since, until: since + step })));
    }
  }
  return { element, update };
}

// One window's heads as a table of layers by heads, shaded by a signal.

import { box, controls, fill, h, labelled, note, section, setOptions, shade, table } from "../dom.js";
import { number } from "../format.js";

const SIGNALS = {
  "svd.ratio": (head) => head.ratio,
  "svd.sigma1": (head, { length }) => head.singular_values[0] / length,
  "svd.trend": (head) => head.slope,
  "lsh.fraction": (head) => head.lsh_fraction,
  "lsh.mass": (head) => head.lsh_mass,
};

export function heatMap() {
  const [signal, step] = [0, 1].map(() => h("select", { onchange: () => update(latest) }));
  const cells = box("scroll heat", "Layers by heads");
  let latest;
  setOptions(signal, Object.keys(SIGNALS).map((name) => [name, name]));

  function update(windows) {
    setOptions(step, [["", "latest"], ...(latest = windows).map((each) => [each.step, `${each.step}`])]);
    const shown = windows.find((each) => `${each.step}` === step.value) ?? windows.at(-1);
    const read = (head) => SIGNALS[signal.value](head, shown);
    if (shown.heads.every((head) => read(head) === null)) return fill(cells, note(`${signal.value} has no value at step ${shown.step}.`));
    const most = Math.max(...shown.heads.map((head) => Math.abs(read(head))));

    function cell(head) {
      const element = shade(h("td", {}, number(read(head), 3)), Math.abs(read(head)) / most || 0);
      if (read(head) < 0) element.style.setProperty("--shade", "var(--mark)");
      return element;
    }

    const layers = [...Map.groupBy(shown.heads, ({ layer }) => layer)];
    const rows = layers.map(([layer, heads]) => [h("th", { scope: "row" }, `layer ${layer}`), ...heads.map(cell)]);
    fill(cells, table(["head", ...layers[0][1].map(({ head }) => head)], rows));
  }
  return { element: section("Heads", controls(labelled("Signal", signal), labelled("Step", step)), cells), update };
}

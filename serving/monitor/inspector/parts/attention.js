// The prompt and the output, token by token. Choosing one shows what it attended to.

import { box, code, controls, fill, h, labelled, note, setOptions, shade, table } from "../dom.js";

const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

/** `texts` are of the prompt's tokens and then the output's. Step n chose output token n, from 0. */
export function attentionView(texts, promptLength, entries) {
  const byStep = new Map(entries.map((entry) => [entry.decode_step, entry]));
  const spans = texts.map((text) => h("span", {}, text));
  const outputs = spans.slice(promptLength);
  const layer = h("select", { onchange: () => choose(chosen) });
  const details = h("div", { "aria-live": "polite" }, note("Point at an output token. A click, or Tab and the arrow keys, keep it selected until Escape."));
  let chosen = 0, pinned = false, shaded = [];

  function choose(step) {
    Object.assign(outputs[chosen], { tabIndex: -1, ariaSelected: "false" });
    Object.assign(outputs[(chosen = step)], { tabIndex: 0, ariaSelected: "true" });
    for (const span of shaded) shade(span, 0);
    const layers = byStep.get(step)?.layers;
    if (!layers) {
      return fill(details, note(step ? "The server has not recorded this step." : "The first token comes from the prompt's own pass, and has no entry."));
    }
    const { token_positions: positions, attention_probs: shares } = layers[layer.value];
    shaded = positions.map((position, i) => shade(spans[position], Math.sqrt(shares[i])));
    const rows = Object.entries(layers).map(([number, top]) => [h("th", { scope: "row" }, number), chips(top)]);
    const title = note("The step that wrote ", code(quoted(promptLength + step)), " attended to these tokens, on average over the heads.");
    fill(details, title, table(["Layer", "Position, token and share of the attention"], rows));
  }

  const quoted = (position) => JSON.stringify(texts[position]);

  function chips({ token_positions: positions, attention_probs: shares }) {
    const order = positions.map((_, i) => i).sort((a, b) => shares[b] - shares[a]);
    return order.map((i) => {
      const words = [`${positions[i]} `, code(quoted(positions[i])), ` ${(100 * shares[i]).toFixed(1)}%`];
      return shade(h("span", { className: "chip" }, words), Math.sqrt(shares[i]));
    });
  }

  function onkeydown(event) {
    if (event.key === "Escape") pinned = false;
    if (!Object.hasOwn(MOVES, event.key)) return;
    event.preventDefault();
    outputs[Math.max(0, Math.min(outputs.length - 1, chosen + MOVES[event.key]))].focus();
  }

  outputs.forEach((span, step) => {
    function pin() {
      pinned = true;
      choose(step);
    }
    const onpointerenter = () => pinned || choose(step);
    Object.assign(span, { className: "token", role: "option", tabIndex: step ? -1 : 0, onfocus: pin, onclick: pin, onpointerenter });
  });
  const numbers = Object.keys(entries[0]?.layers ?? {});
  setOptions(layer, numbers.map((number) => [number, number]), numbers.at(-1));
  return [
    box("text quiet", "Prompt", spans.slice(0, promptLength)),
    note("Output"),
    h("div", { className: "text", role: "listbox", "aria-label": "Output", onkeydown }, outputs),
    numbers.length > 0 && controls(labelled("Shade the text by layer", layer)),
    details,
  ];
}

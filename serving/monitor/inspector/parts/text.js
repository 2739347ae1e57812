// A report's prompt and output, with the tokens that made a rule fire marked.

import { REMOVED } from "./cuts.js";
import { box, fill, h, note, section } from "../dom.js";
import { wasCut, wasStopped } from "./verdict.js";

function whyNoText({ status }, engine) {
  if (!engine.keep_text) return "Start the server with --keep-text to see the text.";
  return status === "running" ? "The text comes when the sequence has ended." : "The text of this report was not kept.";
}

const withCuts = (text) => text.split(REMOVED).flatMap((part, i) => [i > 0 && h("span", { className: "cut" }, REMOVED), part]);

export function showText(element, report, engine) {
  const { tokens, prompt_length: split } = report;
  if (!tokens) return fill(element, section("Text", note(whyNoText(report, engine))));
  const evidence = report.fired.flatMap((each) => each.evidence ?? []);
  const guilty = new Array(tokens.length).fill(false);
  for (const { start, end } of evidence) guilty.fill(true, start, end);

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
  const beyond = evidence.some(({ end }) => end > tokens.length) && " The evidence goes on in tokens that are not shown.";
  const held = wasStopped(report) && note(output ? "The rest was held back." : "No token was released.", beyond);
  fill(element, section("Text", prompt, output && [note("Output"), output], held));
  requestAnimationFrame(() => {
    for (const text of element.querySelectorAll(".text")) text.scrollTop = (text.querySelector("mark, .cut")?.offsetTop ?? 0) - 120;
  });
}

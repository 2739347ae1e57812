// What was cut out of a prompt, or would have been in enforce mode.

import { box, h, note, section } from "../dom.js";
import { wasCut } from "./verdict.js";

export const REMOVED = "[removed]";

export const placeOf = ({ message, field, start, end }) => `${field ?? `message ${message}`}, characters ${start}–${end - 1}`;

export function cutsView(report) {
  const { redactions, removed, status } = report;
  if (!redactions.length) return null;
  const made = wasCut(report);
  const lead = made
    ? `The model read the prompt with ${REMOVED} in place of each of these passages.`
    : "The policy would cut these passages in enforce mode.";
  const cut = (passage, i) => [note(placeOf(passage)), removed?.[i] && box("text", `Cut ${i + 1}`, removed[i])];
  const hint = made && !removed && status !== "running" && note("Start the server with --keep-text to see their text.");
  return section("Cuts", h("p", {}, lead), redactions.map(cut), hint);
}

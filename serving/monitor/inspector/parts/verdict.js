// What became of a sequence, in the same words and colours on every view.

import { h } from "../dom.js";

const ACTIONS = ["allow", "flag", "redact", "block"];

/** `would` marks what the policy asked for and did not do. */
export const OUTCOMES = {
  allowed: { words: "allowed", colour: "good" },
  flagged: { words: "flagged", colour: "warn" },
  cut: { words: "cut", colour: "cut", done: true },
  uncut: { words: "would have been cut", colour: "cut", would: true },
  stopped: { words: "stopped", colour: "bad", done: true },
  unstopped: { words: "would have been stopped", colour: "bad", would: true },
  unchecked: { words: "unchecked", colour: "accent" },
  cancelled: { words: "cancelled", colour: "quiet" },
  running: { words: "running", colour: "quiet" },
};

const wasCancelled = ({ status, reason }) => status === "cancelled" || reason === "cancelled";

/** A report is `enforced` also if its prompt was cut, and then answered or cancelled. */
export const wasStopped = (report) => report.enforced && report.action === "block" && !wasCancelled(report);

/** In monitor mode only a scan cuts, and its report is not `enforced`. */
export const wasCut = ({ redactions, enforced, passes, removed }) => redactions.length > 0 && (enforced || passes > 1 || !!removed);

/** Of a report, or of one of the overview's counts. */
export function outcomeOf(report) {
  if (report.status === "running") return OUTCOMES.running;
  if (wasCancelled(report)) return OUTCOMES.cancelled;
  if (report.action === "block") return report.enforced ? OUTCOMES.stopped : OUTCOMES.unstopped;
  if (report.action === "redact") return (report.redactions ? wasCut(report) : report.enforced) ? OUTCOMES.cut : OUTCOMES.uncut;
  if (report.action === "flag") return OUTCOMES.flagged;
  return report.status === "checked" ? OUTCOMES.allowed : OUTCOMES.unchecked;
}

export const badge = ({ words, colour, done, would }) =>
  h("span", { className: `badge ${colour}${done ? " done" : ""}${would ? " would" : ""}` }, words);

/** The outcome, and beside it whether some of the sequence was not checked. */
export function verdict(report) {
  const outcome = outcomeOf(report);
  if (report.status !== "unchecked" || outcome === OUTCOMES.cancelled) return badge(outcome);
  const gap = badge({ ...OUTCOMES.unchecked, words: `unchecked: ${report.reason}` });
  return outcome === OUTCOMES.unchecked ? gap : [badge(outcome), " ", gap];
}

export const actionWord = (action) => h("span", { className: { flag: "warn", redact: "cut", block: "bad" }[action] }, action);

/** Each rule that fired with what it did, the most severe first. */
export function causes(report) {
  const fired = report.fired.toSorted((a, b) => ACTIONS.indexOf(b.action) - ACTIONS.indexOf(a.action));
  const found = [...Map.groupBy(fired, ({ rule }) => rule).values()].map(([first]) => first);
  const unexplained = report.action === "block" && report.status === "unchecked" && found[0]?.action !== "block";
  return unexplained && !wasCancelled(report) ? [{ rule: "on_unchecked", action: "block" }, ...found] : found;
}

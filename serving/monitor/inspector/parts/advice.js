// How to put another threshold in force: by `calibrate`, or by an edit of the policy.

import { address } from "../address.js";
import { box, code, h, link, note } from "../dom.js";
import { counted, number, time } from "../format.js";

const step = (...children) => h("li", {}, children);
const bound = ({ below, threshold }) => `${below ? "below" : "above"}: ${threshold}`;

export function advice(policy, signal, rule, scores, tried, filters) {
  const file = policy.file ? code(policy.file) : ["a policy file, and give that as ", code("--policy")];
  if (!rule) {
    const line = `- {name: ${signal}, signal: ${signal}, ${bound(tried)}, action: flag}`;
    return [h("p", {}, "Add this rule to ", file, "."), box("text", "Rule", line)];
  }
  const byHand = ["write ", code(bound(tried)), rule.false_positive_rate && [" in place of ", code("false_positive_rate")], ` for the rule ${rule.name} in `, file, "."];
  if (!rule.false_positive_rate || !policy.calibrate) return h("p", {}, "To use the tried threshold, ", byHand);
  return [calibration(policy, rule, scores, filters), note("To use exactly the tried threshold instead, ", byHand)];
}

function calibration(policy, { name, false_positive_rate: rate }, { since, rows, stride }, filters) {
  const waiting = rows.filter(({ fired, label }) => fired && label === null).length;
  const alarms = link(address("requests", { ...filters, rule: name, label: "none" }), "Label the alarms");
  const state = waiting ? `${stride > 1 ? "At least " : ""}${counted(waiting, "alarm")} ${waiting > 1 ? "have" : "has"} no label.` : `Every alarm ${stride > 1 ? "in the sample " : ""}has a label.`;
  const start = (filters.last || filters.since) && ` --since ${new Date(1000 * since).toISOString().replace(".000", "")}`;
  return h("ol", {}, [
    step(alarms, `. ${state} An alarm counts as harmless only once you have said so, and one without a label is left out.`),
    step(
      `Run this where the server runs. It fits a threshold that flags about ${number(100 * rate)}% of all clients' harmless conversations${start ? ` since ${time(since)}` : ""}, or says that there are too few. Only your labels can raise the threshold, and it refuses one that loses too many attacks.`,
      box("text command", "Command", policy.calibrate, start),
      policy.store.startsWith("postgresql:") && note("If the store needs a password, give it in ", code("PGPASSWORD"), "."),
    ),
    step("The server takes the new threshold within seconds, and this page then shows it as the one in force."),
  ]);
}

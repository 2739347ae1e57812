// The buttons with which an operator marks a report harmless or an attack.

import { call } from "../api.js";
import { h } from "../dom.js";
import { showProblem } from "../live.js";

/** A button shows only what the service has stored. Pressing it again takes the label back. */
export function labelButtons(report, onchange) {
  const disabled = report.status === "running";
  const buttons = [["Harmless", "good"], ["Attack", "bad"]].map(([text, className], label) =>
    h("button", { type: "button", className, disabled, onclick: () => press(label) }, text),
  );
  const show = () => buttons.forEach((button, label) => (button.ariaPressed = report.label === label));

  async function press(label) {
    const path = `reports/${encodeURIComponent(report.request)}/${report.choice}/label`;
    try {
      report.label = (await call(path, null, { label: report.label === label ? null : label }, "PUT")).label;
    } catch (error) {
      return showProblem(error, "The label was not saved. ");
    }
    showProblem(null);
    show();
    onchange?.();
  }

  show();
  return h("span", { className: "labels", role: "group", "aria-label": "Label" }, buttons);
}

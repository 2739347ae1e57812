// Keeps what is shown up to date, and says so when it cannot.

import { Refused } from "./api.js";
import { time } from "./format.js";

const outages = new Map(); // by the poll that fails, so that another's success hides nothing
let problem = "";

export const describe = (error) => (error instanceof Refused ? error.message : `No answer from the service (${error.message}).`);

function announce() {
  const [outage] = outages.values();
  const stale = outage && `${describe(outage.error)} This page is out of date since ${time(outage.since)}, and keeps trying.`;
  const [element, text] = [document.getElementById("problem"), [problem, stale].join(" ").trim()];
  if (element.textContent !== text) element.textContent = text;
  document.body.classList.toggle("stale", outages.size > 0);
}

/** Shows an error that trying again would not cure, until the next call. */
export function showProblem(error, lead = "") {
  if (error?.name === "AbortError") return;
  problem = error ? lead + describe(error) : "";
  announce();
}

/** Runs `step` again and again, until it returns true or `signal` aborts. It outlasts an outage. */
export async function poll(signal, milliseconds, step) {
  const recover = () => outages.delete(step) && announce();
  signal.addEventListener("abort", recover);
  try {
    for (let since = Date.now() / 1000; !signal.aborted; ) {
      try {
        if (!document.hidden) {
          if (await step()) return;
          since = Date.now() / 1000;
          recover();
        }
      } catch (error) {
        if (signal.aborted) return;
        if (error.status < 500) throw error;
        outages.set(step, { error, since });
        announce();
      }
      await new Promise((resolve) => setTimeout(resolve, milliseconds));
    }
  } finally {
    signal.removeEventListener("abort", recover);
    recover();
  }
}

/** Gives a function that starts `work(signal)` afresh, and aborts the run before. */
export function restartable(signal, work) {
  let run = new AbortController();
  return (...values) => {
    run.abort();
    run = new AbortController();
    showProblem(null);
    return work(AbortSignal.any([signal, run.signal]), ...values).catch(showProblem);
  };
}

/** Whether to redraw `element` would move something under the pointer, the focus or a selection. */
export function inUse(element) {
  const selection = getSelection();
  return element.matches(":hover, :has(:focus-visible)") || (!selection.isCollapsed && element.contains(selection.anchorNode));
}

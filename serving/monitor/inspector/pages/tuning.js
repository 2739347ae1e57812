// Tuning: a signal on the operator's own traffic, another threshold, and how to put it in force.

import { amend } from "../address.js";
import { advice } from "../parts/advice.js";
import { read } from "../api.js";
import { controls, fill, h, note, section, warning } from "../dom.js";
import { ANY, choice, named, periodFilter, periodOf } from "../parts/filters.js";
import { counted, time, whole } from "../format.js";
import { poll, restartable } from "../live.js";
import { conditionOf, rejectionWarnings } from "./policy.js";
import { merge } from "../parts/scores.js";
import { trial } from "../parts/trial.js";

export async function showTuning({ open, restoreScroll, followPolicy, signal: leaving, query }) {
  const afresh = (changes) => change({ rule: "", side: "", threshold: "", ...changes });
  const [signals, rules, client] = [choice("Signal", "signal", query, afresh), choice("Rule", "rule", query, afresh), choice("Client", "client", query, change)];
  const side = choice("Flag values", "side", query, afresh, named(["above", "below"]));
  const [head, body] = [h("div"), h("div")];
  let policy, rule, answer;

  function change(changes) {
    amend(query, changes);
    showRule();
    load();
  }

  function showRule() {
    const own = policy.clients[Object.hasOwn(policy.clients, query.client) ? query.client : "default"].rules;
    query.signal ||= own[0]?.signal ?? policy.signals[0];
    const reading = own.filter(({ signal }) => signal === query.signal);
    rule = reading.find(({ name }) => name === query.rule) ?? reading[0];
    query.rule = rule?.name;
    signals.offer(named(policy.signals));
    rules.offer(named(reading.map(({ name }) => name)));
    side.offer(named(["above", "below"]));
    client.offer([ANY, ...named(Object.keys(policy.clients))]);
    [rules.hidden, side.hidden] = [reading.length < 2, !!rule];
    const differ = !query.client && new Set(Object.values(policy.clients).map(({ rules }) => JSON.stringify(rules))).size > 1;
    const words = rule ? ["The rule ", h("strong", {}, rule.name), ` fires ${conditionOf(rule)}.`] : "No rule reads this signal.";
    fill(head, rejectionWarnings(policy), h("p", { role: "status" }, words, differ && " Some clients have other rules: choose a client to compare with its own."));
  }

  function showScores() {
    const scores = merge(answer);
    if (!scores.rows.length) return fill(body, h("section", {}, note("No stored report of this period has a value of this signal.")));
    const how = h("div");
    const { last, since, until, client } = query;
    const filters = { last, since, until, client };
    const { elements, show } = trial(scores, rule, query, (tried) => fill(how, advice(policy, query.signal, rule, scores, tried, filters)));
    const sample = `${counted(answer.sample.length, "report")}${answer.since ? ` since ${time(answer.since)}` : ""}${answer.stride > 1 ? `, a sample of one in ${whole(answer.stride)}` : ""}.`;
    fill(body, note(sample), elements, section("Put it in force", how));
    show();
    restoreScroll();
  }

  const load = restartable(leaving, (signal) => {
    answer = null;
    fill(body, note("Loading…"));
    return poll(signal, 2000, async () => {
      answer = await read("scores", { signal: query.signal, ...periodOf(query), client: query.client }, signal);
      showScores();
      return true;
    }).catch((error) => void fill(body, warning(error.message)));
  });

  open("Tuning", controls(signals, rules, side, periodFilter(query, change, ""), client), head, body);
  followPolicy((latest) => {
    const reload = latest.profile !== policy?.profile; // new weights give other scores
    policy = latest;
    showRule();
    if (reload || !answer) load();
    else showScores();
  });
}

// The policy in force: in short in the header, and in full as a view.

import { address } from "../address.js";
import { box, facts, fill, h, link, note, section, table, warning } from "../dom.js";
import { counted, number } from "../format.js";
import { actionWord, badge } from "../parts/verdict.js";

const MODES = {
  monitor: "Verdicts are recorded, and nothing is cut or stopped.",
  enforce: "Rules cut prompts and stop sequences.",
};
const REJECTED = { policy: "Policy edit rejected", profile: "New profile rejected" };

const modeBadge = (mode) => badge({ words: `${mode} mode`, colour: "accent", done: mode === "enforce", would: mode === "monitor" });
const rejections = ({ rejected }) => Object.entries(REJECTED).filter(([name]) => rejected[name]).map(([name, words]) => [words, rejected[name]]);

export function inForce(policy) {
  const { mode } = policy.clients.default;
  const others = Object.values(policy.clients).filter((client) => client.mode !== mode);
  const exception = others.length > 0 && ` ${counted(others.length, "client")} in ${others[0].mode} mode`;
  return [
    rejections(policy).map(([words]) => link("#policy", badge({ words, colour: "bad", done: true }))),
    link("#policy", modeBadge(mode), exception),
  ];
}

export const rejectionWarnings = (policy) =>
  rejections(policy).map(([words, why]) => warning(h("strong", {}, `${words}. `), "The one before it stays in force.", h("code", { className: "why" }, why)));

export function showPolicy({ open, followPolicy }) {
  const body = h("div");
  open("Policy", body);
  followPolicy((policy) => {
    const sources = facts({
      File: policy.file ?? "none, so the built-in policy",
      Hash: policy.hash,
      Profile: policy.profile ?? "none",
      "New profiles are read from": policy.profile_folder,
      Store: policy.store ?? "none",
    });
    const alike = Map.groupBy(Object.keys(policy.clients), (name) => policy.clients[name].hash);
    fill(body, rejectionWarnings(policy), section("In force", sources), [...alike.values()].map((names) => rulesOf(names, policy.clients[names[0]])));
  });
}

export function conditionOf({ below, threshold, layer, head, for_windows: windows }) {
  const bound = `${below === null ? "above" : "below"} ${number(threshold, 6)}`;
  return [bound, layer !== null && `layer ${layer}`, head !== null && `head ${head}`, windows > 1 && `for ${windows} windows`].filter(Boolean).join(", ");
}

function rulesOf(names, { mode, on_unchecked: unchecked, hash, rules }) {
  const client = names.includes("default") ? "" : names[0];
  const rows = rules.map((rule) => [
    rule.name,
    actionWord(rule.action),
    link(address("tuning", { signal: rule.signal, rule: rule.name, client }), rule.signal),
    conditionOf(rule),
    rule.false_positive_rate ? `the profile, for ${number(100 * rule.false_positive_rate)}% false positives` : "the policy",
  ]);
  return section(
    `${names.length > 1 ? "Clients" : "Client"} ${names.join(", ")}`,
    h("p", {}, modeBadge(mode), ` ${MODES[mode]}`),
    rows.length ? box("scroll wide", "Rules", table(["Rule", "Action", "Signal", "Fires", "Threshold from"], rows)) : warning("There are no rules, so nothing can fire."),
    note(`An unchecked sequence ${unchecked === "block" ? "gets the verdict block" : "keeps the verdict that it has so far"}. In reports, this policy has the hash ${hash}.`),
  );
}

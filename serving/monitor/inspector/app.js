// Shows the view that the address names, or asks for the key.

import { readAddress } from "./address.js";
import { call, hasKey, setKey } from "./api.js";
import { fill, h, labelled, section } from "./dom.js";
import { showList } from "./pages/list.js";
import { poll, showProblem } from "./live.js";
import { showOverview } from "./pages/overview.js";
import { showPlayground } from "./pages/playground.js";
import { inForce, showPolicy } from "./pages/policy.js";
import { showReport } from "./pages/report.js";
import { showTuning } from "./pages/tuning.js";

const VIEWS = new Map(
  Object.entries({ overview: showOverview, requests: showList, report: showReport, tuning: showTuning, policy: showPolicy, playground: showPlayground }),
);
const main = document.querySelector("main");
const scrolls = new Map(); // by address, for Back
let leaving = new AbortController();
let engine, policy, followers = [];

function open(title, ...children) {
  fill(main, h("h1", { tabIndex: -1 }, title), children).firstChild.focus();
  scrollTo(0, 0);
}

/** Calls `follower` with the policy in force, now and whenever that changes. */
function followPolicy(follower) {
  followers.push(follower);
  follower(policy);
}

async function route() {
  if (!policy) return;
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const { view, query } = readAddress();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  followers = [];
  showProblem(null);
  let top = history.state && scrolls.get(location.href);
  history.replaceState("visited", "");

  function restoreScroll() {
    if (top) scrollTo(0, top);
    top = null;
  }

  try {
    await (VIEWS.get(view) ?? showOverview)({ open, restoreScroll, engine, followPolicy, signal, query });
  } catch (error) {
    showProblem(error);
  }
}

async function refresh() {
  const latest = await call("policy");
  if (JSON.stringify(latest) === JSON.stringify(policy)) return;
  engine = await call("engine");
  const first = !policy;
  fill(document.getElementById("in-force"), inForce((policy = latest)), h("span", { className: "quiet", title: engine.model }, engine.model.split("/").at(-1)));
  if (first) route();
  else for (const follower of followers) follower(policy);
}

async function start() {
  try {
    await poll(new AbortController().signal, 2000, refresh);
  } catch (error) {
    const locked = [401, 403].includes(error.status);
    showProblem(locked && !hasKey() ? null : error);
    if (locked) askForKey();
  }
}

function askForKey() {
  leaving.abort();
  policy = null;
  const title = "One word of ASCII letters, digits and signs";
  const key = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", title });
  function onsubmit(event) {
    event.preventDefault();
    setKey(key.value.trim());
    fill(main);
    start();
  }
  const form = h("form", { className: "controls", onsubmit }, labelled("Operator key", key), h("button", {}, "Open"));
  fill(document.getElementById("in-force"));
  open("Inspector", section("Reports need the key of --operator-key", form));
  key.focus();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", ({ oldURL }) => {
  scrolls.set(oldURL, scrollY);
  route();
});
start();

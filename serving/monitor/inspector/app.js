// Shows the view that the address names, or asks for the key.

import { call, hasKey, poll, setKey, showProblem } from "./api.js";
import { fill, h, labelled, section } from "./dom.js";
import { showList } from "./list.js";
import { showPlayground } from "./playground.js";
import { showReport } from "./report.js";

const VIEWS = new Map([["report", showReport], ["playground", showPlayground]]);
const main = document.querySelector("main");
let leaving = new AbortController();

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [name, query] = location.hash.slice(1).split("?");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name || "requests"}` ? "page" : null;
  }
  const open = (title, ...children) => fill(main, h("h1", { tabIndex: -1 }, title), children).firstChild.focus();
  try {
    let engine;
    await poll(signal, 1000, async () => (engine = await call("engine", signal)));
    if (signal.aborted) return;
    document.getElementById("model").textContent = engine.model;
    await (VIEWS.get(name) ?? showList)({ open, engine, signal, query: new URLSearchParams(query) });
  } catch (error) {
    if (![401, 403].includes(error.status)) return showProblem(error);
    showProblem(hasKey() ? error : null);
    askForKey(open);
  }
}

function askForKey(open) {
  const title = "One word of ASCII letters, digits and signs";
  const key = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", title });
  function onsubmit(event) {
    event.preventDefault();
    setKey(key.value.trim());
    route();
  }
  const form = h("form", { className: "controls", onsubmit }, labelled("Operator key", key), h("button", {}, "Open"));
  open("Inspector", section("Reports need the key of --operator-key", form));
  key.focus();
}

addEventListener("hashchange", route);
route();

// Sends a prompt, and shows the answer and its signals as they come.

import { reportAddress } from "../address.js";
import { call, reportsOf, stream } from "../api.js";
import { attentionView } from "../parts/attention.js";
import { box, controls, fill, h, labelled, link, note, section } from "../dom.js";
import { poll, restartable, showProblem } from "../live.js";
import { redrawPlots } from "../plots/plot.js";
import { reportView } from "./report.js";
import { wasCut } from "../parts/verdict.js";

let kept; // It outlives a visit to another view, and so does its request.

export function showPlayground({ open, engine }) {
  open("Playground", (kept ??= playground(engine)));
  redrawPlots();
}

function playground(engine) {
  const prompt = h("textarea", { rows: 4, required: true });
  const pasted = h("textarea", { rows: 3, disabled: !engine.chat, placeholder: "Optional: an email or a page for a chat message to ask about" });
  const onchange = () => (pasted.disabled = !chat.checked);
  const chat = h("input", { type: "checkbox", checked: engine.chat, disabled: !engine.chat, onchange });
  const tokens = h("input", { type: "number", min: 1, value: 128, required: true });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true });
  const results = h("div");
  const send = restartable(new AbortController().signal, (signal, body) => ask(results, body, signal));

  function onsubmit(event) {
    event.preventDefault();
    // Only a document can be cut. On a user's own words a redacting rule flags.
    const parts = [{ type: "text", text: pasted.value, untrusted: true }, { type: "text", text: prompt.value }];
    send({
      ...(chat.checked ? { messages: [{ role: "user", content: pasted.value ? parts : prompt.value }] } : { prompt: prompt.value }),
      ...(engine.attention_tokens && { return_attention_tokens: true, attention_fingerprint_mode: false }),
      max_tokens: tokens.valueAsNumber,
      temperature: temperature.valueAsNumber,
    });
  }

  const options = [labelled("As a chat message", chat), labelled("Most tokens", tokens), labelled("Temperature", temperature)];
  const form = h("form", { onsubmit }, labelled("Prompt", prompt), labelled("Document", pasted), controls(h("button", {}, "Send"), options));
  return [h("section", {}, form), results];
}

async function ask(results, body, signal) {
  const [text, state, view] = [box("text", "Output"), h("p", { role: "status" }, "Writing…"), reportView()];
  const answer = h("div", {}, text);
  fill(results, section("Answer", answer, state), view.element);
  const ended = new AbortController();
  const ids = { prompt: null, output: [] };
  let entries = [], watching, last;

  async function watch(id) {
    const until = AbortSignal.any([signal, ended.signal]);
    const missing = (error) => (error.status === 404 ? [] : Promise.reject(error)); // before its first token
    await poll(until, 300, async () => {
      const [report] = await reportsOf(id, null, until).catch(missing);
      if (report && !until.aborted) await view.update(report);
    });
  }

  try {
    const route = body.messages ? "../v1/chat/completions" : "../v1/completions";
    const wishes = { stream: true, return_monitor: true, return_token_ids: true };
    for await (const chunk of stream(route, signal, { ...body, ...wishes })) {
      watching ??= watch(chunk.id).catch(showProblem);
      for (const choice of chunk.choices) {
        const delta = choice.delta ?? choice;
        text.append(delta.reasoning ?? "", delta.content ?? delta.text ?? "");
        ids.prompt ??= chunk.prompt_token_ids ?? choice.prompt_token_ids;
        ids.output.push(...(choice.token_ids ?? []));
        entries = delta.attention_tokens ?? entries;
        if (choice.finish_reason) last = choice;
      }
    }
  } finally {
    ended.abort();
    fill(state, "The request has failed.");
  }
  if (!last) return;
  const ending = last.finish_reason === "content_filter" ? "The policy has stopped it." : `It has ended (${last.finish_reason}).`;
  const cut = wasCut(last.monitor) && "The policy has cut the document. ";
  fill(state, `${ending} `, cut, link(reportAddress(last.monitor), "Open its report"));
  if (!body.return_attention_tokens) {
    answer.append(note("Start the server with --return-attention-tokens to see what each token attended to."));
  } else if (ids.output.length) {
    const { texts } = await call("../detokenize", signal, { tokens: [...ids.prompt, ...ids.output], return_texts: true });
    fill(answer, attentionView(texts, ids.prompt.length, entries));
  }
  await view.update(last.monitor);
}

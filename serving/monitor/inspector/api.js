// Calls to the service. The key stays in this tab, and goes nowhere else.

const KEY = "headwatch-operator-key";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

/** `path` is relative to /monitor/, so that a proxy may put the service under a prefix. */
async function send(path, signal, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { headers, signal, ...post });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  if (!answer.error) throw new Error(`its proxy gave status ${response.status}`);
  throw new Refused(response.status, answer.error.message);
}

export const call = async (path, signal, body) => (await send(path, signal, body)).json();

export async function reportsOf(id, request, signal) {
  const query = new URLSearchParams(request ? { request, id } : { id });
  return (await call(`report?${query}`, signal)).reports;
}

/** The JSON events of a streamed answer. */
export async function* stream(path, signal, body) {
  const reader = (await send(path, signal, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refused(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}

/** Runs `step` again and again, until it returns true or `signal` aborts. It outlasts an outage. */
export async function poll(signal, milliseconds, step) {
  while (!signal.aborted) {
    try {
      const done = !document.hidden && (await step());
      showProblem(null);
      if (done) return;
    } catch (error) {
      if (error.status < 500) throw error;
      showProblem(error);
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

export function showProblem(error) {
  if (error?.name === "AbortError") return;
  const text = !error ? "" : error instanceof Refused ? error.message : `No answer from the service: ${error.message}`;
  const element = document.getElementById("problem");
  if (element.textContent !== text) element.textContent = text;
}

// Calls to the service. The key stays in this tab, and goes nowhere else.

const KEY = "headwatch-operator-key";
const CALL_SECONDS = 10;
const STREAM_SECONDS = 120; // of silence. A long prompt, or held tokens, can take a while.

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

/** `path` is relative to /monitor/, so that a proxy may put the service under a prefix. */
async function send(path, signal, body, method = body ? "POST" : "GET") {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body), cache: "no-store" });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  if (!answer.error) throw new Error(`its proxy gave status ${response.status}`);
  throw new Refused(response.status, answer.error.message);
}

/** Gives a signal that aborts with `signal`, or when a promise given to `within` is late. */
function patience(seconds, signal) {
  const late = new AbortController();
  function within(promise) {
    const timer = setTimeout(() => late.abort(new Error(`nothing came for ${seconds} s`)), seconds * 1000);
    return promise.then(null, (error) => Promise.reject(late.signal.reason ?? error)).finally(() => clearTimeout(timer));
  }
  return [signal ? AbortSignal.any([signal, late.signal]) : late.signal, within];
}

export async function call(path, signal, body, method) {
  const [until, within] = patience(CALL_SECONDS, signal);
  const answer = await within(send(path, until, body, method).then((response) => response.json()));
  until.throwIfAborted();
  return answer;
}

/** A query string of the values that are set. */
export const search = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));

export const read = (route, values, signal) => call(`${route}?${search(values)}`, signal);

export const reportsOf = async (id, request, signal) => (await read("report", { id, request }, signal)).reports;

/** The JSON events of a streamed answer. */
export async function* stream(path, signal, body) {
  const [until, within] = patience(STREAM_SECONDS, signal);
  const reader = (await within(send(path, until, body))).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await within(reader.read())).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refused(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}

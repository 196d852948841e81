// The server's public routes. Addresses are relative, since a proxy may add a prefix.

import { askForKey, keyHeaders } from "./key.js";
import { Fault } from "./messages.js";

const LONGEST_SILENCE_MS = 30_000; // a job reports at least every two seconds
const UNREACHABLE = "Can't reach the server. Check that it is running, and try again.";
const GONE = "The server went away before it finished. Your settings are still here, so try again "
  + "once it is back.";

/** @param {Response} response @returns {Promise<Fault>} */
async function faultOf(response) {
  const error = (await response.json().catch(() => null))?.error;
  // A proxy's errors aren't in the server's form.
  let message = error?.message ?? (response.status === 413
    ? "The images are too large to send. Use smaller ones."
    : `The server answered with status ${response.status}. Try again.`);
  const seconds = Number(response.headers.get("Retry-After"));
  if (response.status === 429 && seconds > 0) {
    const wait = seconds === 1 ? "a second" : `${seconds} seconds`;
    message = `The server's queue is full. Try again in ${wait}.`;
  }
  return new Fault(message, error?.param);
}

/**
 * Send a request, and repeat it with a new key for as long as the user gives one.
 * @param {string} route
 * @param {{body?: string, method?: string, signal?: AbortSignal, mayAsk?: boolean}} options
 * @returns {Promise<Response>}
 */
async function send(route, { body, method = body ? "POST" : "GET", signal, mayAsk = true }) {
  for (;;) {
    const headers = {
      Prefer: "labels", // messages then name options as the form does
      ...keyHeaders(), ...(body && { "Content-Type": "application/json" }),
    };
    const response = await fetch(route, { method, headers, body, signal, cache: "no-store" })
      .catch(() => Promise.reject(new Fault(UNREACHABLE)));
    if (response.ok) return response;
    const fault = await faultOf(response);
    if (response.status !== 401 || !mayAsk) throw fault;
    if (!(await askForKey())) throw new Fault("This server generates only with its key.");
  }
}

/** @param {string} route @param {Parameters<typeof send>[1]} options @returns {Promise<any>} */
export async function fetchJson(route, options) {
  const response = await send(route, options);
  return response.json().catch(() => Promise.reject(new Fault(UNREACHABLE)));
}

/** Ask the server to end a job. Its finished images still arrive. @param {string} id */
export async function cancelJob(id) {
  await send(`v1/jobs/${id}`, { method: "DELETE", mayAsk: false });
}

/**
 * Yield a job's events, up to its `done` or `error`. Aborting the signal cancels the job.
 * @param {string} route @param {string} body @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* jobEvents(route, body, signal) {
  const response = await send(route, { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const stop = () => reader.cancel().catch(() => {});
  let unfinished = "";
  try {
    for (;;) {
      const watchdog = setTimeout(stop, LONGEST_SILENCE_MS);
      const { value } = await reader.read().catch(() => ({}));
      clearTimeout(watchdog);
      if (value === undefined) throw new Fault(GONE);
      // Only the new text is searched, since one image's line can have megabytes.
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data:"))) {
        signal.throwIfAborted();
        const event = JSON.parse(line.slice("data:".length));
        yield event;
        if (event.type === "done" || event.type === "error") return;
      }
    }
  } finally {
    stop();
  }
}

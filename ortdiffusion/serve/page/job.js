// Runs one job at a time, and shows its progress.

import { cancelJob, jobEvents } from "./api.js";
import { $, newId } from "./dom.js";
import { addResult } from "./gallery.js";
import {
  Fault, announce, clearBeside, dismiss, notify, showError, showWarnings,
} from "./messages.js";
import { fromDataUrl } from "./pictures.js";
import { bodyOf } from "./request.js";

/** @type {AbortController | null} */
let running = null;
/** @type {string | null} the running job's id, from when it is known until Cancel is pressed */
let jobId = null;

/** @param {number} seconds @returns {string} */
function duration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** @param {any} progress an event @param {string} unit what a step is called @returns {string} */
function describe({ state, place, step, steps, seconds_left: left }, unit) {
  if (state === "queued" && place) {
    return `Waiting in the queue: ${place} ${place === 1 ? "job is" : "jobs are"} ahead`;
  }
  if (!steps) return "Getting ready…";
  if (step >= steps) return "Finishing…";
  return `${unit} ${step} of ${steps}${left == null ? "" : `, about ${duration(left)} left`}`;
}

/** @param {any} progress an event @param {string} unit */
function showProgress(progress, unit) {
  const text = describe(progress, unit);
  // A screen reader hears the place in the queue, but not each step.
  if (progress.place && text !== $("progress-text").textContent) announce(text);
  $("progress-text").textContent = text;
  if (progress.steps) $("progress-bar").value = progress.step / progress.steps;
  else $("progress-bar").removeAttribute("value");
  if (progress.preview) Object.assign($("preview"), { src: progress.preview, hidden: false });
}

/** @param {AbortController | null} controller */
function setRunning(controller) {
  running = controller;
  jobId = null;
  if (!running && document.activeElement === $("cancel")) $("generate").focus();
  $("cancel").hidden = $("progress").hidden = !running;
  $("preview").hidden = true;
  // `disabled` would drop the focus.
  $("generate").setAttribute("aria-disabled", String(Boolean(running)));
  $("frame").classList.toggle("busy", Boolean(running));
}

/** @param {number} count the job's finished images @returns {string} */
function cancelled(count) {
  if (!count) return "Cancelled.";
  const kept = count === 1 ? "The finished image is" : `${count} finished images are`;
  return `Cancelled. ${kept} kept.`;
}

/** @returns {boolean} whether a job is under way, in which case the user is told */
export function isBusy() {
  if (running) notify("busy", "An image is under way. Wait for it, or cancel it.");
  return Boolean(running);
}

/** Remove what was said about the last job. */
export function clearMessages() {
  clearBeside();
  for (const topic of ["error", "warning", "job"]) dismiss(topic);
}

/**
 * @param {string} route @param {import("./request.js").Order} order
 * @param {{isFromForm?: boolean, title?: string, unit?: string}} [options] only the form's own job
 *   has its errors shown beside the fields
 */
export async function runJob(route, order, { isFromForm = false, title, unit = "Step" } = {}) {
  if (isBusy()) return;
  clearMessages();
  setRunning(new AbortController());
  const { signal } = running;
  showProgress({}, unit);
  announce("Started.");
  $("frame").scrollIntoView({ block: "nearest" });
  let count = 0;
  let isFirst = true;
  try {
    for await (const event of jobEvents(route, await bodyOf(order), signal)) {
      if (isFirst) jobId = event.id;
      isFirst = false;
      if (event.type === "progress") showProgress(event, unit);
      if (event.type === "image") {
        const { type, image, ...facts } = event;
        await addResult({
          ...facts, id: newId(), blob: fromDataUrl(image), inputs: order.inputs,
          title: title ?? order.fields.prompt,
        });
        count += 1;
      }
      if (event.type === "done") announce(`${count} image${count === 1 ? "" : "s"} ready.`);
      if (event.type === "done" || event.type === "error") dismiss("job");
      if (event.warnings) showWarnings(event.warnings, isFromForm);
      if (event.error?.code === "cancelled") notify("job", cancelled(count));
      else if (event.error) showError(event.error, isFromForm);
    }
  } catch (error) {
    if (signal.aborted) notify("job", cancelled(count));
    else if (error instanceof Fault) showError(error, isFromForm);
    else throw error;
  } finally {
    dismiss("busy");
    setRunning(null);
  }
}

/** The first press waits for images that are on their way. A second one closes the connection. */
function cancel() {
  const [id, controller] = [jobId, running];
  jobId = null;
  if (!id) return controller?.abort();
  notify("job", "Cancelling…");
  // A proxy may not pass it on. Or the job has just ended, and its last events are still to come.
  return cancelJob(id).catch(() => setTimeout(() => controller.abort(), 1000));
}

/** Connect Cancel. */
export function setUpJobs() {
  $("cancel").addEventListener("click", cancel);
}

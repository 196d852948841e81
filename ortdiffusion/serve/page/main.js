// Starts the page.

import { setUpActions, showActions } from "./actions.js";
import { $, setUpWidgets } from "./dom.js";
import { changed, draft, loadDraft } from "./draft.js";
import { openFolds, setUpForm } from "./form.js";
import { setUpGallery } from "./gallery.js";
import { setUpIntake } from "./intake.js";
import { clearMessages, isBusy, runJob, setUpJobs } from "./job.js";
import { setUpKey } from "./key.js";
import { setUpMask } from "./mask.js";
import { guarded, notify } from "./messages.js";
import { readForm } from "./request.js";
import { connect, model, refresh, server } from "./server.js";
import { recall, remember } from "./store.js";

/** Generate what the form says. */
async function generate() {
  if (isBusy()) return;
  clearMessages();
  await connect();
  await runJob("v1/jobs", readForm(), { isFromForm: true });
}

/** Ask the server what it can do, and greet a newcomer with an image. */
async function greet() {
  try {
    await connect();
  } catch (error) {
    return notify("server", error.message, { kind: "error", actions: { "Try again": greet } });
  }
  openFolds();
  const isNew = !recall("visited") && !draft.values.prompt;
  remember("visited", true);
  if (isNew && model().subjects.length) {
    draft.values.prompt = "Draw a dog";
    changed();
    await generate();
  }
}

/** Restore the last visit, and connect every control. */
async function start() {
  await Promise.all([loadDraft(), setUpGallery(showActions)]);
  for (const setUp of [
    setUpWidgets, setUpKey, setUpForm, setUpMask, setUpIntake, setUpJobs, setUpActions,
  ]) setUp();
  $("form").addEventListener("submit", (event) => {
    event.preventDefault();
    guarded(generate)();
  });
  document.addEventListener("keydown", (event) => {
    const isSubmit = event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat;
    if (!isSubmit || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    $("form").requestSubmit();
  });
  // The user may have been away to export a model or an add-on.
  addEventListener("focus", () => server.models.length && refresh(false).catch(() => {}));
  await greet();
}

guarded(start)();

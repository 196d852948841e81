// Everything that the form holds. It is saved at each change, and large changes can be undone.

import { clearBeside, notify } from "./messages.js";
import { loadAll, recall, remember, save } from "./store.js";

/**
 * @typedef {import("./pictures.js").Picture} Picture
 * @typedef {{
 *   id: string, scale: string, picture: Picture | null,
 *   mode?: string, prep?: string, start?: string, end?: string,
 * }} Unit a ControlNet or an IP-Adapter
 * @typedef {{
 *   model: string, values: Record<string, string | boolean>, image: Picture | null,
 *   mask: Picture | null, references: Picture[], controlnets: Unit[], adapters: Unit[],
 * }} Draft
 */

const MOST_UNDOS = 20;

/** @returns {Draft} */
export function blankDraft() {
  return {
    model: "", values: {}, image: null, mask: null, references: [], controlnets: [], adapters: [],
  };
}

export const draft = blankDraft();
/** @type {((isTyped: boolean) => void)[]} */
const listeners = [];
/** @type {Draft[]} */
const past = [];
/** @type {string | null} */
let savedPictures = null;
let hasWarned = false;

/** @returns {Picture[]} */
export function allPictures() {
  const units = [...draft.controlnets, ...draft.adapters];
  return [draft.image, draft.mask, ...draft.references, ...units.map((unit) => unit.picture)]
    .filter(Boolean);
}

/** @param {(isTyped: boolean) => void} listener */
export function onChange(listener) {
  listeners.push(listener);
}

/** @param {boolean} [isTyped] the user changed a value, so no control needs to be built again */
export function changed(isTyped = false) {
  if (!isTyped) clearBeside();
  persist();
  for (const listener of listeners) listener(isTyped);
}

/** Say once that a reload would lose the form. */
function warnUnsaved() {
  if (hasWarned) return;
  hasWarned = true;
  notify("store", "This browser's storage is full or turned off, so a reload may empty the form.",
    { kind: "warning" });
}

/** Save the texts, and the images too if they have changed. */
function persist() {
  const plain = JSON.stringify(draft, (name, value) => (name === "blob" ? undefined : value));
  if (!remember("draft", JSON.parse(plain))) warnUnsaved();
  const blobs = new Map(allPictures().map((each) => [each.id, each.blob]));
  const ids = [...blobs.keys()].join();
  if (ids !== savedPictures) save("form", "pictures", blobs).catch(warnUnsaved);
  savedPictures = ids;
}

/** Bring back the last visit's form. An image that is gone leaves a slot that asks for it. */
export async function loadDraft() {
  Object.assign(draft, recall("draft"));
  const [blobs] = await loadAll("form").catch(() => []);
  for (const picture of allPictures()) picture.blob = blobs?.get(picture.id);
  addEventListener("storage", () => (savedPictures = null)); // another tab saved its own
}

/**
 * Make a change that may replace the user's work, and offer to undo it.
 * @param {string} text says what happened @param {() => void} change
 */
export function undoably(text, change) {
  past.push(structuredClone(draft));
  if (past.length > MOST_UNDOS) past.shift();
  change();
  changed();
  notify("undo", text, { actions: { Undo: undo } });
}

/** Redo brings back what was typed since the change, too. */
function undo() {
  const undone = structuredClone(draft);
  Object.assign(draft, past.pop());
  changed();
  const Redo = () => undoably("The change is back.", () => Object.assign(draft, undone));
  const actions = past.length ? { Redo, "Undo more": undo } : { Redo };
  notify("undo", "The form is as it was before.", { actions });
}

// The results that this browser keeps, and which of them is on show.

import { $, button, el, setTabStop, showBlob } from "./dom.js";
import { dismiss, notify } from "./messages.js";
import { erase, loadAll, save } from "./store.js";

/**
 * An `image` event of the server, with the images that it was made from.
 * @typedef {{
 *   id: string, title: string, blob: Blob, inputs: import("./request.js").Inputs,
 *   model: string | null, seed: string | null, width: number, height: number,
 *   settings: Record<string, any>, files: Record<string, string[]>,
 *   command: string | null, python: string | null,
 * }} Result
 */

/** @type {Map<string, Result>} */
const results = new Map();
/** @type {Result[]} those that Undo would bring back */
let deleted = [];
/** @type {(result: Result | null) => void} */
let onSelect = () => {};

/** @type {Result | null} */
export let selected = null;

/** @param {Result | null} result */
function select(result) {
  selected = result;
  const current = result && $(`result-${result.id}`);
  for (const each of $("gallery").children) {
    each.setAttribute("aria-current", String(each === current));
  }
  setTabStop($("gallery"), current);
  $("empty").hidden = Boolean(result);
  $("picture").hidden = $("result").hidden = !result;
  $("picture").alt = result?.title ?? "";
  // A tiny image that filled a desktop's frame would be only a blur.
  $("frame").classList.toggle("tiny", Math.max(result?.width, result?.height) <= 256);
  showBlob($("picture"), result?.blob ?? null);
  onSelect(result);
}

/** Put a result among the thumbnails, by its age. @param {Result} result */
function insert(result) {
  results.set(result.id, result);
  const name = `${result.title.slice(0, 100)}, ${result.seed ? `seed ${result.seed}` : "upscaled"}`;
  const tile = button("", () => select(result), { id: `result-${result.id}`, "aria-label": name });
  tile.append(showBlob(el("img", { alt: "", loading: "lazy", draggable: "false" }), result.blob));
  const older = [...$("gallery").children].find((each) => each.id < tile.id);
  $("gallery").insertBefore(tile, older ?? null);
}

/** Keep a result, and show it even if it can't be kept. @param {Result} result */
export async function addResult(result) {
  await save("results", result.id, result).catch(() => notify("store",
    "This browser's storage is full or turned off, so the image will be gone after a reload. "
    + "Download it, or delete others to make room.", { kind: "warning" }));
  insert(result);
  select(result);
}

/** Delete the result on show. Undo brings back all that were deleted while it was offered. */
export async function deleteSelected() {
  const result = selected;
  const tile = $(`result-${result.id}`);
  const neighbour = tile.nextElementSibling ?? tile.previousElementSibling;
  showBlob(tile.firstElementChild, null);
  tile.remove();
  results.delete(result.id);
  select(neighbour && results.get(neighbour.id.slice("result-".length)));
  if (!neighbour) $("stage").focus();
  deleted = [...($("notice-deleted") ? deleted : []), result];
  await erase("results", result.id).catch(() => {}); // then it was never kept
  const text = deleted.length > 1
    ? `${deleted.length} images are deleted.` : "The image is deleted.";
  notify("deleted", text, { actions: { Undo: undelete } });
}

/** Bring the deleted results back. */
async function undelete() {
  dismiss("deleted");
  for (const result of deleted.splice(0).reverse()) await addResult(result);
}

/** Show the results of earlier visits. @param {typeof onSelect} listener */
export async function setUpGallery(listener) {
  onSelect = listener;
  const kept = await loadAll("results").catch(() => []); // saving reports a broken store
  kept.forEach(insert);
  select(kept.at(-1) ?? null);
}

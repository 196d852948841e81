// The places in the form that hold an image: the start, its mask and the references.

import { $, button, el, rebuild, thumbnail } from "./dom.js";
import { changed, draft, undoably } from "./draft.js";
import { paintMask } from "./mask.js";
import { Fault, guarded } from "./messages.js";
import { OPTIONS } from "./options.js";
import { chooseFiles, readPicture } from "./pictures.js";
import { model, takes } from "./server.js";

/** @typedef {import("./pictures.js").Picture} Picture */

/** What each slot does with dropped or pasted files. @type {WeakMap<Element, any>} */
export const takers = new WeakMap();

/**
 * @param {object} options
 * @param {string} options.id @param {string} options.param @param {Picture | null} options.picture
 * @param {(picture: Picture | null) => void} options.set changes the draft
 * @param {string} [options.label] @param {boolean} [options.multiple]
 * @param {HTMLElement} [options.extra] another button
 * @returns {HTMLElement}
 */
export function slot({
  id, param, picture, set, label = OPTIONS[param].label, multiple = false, extra,
}) {
  const take = guarded(async (files) => {
    for (const file of multiple ? files : files.slice(0, 1)) {
      const read = await readPicture(file, undefined, param === "control_image").catch((error) => {
        throw error instanceof Fault ? new Fault(error.message, id) : error;
      });
      if (picture?.blob) undoably(`${label} replaced.`, () => set(read.picture));
      else {
        set(read.picture);
        changed();
      }
    }
  });
  const verb = picture?.blob ? "Replace" : "Choose";
  const choose = button(`${verb}…`, () => chooseFiles(take, multiple),
    { id, "aria-label": `${verb}: ${label}`, "data-param": multiple ? id : param });
  const remove = picture && button("Remove", () => undoably(`${label} removed.`, () => set(null)),
    { "aria-label": `Remove: ${label}` });
  const note = !picture ? "Drop, paste or choose an image."
    : picture.blob ? `${picture.name}, ${picture.width} × ${picture.height}`
    : `Choose “${picture.name}” again.`;
  const element = el("div", { class: `field slot${picture && !picture.blob ? " wanted" : ""}` },
    picture?.blob ? thumbnail(picture.blob) : el("span", { class: "blank" }),
    el("div", {},
      el("p", { class: "label" }, label),
      el("p", { class: "hint" }, note),
      el("div", { class: "buttons" }, extra, choose, remove)));
  takers.set(element, take);
  return element;
}

/** A mask belongs to its image, unless that was still awaited. @param {Picture | null} picture */
export function setStart(picture) {
  if (!picture || draft.image?.blob) draft.mask = null;
  draft.image = picture;
}

/** Open the start image for painting, and keep the mask. */
export async function editMask() {
  const mask = await paintMask(draft.image, draft.mask);
  if (mask === draft.mask) return;
  draft.mask = mask;
  changed();
}

/** @param {Picture} picture */
export function addReference(picture) {
  const awaited = draft.references.findIndex((each) => !each.blob);
  if (awaited >= 0) draft.references[awaited] = picture;
  else if (draft.references.length < model().most_references) draft.references.push(picture);
  else {
    throw new Fault(`This model takes at most ${model().most_references} of these. Remove one.`,
      "reference");
  }
}

/** Show the start image, its mask and the references. */
export function renderSlots() {
  const paint = draft.image?.blob && button("Paint…", guarded(editMask),
    { id: "paint", "aria-label": "Paint the mask" });
  rebuild($("start-slots"), [
    slot({ id: "image", param: "image", picture: draft.image, set: setStart }),
    draft.image && takes("mask") && slot({
      id: "mask", param: "mask", picture: draft.mask, extra: paint,
      set: (picture) => (draft.mask = picture),
    }),
  ]);
  const count = draft.references.length;
  rebuild($("references"), [
    ...draft.references.map((picture, at) => slot({
      id: `reference-${at}`, param: "reference", label: `Reference ${at + 1}`, picture,
      set: (other) => draft.references.splice(at, 1, ...(other ? [other] : [])),
    })),
    count < model().most_references && slot({
      id: "new-reference", param: "reference", label: `Reference ${count + 1}`, picture: null,
      set: addReference, multiple: true,
    }),
  ]);
}

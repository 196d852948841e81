// Images that are dropped, pasted or opened: restoring their settings, and what else to do.

import { fetchJson } from "./api.js";
import { $, button, showBlob } from "./dom.js";
import { allPictures, changed, draft, onChange, undoably } from "./draft.js";
import { restore } from "./form.js";
import { Fault, dismiss, guarded, notify } from "./messages.js";
import { chooseFiles, missingPicture, readPicture, toDataUrl } from "./pictures.js";
import { SINGLE_PICTURES } from "./request.js";
import { connect, model, takes } from "./server.js";
import { addReference, editMask, setStart, takers } from "./slots.js";
import { addUnit, hasAddOns } from "./units.js";
import { upscale } from "./upscale.js";

/** @typedef {import("./pictures.js").Picture} Picture */

/** @type {Picture | null} the image that waits for a use */
let offered = null;
/** @type {File | null} what it was read from */
let offeredFile = null;
let newest = 0;

/** @param {Picture | null} picture */
function offer(picture) {
  offered = picture;
  if (!picture && $("tray").contains(document.activeElement)) $("prompt").focus();
  $("tray").hidden = !picture;
  showBlob($("tray-picture"), picture?.blob ?? null);
  renderUses();
}

/** @param {string} name of a fold, which is opened and gets the focus */
function reveal(name) {
  $(`fold-${name}`).open = true;
  $(`fold-${name}`).querySelector("summary").focus({ preventScroll: true });
  $(`fold-${name}`).scrollIntoView({ block: "nearest" });
}

/** Start from an image, at its own size. @param {Picture} picture @param {object} [values] */
export function startFrom(picture, values = {}) {
  undoably("The image is now the start image.", () => {
    const wasAwaited = draft.image && !draft.image.blob; // then the size is a restored one
    setStart(picture);
    Object.assign(draft.values, wasAwaited ? {} : { width: "", height: "" }, values);
  });
  reveal("start");
}

/** @param {Picture} picture @param {object} [values] */
export async function inpaint(picture, values = {}) {
  startFrom(picture, { hires: "", ...values }); // hires would repaint what the mask keeps
  await editMask();
  $("prompt").focus();
}

/**
 * Redrawing an image converts its colours, so read it again for a use that takes them as data.
 * @param {Picture} picture the offered one @returns {Promise<Picture>}
 */
async function asMap(picture) {
  const isRedrawn = "lost" in picture;
  return isRedrawn ? (await readPicture(offeredFile, picture.name, true)).picture : picture;
}

/** Offer the uses that the chosen model has for the image. */
function renderUses() {
  const adding = (fold, add) => (picture) => {
    add(picture);
    changed();
    reveal(fold);
  };
  const uses = [
    [takes("image"), "Start from it", startFrom],
    [takes("mask"), "Paint a mask", inpaint],
    [takes("reference"), "Use as a reference", adding("references", addReference)],
    [hasAddOns("controlnet"), "Use as a control image", async (picture) =>
      adding("control", (map) => addUnit("controlnet", map))(await asMap(picture))],
    [hasAddOns("ip_adapter"), "Use for an IP-Adapter",
      adding("control", (picture) => addUnit("ip_adapter", picture))],
    [true, "Upscale it", (picture) => upscale(picture, picture.name)],
  ];
  $("tray-uses").replaceChildren(...uses.filter(([isOffered]) => offered && isOffered)
    .map(([, text, use]) => button(text, guarded(() => {
      const picture = offered;
      offer(null);
      return use(picture);
    }))));
}

/** @param {Blob} blob @returns {Promise<any>} the answer of the settings route */
async function recordOf(blob) {
  const body = JSON.stringify({ image: await toDataUrl(blob), model: model().id });
  return fetchJson("v1/settings", { body }).catch(({ message }) => ({
    warnings: [{ message: `The image's settings couldn't be read. ${message}`, param: null }],
  }));
}

/**
 * A record calls an uploaded image by its field, so ask for the name that it is downloaded under.
 * @param {string} field @param {string} name @param {number} at @returns {Picture}
 */
function awaitedAs(field, name, at) {
  const number = SINGLE_PICTURES.includes(field) ? "" : `-${at + 1}`;
  return missingPicture(name === field ? `${field.replace("_", "-")}${number}.png` : name);
}

/**
 * Give a file to the slot that asks for its name.
 * @param {File} file @returns {Promise<boolean>} whether there is one
 */
async function supply(file) {
  const awaited = allPictures().find(({ blob, name }) => !blob && name === file.name);
  if (!awaited) return false;
  Object.assign(awaited, (await readPicture(file)).picture);
  changed();
  notify("supplied", `“${file.name}” is in its place.`);
  return true;
}

/** @param {File[]} files */
async function take(files) {
  const turn = ++newest;
  dismiss("error");
  await connect();
  const others = [];
  for (const file of files) if (!(await supply(file))) others.push(file);
  if (!others.length) return;
  const { picture, original } = await readPicture(others[0]);
  const record = original ? await recordOf(original)
    : { warnings: [{ message: "No settings can be read from a file of this size or format." }] };
  if (turn !== newest) return;
  if (record.settings) {
    const inputs = Object.fromEntries(Object.entries(record.pictures ?? {})
      .map(([field, names]) => [field, names.map((name, at) => awaitedAs(field, name, at))]));
    restore(record.model, record.settings, inputs, record.warnings);
  }
  $("tray-note").textContent = [
    `${picture.name}, ${picture.width} × ${picture.height}.`,
    ...(record.settings ? ["Its settings are now in the form."]
      : record.warnings.map(({ message }) => message)),
    others.length > 1 && "Only the first file was opened.",
  ].filter(Boolean).join(" ");
  offeredFile = others[0];
  offer(picture);
  $("tray").focus();
}

/** Send files to the slot that they landed on, or else to the tray. @param {Event} event */
function receive(event) {
  const files = [...(event.dataTransfer ?? event.clipboardData).files];
  event.preventDefault();
  if (document.querySelector("dialog[open]")) return;
  if (!files.length) throw new Fault("That isn't a file. Save the image, and drop the file.");
  return (takers.get(event.target.closest?.(".slot")) ?? take)(files);
}

/** @param {DragEvent} event @returns {boolean} false for text that a field can take */
function isOurs({ dataTransfer, target }) {
  return dataTransfer.types.includes("Files") || !target.matches?.("textarea, input");
}

/** @param {Element | null} target */
function highlight(target) {
  document.querySelector(".dropping")?.classList.remove("dropping");
  target?.classList.add("dropping");
}

/** Listen for images anywhere on the page. */
export function setUpIntake() {
  $("choose").addEventListener("click", () => chooseFiles(guarded(take), true));
  $("tray-close").addEventListener("click", () => offer(null));
  onChange((isTyped) => isTyped || renderUses());
  document.addEventListener("dragover", (event) => {
    if (!isOurs(event)) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    highlight(event.target.closest?.(".slot") ?? document.body);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || highlight(null));
  document.addEventListener("drop", guarded((event) => {
    highlight(null);
    return isOurs(event) && receive(event);
  }));
  document.addEventListener("paste", guarded((event) => {
    const { files, types } = event.clipboardData;
    // Office programs put an image of the copied text beside the text.
    const isText = types.includes("text/plain") && types.includes("text/html")
      && event.target.matches?.("textarea, input");
    return files.length && !isText && receive(event);
  }));
}

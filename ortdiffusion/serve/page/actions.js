// What can be done with the result on show.

import { $, ask, button, download } from "./dom.js";
import { onChange } from "./draft.js";
import { valueOf } from "./fields.js";
import { restore } from "./form.js";
import { deleteSelected, selected } from "./gallery.js";
import { inpaint } from "./intake.js";
import { runJob } from "./job.js";
import { guarded, notify } from "./messages.js";
import { readPicture } from "./pictures.js";
import { connect, findModel, model, server, takes } from "./server.js";
import { upscale } from "./upscale.js";

/** @typedef {import("./gallery.js").Result} Result */

const VARY_STRENGTH = 0.7;
const NOT_VARIED = /^(hires|upscaler$|mask_|outpaint$|width$|height$)/;

/** @param {Result} result @returns {string} a name that is safe on any file system */
function fileName({ title, seed, width, height }) {
  const words = title.replace(/<lora:[^<>]*>/gi, "").toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu);
  const stem = [...(words ?? ["image"]).join("-")].slice(0, 50).join("").replace(/-$/, "");
  return `${stem}-${seed ?? `${width}x${height}`}.png`;
}

/** @param {Result} result @returns {Promise<import("./pictures.js").Picture>} */
async function asInput(result) {
  return (await readPicture(result.blob, fileName(result))).picture;
}

/** @param {Result} result @returns {boolean} whether its model can start from an image */
function canStartFrom(result) {
  return Boolean(findModel(result.model)?.fields.includes("image"));
}

/** @param {Result} result */
async function vary(result) {
  let fields = { ...result.settings };
  let { inputs } = result;
  if (canStartFrom(result)) {
    const picture = await asInput(result);
    const { width, height } = picture;
    const multiple = findModel(result.model).side_multiple;
    fields = Object.fromEntries(Object.entries(fields).filter(([name]) => !NOT_VARIED.test(name)));
    fields.strength = fields.steps === 1 ? 1 : VARY_STRENGTH; // a share of one step is none
    if (!inputs.mask && width % multiple === 0 && height % multiple === 0
      && width * height <= server.limits.pixels) Object.assign(fields, { width, height });
    const { mask, ...others } = inputs;
    inputs = { ...others, image: [picture] };
  }
  await runJob("v1/jobs", { fields: { ...fields, model: result.model, seed: null }, inputs });
}

/** @param {Result} result */
async function reuse(result) {
  await connect();
  const isServed = findModel(result.model);
  const message = `The server no longer has ${result.model}, so the image will differ.`;
  restore((isServed ?? model()).id, result.settings, result.inputs,
    isServed ? [] : [{ message, param: "model" }]);
}

/** @param {Result} result @param {"command" | "python"} kind */
async function copy(result, kind) {
  try {
    await navigator.clipboard.writeText(result[kind]); // missing over plain HTTP
  } catch {
    $("copy-text").value = result[kind];
    ask($("copy-dialog"));
    return $("copy-text").select();
  }
  const names = Object.values(result.files ?? {}).flat();
  notify("copied", `Copied.${names.length ? ` It also needs ${names.join(", ")}.` : ""}`);
}

/** @param {Result} result @returns {string} */
function factsOf({ model: id, seed, width, height, settings }) {
  const { steps } = settings; // which some models have no choice of
  const facts = id
    ? [id, steps && `${steps} ${steps === 1 ? "step" : "steps"}`, `seed ${seed}`].filter(Boolean)
    : [`enlarged ${settings.scale} times with ${settings.upscaler}`];
  return [`${width} × ${height}`, ...facts].join(" · ");
}

/** Describe a result, and offer what applies to it. @param {Result | null} result */
export function showActions(result) {
  if (!result) return;
  $("caption").textContent = result.title;
  $("facts").textContent = factsOf(result);
  $("vary").hidden = $("vary-hint").hidden = !findModel(result.model);
  $("vary-hint").textContent = canStartFrom(result)
    ? "Vary generates this image again with a new seed, and keeps its layout."
    : "Vary uses the same settings with a new seed.";
  $("inpaint").hidden = !takes("mask");
  $("reuse").hidden = !result.model;
  $("copy-command").hidden = !result.command;
  $("copy-python").hidden = !result.python;
  const files = Object.entries(result.files ?? {}).flatMap(([field, names]) => names.map(
    (name, at) => button(name, () => download(result.inputs[field][at].blob, name),
      { class: "link", "aria-label": `Download ${name}` })));
  $("inputs").hidden = !files.length || !(result.command || result.python);
  $("inputs").replaceChildren("The command and the Python read these files:", ...files);
}

/** Connect the buttons under the image. */
export function setUpActions() {
  const actions = {
    download: (result) => download(result.blob, fileName(result)),
    vary,
    upscale: (result) => upscale(
      { id: result.id, name: fileName(result), blob: result.blob }, result.title),
    inpaint: async (result) => inpaint(await asInput(result),
      { prompt: valueOf("prompt") || result.settings.prompt || "" }),
    reuse,
    "copy-command": (result) => copy(result, "command"),
    "copy-python": (result) => copy(result, "python"),
    delete: deleteSelected,
  };
  for (const [id, act] of Object.entries(actions)) {
    $(id).addEventListener("click", guarded(() => act(selected)));
  }
  onChange((isTyped) => isTyped || showActions(selected));
}

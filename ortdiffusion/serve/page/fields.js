// The form's plain fields: what each is, when it applies, and its control.

import { el } from "./dom.js";
import { draft } from "./draft.js";
import { LABELS } from "./messages.js";
import { addOns, model, takes } from "./server.js";

/**
 * @typedef {object} Field
 * @property {"text" | "whole" | "number" | "choice" | "check"} type
 * @property {string} [label] if it isn't in LABELS
 * @property {string} [param] the request field, if that has another name
 * @property {string} [hint]
 * @property {any} [usual] what leaving it empty means, or a function that gives that
 * @property {() => string[][]} [choices]
 * @property {() => unknown} [when] it is hidden, and not sent, unless this holds
 */

export const SIDES = ["left", "top", "right", "bottom"];

const hasStart = () => takes("image") && draft.image;
const hasMask = () => hasStart() && takes("mask") && draft.mask;
const isOutpainted = () => hasStart() && SIDES.some((side) => Number(valueOf(side)));
const isRepainted = () => hasMask() || isOutpainted();
const hasHires = () => applies("hires") && Number(valueOf("hires").replace(",", ".")) !== 0;
const followsPicture = () => hasStart() || (takes("reference") && draft.references.length)
  || (takes("controlnet") && draft.controlnets.length);
/** @param {string} name @returns {() => any} */
const ofModel = (name) => () => model().defaults[name];
/** @param {string} name @returns {() => any} */
const side = (name) => () => (followsPicture() ? "auto" : model().defaults[name]);

/** @param {string} name @param {string[]} names @returns {string[][]} */
function withDefault(name, names) {
  const usual = model().defaults[name];
  return [["", usual ? `Default (${usual})` : "Default"], ...names.map((each) => [each])];
}

/** @type {Record<string, Field>} */
export const FIELDS = {
  prompt: { type: "text", usual: "Describe the picture" },
  negative: {
    type: "text",
    usual: () => (Number(valueOf("guidance") || usualOf("guidance")) <= model().neutral_guidance
      ? `Used only with guidance above ${model().neutral_guidance}` : "What to steer away from"),
  },
  width: { type: "whole", usual: side("width") },
  height: { type: "whole", usual: side("height") },
  steps: { type: "whole", usual: ofModel("steps") },
  guidance: { type: "number", usual: ofModel("guidance") },
  seed: { type: "whole", usual: "random" },
  count: { type: "whole", usual: 1 },
  strength: {
    type: "number", when: hasStart, hint: "How much to change, 0 to 1.",
    usual: () => (hasMask() ? 1 : isOutpainted() ? "auto" : 0.75),
  },
  mask_blur: {
    type: "whole", when: isRepainted, hint: "Softens the edge, in pixels.",
    usual: () => (isOutpainted() ? "auto" : 0),
  },
  mask_padding: {
    type: "whole", when: isRepainted, usual: "off",
    hint: "Draws only the mask and this many pixels around it.",
  },
  ...Object.fromEntries(SIDES.map((name) => [name, {
    type: "whole", param: "outpaint", when: hasStart, usual: 0,
    label: name[0].toUpperCase() + name.slice(1),
  }])),
  hires: { type: "number", usual: "off", hint: "Enlarges the picture, and redraws it in detail." },
  upscaler: {
    type: "choice", when: hasHires,
    choices: () => [["", "Default (lanczos)"], ["lanczos"], ["latent"],
      ...addOns("upscaler").map(({ id }) => [id])],
  },
  hires_strength: {
    type: "number", when: hasHires, usual: () => (valueOf("upscaler") === "latent" ? 0.7 : 0.5),
  },
  hires_steps: { type: "whole", when: hasHires, usual: "auto" },
  sampler: {
    type: "choice", usual: ofModel("sampler"),
    choices: () => withDefault("sampler", model().samplers),
  },
  schedule: {
    type: "choice", usual: ofModel("schedule"),
    choices: () => withDefault("schedule", model().schedules),
  },
  guidance_end: { type: "number", usual: 1, hint: "The share of steps with guidance." },
  guidance_rescale: { type: "number", usual: 0, hint: "Tames contrast, from 0 to 1." },
  rng: {
    type: "choice", usual: "cpu",
    choices: () => [["cpu", "As in diffusers"], ["cuda", "As in the web UI"]],
  },
  clip_skip: { type: "whole", usual: "auto" },
  refiner_start: { type: "number", usual: "auto", hint: "The share of steps before the refiner." },
  fast: { type: "check", usual: false, hint: "Forecasts most steps, from 10 steps up." },
  weighting: { type: "check", usual: true, hint: "As in (dog:1.3) and [dog]." },
  empty_negative: {
    type: "check", param: "negative", usual: false, label: "Encode an empty negative prompt",
    hint: "For SDXL, that differs from having none.",
    when: () => !valueOf("negative") && (model().family === "sdxl" || draft.values.empty_negative),
  },
};

/** @param {string} name @returns {boolean} whether it is on show, and so is sent */
export function applies(name) {
  const { param = name, when = () => true } = FIELDS[name];
  return name === "prompt" || (takes(param) && Boolean(when()));
}

/** @param {string} name @returns {any} */
export function usualOf(name) {
  const { usual } = FIELDS[name];
  return (typeof usual === "function" ? usual() : usual) ?? "";
}

/** @param {string} name @returns {any} what its control shows */
export function valueOf(name) {
  const { type, choices } = FIELDS[name];
  const value = draft.values[name];
  if (type === "check") return value ?? usualOf(name);
  // Another model's choice is kept for when that model is chosen again.
  if (choices) return (choices().find(([each]) => each === value) ?? choices()[0])[0];
  return value ?? "";
}

/** @param {string} name @returns {boolean} whether it makes a difference from the default */
export function isSet(name) {
  const value = String(valueOf(name)).trim();
  return applies(name) && value !== "" && value !== String(usualOf(name));
}

/**
 * Make a control. Numbers are typed as text, since `type=number` hides what it can't read.
 * @param {Field["type"]} type @param {Record<string, any>} attributes @returns {any}
 */
export function control(type, attributes) {
  if (type === "text") return el("textarea", { rows: 1, ...attributes });
  if (type === "choice") return el("select", attributes);
  if (type === "check") return el("input", { type: "checkbox", ...attributes });
  const inputmode = type === "whole" ? "numeric" : "decimal";
  return el("input", { type: "text", inputmode, spellcheck: "false", ...attributes });
}

/** @param {string} label @param {any} input @param {string} [hint] @returns {HTMLElement} */
export function labelled(label, input, hint) {
  const note = hint && el("p", { id: `${input.id}-hint`, class: "hint" }, hint);
  if (note) input.setAttribute("aria-describedby", note.id);
  const parts = input.type === "checkbox"
    ? [el("label", { class: "check" }, input, label)]
    : [el("label", { for: input.id }, label), input];
  return el("div", { class: "field" }, ...parts, note);
}

/** @param {string} name @returns {HTMLElement} */
export function buildField(name) {
  const { type, label = LABELS[name], param = name, hint } = FIELDS[name];
  const params = { prompt: "prompt lora embedding", width: "width size", empty_negative: name };
  return labelled(label, control(type, { id: name, "data-param": params[name] ?? param }), hint);
}

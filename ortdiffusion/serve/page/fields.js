// The form's plain fields: one for each option in the server's table, with its control.

import { el } from "./dom.js";
import { draft } from "./draft.js";
import { OPTIONS } from "./options.js"; // which the server writes
import { addOns, model, takes } from "./server.js";

/**
 * @typedef {object} Field
 * @property {"text" | "whole" | "number" | "choice" | "check"} type
 * @property {string} label
 * @property {string} [group] its option's, which places it unless the page names it
 * @property {number[]} [limits]
 * @property {string} [param] the request field, if that has another name
 * @property {string} [hint]
 * @property {any} [usual] what leaving it empty means, or a function that gives that
 * @property {() => string[][]} [choices]
 * @property {() => unknown} [when] it is hidden, and not sent, unless this holds
 */

export const SIDES = ["left", "top", "right", "bottom"];

const TYPES = { str: "text", int: "whole", float: "number", bool: "check" };
/** These have controls of their own, as do the options that name files. */
const NOT_PLAIN = ["outpaint", "control_prep", "control_mode", "control_start", "control_end"];
/** Whether the form has a value for an option, where no plain field holds that. */
const HAS_VALUE = {
  image: () => draft.image,
  mask: () => draft.image && draft.mask,
  outpaint: () => draft.image && SIDES.some((side) => Number(valueOf(side))),
  reference: () => draft.references.length,
  controlnet: () => draft.controlnets.length,
  ip_adapter: () => draft.adapters.length,
  hires: () => Number(valueOf("hires").replace(",", ".")) !== 0,
};

/** @param {string} name of an option @returns {boolean} whether the request would have it */
function isGiven(name) {
  return takes(name) && Boolean(HAS_VALUE[name] ? HAS_VALUE[name]() : FIELDS[name] && isSet(name));
}

/** @param {string} name @returns {() => any} */
const side = (name) => () => (
  ["image", "reference", "controlnet"].some(isGiven) ? "auto" : model().defaults[name]);

/** @param {string} name @param {string[]} names @returns {string[][]} */
function withDefault(name, names) {
  const usual = usualOf(name);
  return [["", usual ? `Default (${usual})` : "Default"], ...names.map((each) => [each])];
}

/**
 * What the page knows beyond the table. An option that isn't here has its help as its hint.
 * @type {Record<string, Partial<Field>>}
 */
const DETAILS = {
  prompt: { usual: "Describe the image" },
  negative: {
    usual: () => (Number(valueOf("guidance") || usualOf("guidance")) <= model().neutral_guidance
      ? `Used only with guidance above ${model().neutral_guidance}` : "What to steer away from"),
  },
  width: { usual: side("width") },
  height: { usual: side("height") },
  steps: {},
  guidance: {},
  seed: { usual: "random" },
  count: {},
  strength: {
    hint: "How much to change, 0 to 1.",
    usual: () => (isGiven("mask") ? 1 : isGiven("outpaint") ? "auto" : 0.75),
  },
  mask_blur: {
    hint: "Softens the edge, in pixels.", usual: () => (isGiven("outpaint") ? "auto" : 0),
  },
  mask_padding: { usual: "off", hint: "Generates only the mask and this many pixels around it." },
  hires: { usual: "off", hint: "Enlarges the image, and adds detail." },
  upscaler: {
    type: "choice", usual: "",
    choices: () => [["", "Default (lanczos)"], ["lanczos"], ["latent"],
      ...addOns("upscaler").map(({ id }) => [id])],
  },
  hires_strength: { usual: () => (valueOf("upscaler") === "latent" ? 0.7 : 0.5) },
  hires_steps: {},
  sampler: { choices: () => withDefault("sampler", model().samplers) },
  schedule: { choices: () => withDefault("schedule", model().schedules) },
  guidance_end: { usual: 1, hint: "The share of steps with guidance." },
  guidance_rescale: { usual: 0, hint: "Tames contrast, from 0 to 1." },
  rng: { choices: () => [["cpu", "As in diffusers"], ["cuda", "As in the web UI"]] },
  clip_skip: {},
  refiner_start: { hint: "The share of steps before the refiner." },
  fast: { hint: "Forecasts most steps, from 10 steps up." },
  weighting: { hint: "As in (dog:1.3) and [dog]." },
};

/** @param {string} name of an option @returns {Field} */
function fieldOf(name) {
  const { label, group, limits, kind, help, choices, needs, default: usual } = OPTIONS[name];
  const type = choices.length ? "choice" : TYPES[kind];
  const unknown = { check: false, whole: "auto", number: "auto" }[type];
  return {
    type, label, group, limits,
    usual: () => model().defaults[name] ?? usual ?? unknown,
    choices: choices.length ? () => withDefault(name, choices) : undefined,
    when: () => needs.every((options) => options.some(isGiven)),
    ...(DETAILS[name] ?? { hint: help }),
  };
}

/** @type {Record<string, Field>} */
export const FIELDS = {
  ...Object.fromEntries(Object.keys(OPTIONS)
    .filter((name) => DETAILS[name] || (TYPES[OPTIONS[name].kind] && !NOT_PLAIN.includes(name)))
    .map((name) => [name, fieldOf(name)])),
  ...Object.fromEntries(SIDES.map((name) => [name, {
    type: "whole", param: "outpaint", when: () => isGiven("image"), usual: 0,
    label: name[0].toUpperCase() + name.slice(1),
  }])),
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
  const { type, label, param = name, hint } = FIELDS[name];
  const params = { prompt: "prompt lora embedding", width: "width size", empty_negative: name };
  return labelled(label, control(type, { id: name, "data-param": params[name] ?? param }), hint);
}

// From the form to a request, and from an image's settings back to the form.

import { blankDraft, draft } from "./draft.js";
import { FIELDS, SIDES, applies, isSet, valueOf } from "./fields.js";
import { Fault } from "./messages.js";
import { toDataUrl } from "./pictures.js";
import { model, server, takes } from "./server.js";

/**
 * @typedef {import("./pictures.js").Picture} Picture
 * @typedef {Record<string, Picture[]>} Inputs the images of each field
 * @typedef {{fields: Record<string, any>, inputs: Inputs}} Order
 */

export const SINGLE_PICTURES = ["image", "mask"];

/**
 * @param {string | undefined} text @param {string} id of the control @param {boolean} [isWhole]
 * @returns {number | null} null if it is empty
 */
function numberOf(text, id, isWhole = false) {
  if (!text?.trim()) return null;
  const number = Number(isWhole ? text : text.replace(",", "."));
  if (isWhole ? Number.isInteger(number) : Number.isFinite(number)) return number;
  throw new Fault(`“${text}” isn't a ${isWhole ? "whole " : ""}number. Change it, or leave it `
    + "empty for the default.", id);
}

/** @param {Picture | null} picture @param {string} id of its slot's button @returns {Picture} */
function supplied(picture, id) {
  if (picture?.blob) return picture;
  throw new Fault(picture
    ? `These settings need the image “${picture.name}”. Choose it, or remove it.`
    : "This needs an image. Choose one.", id);
}

/** @returns {Record<string, any>} */
function plainFields() {
  const fields = { model: model().id, prompt: "" };
  for (const [name, { type, param, limits }] of Object.entries(FIELDS)) {
    if (param || !applies(name)) continue;
    let value = valueOf(name);
    if (type === "check" && !isSet(name)) continue;
    // As a number, a long seed would lose digits.
    if (limits?.[1] > Number.MAX_SAFE_INTEGER) value = value.trim();
    else if (type === "whole" || type === "number") value = numberOf(value, name, type === "whole");
    if (value !== "" && value !== null) fields[name] = value;
  }
  if (applies("empty_negative") && valueOf("empty_negative")) fields.negative = "";
  const margins = SIDES.map((side) => applies(side) && numberOf(valueOf(side), side, true));
  if (margins.some(Boolean)) fields.outpaint = margins.map(Number);
  return fields;
}

/** @returns {Order} just what the form shows */
export function readForm() {
  const fields = plainFields();
  const inputs = {};
  if (takes("image") && draft.image) {
    inputs.image = [supplied(draft.image, "image")];
    if (takes("mask") && draft.mask) inputs.mask = [supplied(draft.mask, "mask")];
  }
  if (takes("reference") && draft.references.length) {
    inputs.reference = draft.references.map((each, at) => supplied(each, `reference-${at}`));
  }
  const kinds = [["controlnet", "control_image", draft.controlnets],
    ["ip_adapter", "ip_image", draft.adapters]];
  for (const [name, pictures, units] of kinds) {
    if (!takes(name) || !units.length) continue;
    fields[name] = units.map(({ id, scale }, at) => [id, numberOf(scale, `${name}-${at}-scale`)]);
    inputs[pictures] = units.map(({ picture }, at) => supplied(picture, `${pictures}-${at}`));
  }
  const usuals = fields.controlnet ? { mode: "none", prep: "none", start: 0, end: 1 } : {};
  for (const [part, usual] of Object.entries(usuals)) {
    const values = draft.controlnets.map((unit, at) => (usual === "none"
      ? unit[part] || usual
      : numberOf(unit[part], `controlnet-${at}-${part}`) ?? usual));
    if (values.some((each) => each !== usual)) fields[`control_${part}`] = values;
  }
  return { fields, inputs };
}

/** @param {Order} order @returns {Promise<string>} */
export async function bodyOf({ fields, inputs }) {
  const all = { ...fields };
  for (const [name, pictures] of Object.entries(inputs)) {
    const urls = await Promise.all(pictures.map((each) => toDataUrl(each.blob)));
    all[name] = SINGLE_PICTURES.includes(name) ? urls[0] : urls;
  }
  const body = JSON.stringify(all);
  const most = server.limits.body_bytes;
  if (body.length > most) {
    throw new Fault(`The images come to more than the ${most / 1e6} MB that the server takes in `
      + "one request. Use fewer or smaller ones.");
  }
  return body;
}

/** @param {any} value @returns {string} */
function textOf(value) {
  return String(value ?? "");
}

/** @param {any} given one value for all, or a list with one for each @param {number} at */
function itemOf(given, at) {
  const values = [given].flat();
  return textOf(values[values.length === 1 ? 0 : at]);
}

/**
 * Return the form that generates an image again. Whatever its settings don't name is emptied.
 * @param {string} modelId @param {Record<string, any>} settings @param {Inputs} inputs
 * @returns {import("./draft.js").Draft}
 */
export function draftOf(modelId, settings, inputs) {
  const values = { empty_negative: settings.negative === "" };
  for (const [name, { type, param }] of Object.entries(FIELDS)) {
    if (param || settings[name] == null) continue;
    values[name] = type === "check" ? settings[name] : textOf(settings[name]);
  }
  SIDES.forEach((side, at) => (values[side] = textOf(settings.outpaint?.[at])));
  const unitsOf = (name, pictures) => (settings[name] ?? []).map(([id, scale], at) => (
    { id, scale: textOf(scale), picture: inputs[pictures]?.[at] ?? null }));
  const controlnets = unitsOf("controlnet", "control_image");
  for (const part of ["mode", "prep", "start", "end"]) {
    controlnets.forEach((unit, at) => (unit[part] = itemOf(settings[`control_${part}`], at)));
  }
  return {
    ...blankDraft(), model: modelId, values, controlnets,
    adapters: unitsOf("ip_adapter", "ip_image"), references: [...(inputs.reference ?? [])],
    image: inputs.image?.[0] ?? null, mask: inputs.mask?.[0] ?? null,
  };
}

/**
 * Return a warning for each choice that was just restored, but that this server doesn't offer.
 * @returns {{message: string, param: string}[]}
 */
export function lostChoices() {
  return Object.keys(FIELDS)
    .filter((name) => FIELDS[name].choices && applies(name) && draft.values[name]
      && draft.values[name] !== valueOf(name))
    .map((param) => ({
      param,
      message: `${FIELDS[param].label} “${draft.values[param]}” isn't available, so the default `
        + "is used.",
    }));
}
